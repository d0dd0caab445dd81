"""Which bytes of an allocation have been written."""

import numpy as np

from streamrt._model.extent import Extent
from streamrt._model.runs import Runs


def _between(start: int, end: int) -> Runs:
    return Runs(np.array([start], np.int64), np.array([end], np.int64))


_ALL = _between(0, 1 << 62)


class Coverage:
    """A set of the bytes of one allocation, at first empty."""

    __slots__ = ("_gaps",)

    def __init__(self) -> None:
        self._gaps = _ALL

    def gaps(self, region: Extent) -> Runs | None:
        """Return the bytes of a region that are not in the set, if there are any."""
        if not region.layout.size:
            return None
        # Listing the runs of a strided region is dear, and mostly its whole span is covered.
        first = np.searchsorted(self._gaps.ends, region.start, side="right")
        if first == len(self._gaps.ends) or self._gaps.starts[first] >= region.end:
            return None
        return _runs(region) & self._gaps or None

    def meets(self, region: Extent) -> bool:
        """Whether any byte of a region is in the set."""
        return (
            self._gaps is not _ALL and region.layout.size > 0 and bool(_runs(region) - self._gaps)
        )

    def add(self, region: Extent) -> None:
        """Put a region's bytes in."""
        if gaps := self.gaps(region):
            self._gaps -= gaps

    def remove(self, region: Extent) -> None:
        """Take a region's bytes out."""
        if region.layout.size:
            self._gaps = _ALL - (_ALL - self._gaps - _runs(region))


def _runs(region: Extent) -> Runs:
    return _between(region.start, region.end) if region.layout.dense else Runs.of(region)
