"""Keeping Ctrl-C out of the runtime's bookkeeping.

Trio can hold a KeyboardInterrupt back until a marked function has returned. Nothing else can, so
those functions also repair what an interrupt may have left half done.
"""

from collections.abc import Callable
from typing import TypeVar

F = TypeVar("F", bound=Callable[..., object])

marked: list[Callable[..., object]] = []


def protected(function: F) -> F:
    """Mark a function that takes little time, for trio to protect once it is in use."""
    marked.append(function)
    return function


def repeatable(function: F) -> F:
    """Mark a callback that does no harm when run twice, to be run again if Ctrl-C cuts it short."""
    function.repeatable = True  # type: ignore[attr-defined]
    return function
