"""A set of bytes that extents are taken from and put back into.

A strided view can be millions of separate ranges, too many to list. But it repeats with its
outermost stride, so it is enough to look at a stretch of it wherever some pattern starts or ends.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Self

import numpy as np

from streamrt._model.extent import Extent
from streamrt._model.runs import Runs

_MANY_RUNS = 2048
_EVERYTHING = Runs.between(0, 1 << 62)


class ByteSet:
    """The bytes in `_listed`, in all of `_inside`, and in none of `_outside`.

    `remove`, `meets` and the truth value leave long patterns unlisted, so they suit extents of any
    size. `add`, `covers` and `intersection` may cost as much as there are ranges. They list each
    pattern once and keep the result, so that patterns which fill a span cost nothing afterwards.
    """

    __slots__ = ("_inside", "_listed", "_outside")

    def __init__(self, listed: Runs, inside: Sequence[Extent] = ()) -> None:
        self._listed = listed
        self._inside = inside
        self._outside: dict[Hashable, Extent] = {}

    @classmethod
    def of(cls, extent: Extent) -> Self:
        """Return the bytes of an extent that is not empty."""
        return cls(*_split(extent))

    @classmethod
    def everything(cls) -> Self:
        """Return the bytes at all addresses."""
        return cls(_EVERYTHING)

    def remove(self, extent: Extent) -> None:
        """Take an extent's bytes away."""
        if not self._near(extent):
            return
        if _period(extent):
            address, layout = extent.address, extent.layout
            # A copy, since a subclass may keep an allocation alive.
            pattern = Extent(address, layout)
            self._outside[address, layout.shape, layout.strides, layout.nbytes] = pattern
        else:
            self._listed -= Runs.of(extent)

    def meets(self, extent: Extent) -> bool:
        """Whether any byte of an extent is in the set."""
        if not self._near(extent):
            return False
        listed, inside = _split(extent)
        outside = [other for other in self._outside.values() if other.overlaps(extent)]
        return _any_byte(self._listed & listed, [*self._inside, *inside], outside)

    def __bool__(self) -> bool:
        return _any_byte(self._listed, self._inside, list(self._outside.values()))

    def add(self, extent: Extent) -> None:
        """Put an extent's bytes in."""
        if extent.layout.size:
            self._list_patterns()
            self._listed = _EVERYTHING - (_EVERYTHING - self._listed - Runs.of(extent))

    def covers(self, extent: Extent) -> bool:
        """Whether every byte of an extent is in the set."""
        if not extent.layout.size:
            return True
        self._list_patterns()
        if (run := self._listed.after(extent.start)) is None:
            return False
        spanned = run[0] <= extent.start and extent.end <= run[1]
        return spanned or not Runs.of(extent) - self._listed

    def intersection(self, extent: Extent) -> Runs | None:
        """Return the bytes of an extent that are in the set, if there are any."""
        self._list_patterns()
        return (Runs.of(extent) & self._listed or None) if self._near(extent) else None

    def _near(self, extent: Extent) -> bool:
        """Whether a listed byte lies in an extent's span, which is one binary search."""
        run = self._listed.after(extent.start) if extent.layout.size else None
        return run is not None and run[0] < extent.end

    def _list_patterns(self) -> None:
        for pattern in self._inside:
            self._listed &= Runs.of(pattern)
        for pattern in self._outside.values():
            if self._near(pattern):
                self._listed -= Runs.of(pattern)
        self._inside = ()
        self._outside.clear()


def _period(extent: Extent) -> int:
    """Return the stride with which an extent repeats, or 0 if it is better listed."""
    if extent.layout.dense:
        return 0
    length, axes = extent.ranges()
    if math.prod(count for _, count in axes) <= _MANY_RUNS:
        return 0
    (stride, _), *inner = axes
    return stride if length + sum(step * (count - 1) for step, count in inner) <= stride else 0


def _split(extent: Extent) -> tuple[Runs, list[Extent]]:
    if _period(extent):
        return Runs.between(extent.start, extent.end), [extent]
    return Runs.of(extent), []


def _any_byte(listed: Runs, inside: Sequence[Extent], outside: Sequence[Extent]) -> bool:
    patterns = [*inside, *outside]
    if not (listed and patterns):
        return bool(listed)
    # Any such byte has a twin a whole number of periods lower, unless an edge lies in between.
    period = min(math.lcm(*map(_period, patterns)), int(listed.ends[-1] - listed.starts[0]))
    edges = [edge for pattern in patterns for edge in (pattern.start, pattern.end)]
    near = found = listed & Runs.union(np.r_[listed.starts, edges], period)
    for pattern in inside:
        found &= Runs.of(pattern, near)
    for pattern in outside:
        found -= Runs.of(pattern, near)
    return bool(found)
