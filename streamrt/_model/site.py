"""Where in the user's source a command was enqueued."""

import sys
from pathlib import Path
from types import CodeType
from typing import TypeAlias

Site: TypeAlias = tuple[CodeType, int]
"""Code and a bytecode offset. Finding the line costs more, so that waits until someone asks."""

_PACKAGE = f"{Path(__file__).parents[1]}/"


def caller(fallback: Site | None = None) -> Site:
    """Return the innermost site outside streamrt, or `fallback` if that is an event loop's."""
    frame = sys._getframe(1)
    while frame.f_code.co_filename.startswith(_PACKAGE) and frame.f_back:
        frame = frame.f_back
    if fallback and frame.f_globals.get("__name__", "").startswith(("trio.", "asyncio.")):
        return fallback
    return frame.f_code, frame.f_lasti


def describe(site: Site) -> str:
    """Return "file:line"."""
    code, offset = site
    line = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
    return f"{code.co_filename}:{line or code.co_firstlineno}"
