"""Sorted ranges of bytes, in which a `ByteSet` keeps what it lists."""

from typing import Self

import numpy as np
from numpy.typing import NDArray

from streamrt._model.extent import Extent


class Runs:
    """Sorted disjoint ranges, which never change. The cost is per range, not per byte."""

    __slots__ = ("ends", "starts")

    def __init__(self, starts: NDArray[np.int64], ends: NDArray[np.int64]) -> None:
        self.starts = starts
        self.ends = ends

    @classmethod
    def between(cls, start: int, end: int) -> Self:
        """Return one range."""
        return cls(np.array([start], np.int64), np.array([end], np.int64))

    @classmethod
    def of(cls, extent: Extent, near: "Runs | None" = None) -> Self:
        """Return the bytes of an extent that is not empty: all, or at least those in `near`."""
        if extent.layout.dense:
            return cls.between(extent.start, extent.end)
        length, axes = extent.ranges()
        starts = np.array([extent.start], np.int64)
        for depth, (step, count) in enumerate(axes):
            if near is None or depth:
                indices = np.arange(count)
            else:
                reach = extent.end - step * (count - 1)
                first = np.clip((near.starts - reach) // step + 1, 0, count)
                last = np.clip((near.ends - 1 - extent.start) // step + 1, first, count)
                indices = np.unique(_counting(first, last - first))
            starts = np.add.outer(starts, indices * step).ravel()
        return cls.union(starts, length)

    @classmethod
    def union(cls, starts: NDArray[np.int64], length: int) -> Self:
        """Return the bytes of ranges of one length, in any order."""
        starts = np.sort(starts, kind="stable")
        apart = starts[1:] > starts[:-1] + length
        edge = np.ones(min(len(starts), 1), bool)
        return cls(starts[np.r_[edge, apart]], starts[np.r_[apart, edge]] + length)

    def after(self, address: int) -> tuple[int, int] | None:
        """Return the start and the end of the first range that reaches past an address."""
        first = self.ends.searchsorted(address, side="right")
        return (self.starts[first], self.ends[first]) if first < len(self.ends) else None

    def __bool__(self) -> bool:
        return len(self.starts) > 0

    def __and__(self, other: "Runs") -> "Runs":
        first = np.searchsorted(other.ends, self.starts, side="right")
        counts = np.searchsorted(other.starts, self.ends) - first
        mine = np.repeat(np.arange(len(counts)), counts)
        theirs = _counting(first, counts)
        return Runs(
            np.maximum(self.starts[mine], other.starts[theirs]),
            np.minimum(self.ends[mine], other.ends[theirs]),
        )

    def __sub__(self, other: "Runs") -> "Runs":
        return self & Runs(np.r_[-1, other.ends], np.r_[other.starts, np.iinfo(np.int64).max])


def _counting(firsts: NDArray[np.int64], counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return `count` consecutive integers from each `first`, one stretch after another."""
    offsets: NDArray[np.int64] = np.repeat(firsts - (np.cumsum(counts) - counts), counts)
    return offsets + np.arange(len(offsets))
