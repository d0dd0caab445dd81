"""What is left of an extent as others are taken from it.

A strided view can be millions of separate ranges, too many to list. But it repeats with its
outermost stride, so it is enough to look at a stretch of it wherever some pattern starts or ends.
"""

import math
from collections.abc import Sequence

import numpy as np

from streamrt._model.extent import Extent
from streamrt._model.runs import Runs

_MANY_RUNS = 2048


class Remainder:
    """The bytes in `_listed`, in all of `_inside`, and in none of `_outside`."""

    def __init__(self, extent: Extent) -> None:
        self._listed, self._inside = _split(extent)
        self._outside: list[Extent] = []

    def remove(self, extent: Extent) -> None:
        """Take an extent's bytes away."""
        if not _period(extent):
            self._listed -= Runs.of(extent)
        elif not any(map(extent.same, self._outside)):
            self._outside.append(extent)

    def meets(self, extent: Extent) -> bool:
        """Whether any byte of an extent is left."""
        listed, inside = _split(extent)
        outside = [other for other in self._outside if other.overlaps(extent)]
        return _any_byte(self._listed & listed, [*self._inside, *inside], outside)

    def __bool__(self) -> bool:
        return _any_byte(self._listed, self._inside, self._outside)


def _period(extent: Extent) -> int:
    """Return the stride with which an extent repeats, or 0 if it is better listed."""
    length, axes = extent.ranges()
    if math.prod(count for _, count in axes) <= _MANY_RUNS:
        return 0
    (stride, _), *inner = axes
    return stride if length + sum(step * (count - 1) for step, count in inner) <= stride else 0


def _split(extent: Extent) -> tuple[Runs, list[Extent]]:
    if _period(extent):
        return Runs.union(np.array([extent.start]), extent.end - extent.start), [extent]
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
