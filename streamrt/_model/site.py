"""Where in the user's source a command was enqueued."""

import contextlib
import sys
from contextvars import ContextVar
from pathlib import Path
from types import CodeType, FrameType
from typing import TypeAlias

Site: TypeAlias = tuple[CodeType, int]
"""Code and a bytecode offset. Finding the line costs more, so that waits until someone asks."""

on_behalf_of: ContextVar[Site | None] = ContextVar("on_behalf_of", default=None)
"""In a task or thread of our own, the user's line that asked for its work."""

# contextlib stands between a user's `async with` and our generators.
OURS = (f"{Path(__file__).parents[1]}/", contextlib.contextmanager.__code__.co_filename)
_SCHEDULERS = frozenset({"anyio", "asyncio", "threading", "trio"})


def caller(fallback: Site | None = None) -> Site:
    """Return the innermost site outside streamrt.

    If that is an event loop's or a thread's own, prefer `fallback`, and then `on_behalf_of`.
    """
    frame = sys._getframe(1)
    while frame.f_code.co_filename.startswith(OURS) and frame.f_back:
        frame = frame.f_back
    fallback = fallback or on_behalf_of.get()
    if fallback and is_scheduler(frame):
        return fallback
    return frame.f_code, frame.f_lasti


def is_scheduler(frame: FrameType) -> bool:
    """Whether a frame is an event loop's or a thread's own."""
    return frame.f_globals.get("__name__", "").partition(".")[0] in _SCHEDULERS


def describe(site: Site) -> str:
    """Return "file:line"."""
    code, offset = site
    line = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
    return f"{code.co_filename}:{line or code.co_firstlineno}"
