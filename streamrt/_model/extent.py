"""The bytes of a view, and whether two views overlap."""

from collections.abc import Iterator
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamrt._model.layout import Layout, cut, merge_axes

_SOLVER_STEPS = 2000


class Extent:
    """The bytes of a layout placed at an address. They lie from `start` up to `end`."""

    __slots__ = ("address", "end", "layout", "start")

    def __init__(self, address: int, layout: Layout) -> None:
        self.address = address
        self.layout = layout
        self.start = address + layout.low
        self.end = address + layout.high

    def same(self, other: "Extent") -> bool:
        """Whether element i of one is element i of the other, for every i."""
        mine, theirs = self.layout, other.layout
        return self.address == other.address and (
            mine is theirs
            or (mine.shape, mine.strides, mine.nbytes)
            == (theirs.shape, theirs.strides, theirs.nbytes)
        )

    def covers(self, other: "Extent") -> bool:
        """Whether all of `other` is plainly inside. False may also mean "hard to tell"."""
        inside = self.start <= other.start and other.end <= self.end
        return inside and (self.layout.dense or self.same(other))

    def overlaps(self, other: "Extent") -> bool:
        """Whether a byte is in both. True may also mean "hard to tell", for odd layouts."""
        if max(self.start, other.start) >= min(self.end, other.end):
            return False
        if self.covers(other) or other.covers(self) or (self.layout.dense and other.layout.dense):
            return True
        return _interleave(self.layout, other.layout, other.address - self.address)

    def beyond(self, prefix: "Extent") -> "Extent | None":
        """Return what this adds to a prefix of itself along one axis, or None if it is not one."""
        mine, theirs = self.layout, prefix.layout
        if (self.address, mine.dtype, mine.strides) != (
            prefix.address,
            theirs.dtype,
            theirs.strides,
        ):
            return None
        axes = [axis for axis, count in enumerate(mine.shape) if count != theirs.shape[axis]]
        if len(axes) != 1 or mine.shape[axes[0]] < theirs.shape[axes[0]]:
            return None
        offset, rest = mine.index((*[slice(None)] * axes[0], slice(theirs.shape[axes[0]], None)))
        return Extent(self.address + offset, rest)

    def ranges(self) -> tuple[int, list[tuple[int, int]]]:
        """Return the length of each unbroken range, and the strides and counts that repeat it."""
        layout = self.layout
        axes = sorted(zip(map(abs, layout.strides), layout.shape, strict=True), reverse=True)
        steps, counts = zip(
            *(axis for axis in axes if axis[0]), (1, layout.dtype.itemsize), strict=True
        )
        counts, (steps,) = merge_axes(counts, [steps])
        outer = list(zip(steps, counts, strict=True))
        return outer.pop()[1] if outer and outer[-1][0] == 1 else 1, outer

    def pieces(self, limit: int) -> "Iterator[tuple[tuple[Any, ...], Extent]]":
        """Yield parts of at most `limit` bytes, each with its index into the whole."""
        layout = self.layout
        if layout.nbytes <= limit:
            yield (...,), self
            return
        for key in cut(layout.shape, layout.dtype.itemsize, limit):
            offset, part = layout.index(key)
            yield key, Extent(self.address + offset, part)

    def array(self, owner: object = None) -> NDArray[Any]:
        """Return a NumPy array over these bytes, which keeps `owner` alive."""
        layout = self.layout
        if not layout.size:
            return np.empty(layout.shape, layout.dtype)
        interface = {
            "version": 3,
            "data": (self.address, not layout.writable),
            # bfloat16 has no typestr of its own, and a void one crashes NumPy 2.1.0.
            "typestr": f"=u{layout.dtype.itemsize}",
            "shape": layout.shape,
            "strides": layout.strides,
        }
        lender = SimpleNamespace(__array_interface__=interface, owner=owner)
        return np.asarray(lender).view(layout.dtype)


@lru_cache(maxsize=4096)
def _interleave(first: Layout, second: Layout, distance: int) -> bool:
    """Ask NumPy's solver whether two strided layouts, so far apart, may share a byte."""
    anywhere = 1 << 62
    # The arrays point at nothing. They get no names, so that no traceback tries to print them.
    return bool(
        np.may_share_memory(
            Extent(anywhere, first).array(),
            Extent(anywhere + distance, second).array(),
            _SOLVER_STEPS,  # type: ignore[arg-type]
        )
    )
