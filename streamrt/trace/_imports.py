"""Noticing the end of imported memory, which belongs to no pool of ours."""

from collections.abc import Callable, Iterable

from streamrt._model.atlas import Atlas
from streamrt._runtime.regions import Allocation, Region


class Imports:
    """The imports that commands have used, each reported to `freed` before its memory is reused."""

    def __init__(self, freed: Callable[[Region], None], wholes: dict[Allocation, Region]) -> None:
        self._freed = freed
        self._wholes = wholes
        self._known = Atlas[Region]()
        self._sweep_at = 64

    def see(self, regions: Iterable[Region]) -> None:
        """Note the regions of a command, before the command itself."""
        for region in regions:
            allocation = region.allocation
            if type(allocation) is not Allocation and allocation not in self._wholes:
                self._add(allocation.whole or region)

    def _add(self, whole: Region) -> None:
        crowded = len(self._known) >= self._sweep_at
        for other in list(self._known) if crowded else self._known.overlapping(whole):
            if other.allocation.whole is None:
                self._known.remove(other)
                self._freed(other)
        if crowded:
            self._sweep_at = 2 * len(self._known) + 64
        self._known.add(whole)
        self._wholes[whole.allocation] = whole
