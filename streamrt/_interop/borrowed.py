"""Memory that belongs to another library.

Each import is an allocation of its own, which keeps its owner. All those of one address space
share one history and one record of what is spoiled, so two that overlap are ordered like two
views of one tensor.
"""

import atexit
import threading
from functools import partial

from streamrt._model.atlas import Atlas
from streamrt._model.extent import Extent
from streamrt._runtime import janitor, leases, ordering
from streamrt._runtime.device import Device
from streamrt._runtime.leases import Lease
from streamrt._runtime.loans import find_loan
from streamrt._runtime.memory import when_finished
from streamrt._runtime.regions import Allocation, Region
from streamrt._runtime.signals import lock
from streamrt._runtime.stains import Stain
from streamrt._runtime.tensor import Tensor

_GRACE = 1.0
"""Seconds that the exit waits for an owner's deleter."""


class _Import(Allocation):
    __slots__ = ("bounds", "owner", "space")

    def __init__(self, device: Device, space: "_Space", extent: Extent, owner: object) -> None:
        self.space = space
        tidy_at = space.tidy_at
        super().__init__(device, space, extent.end - extent.start)
        self.atlas, self.stains, self.tidy_at = space.history, space.stains, tidy_at
        self.owner = owner
        self.bounds = Extent(extent.address, extent.layout)

    @property
    def tidy_at(self) -> int:
        """Shared with the history, or each import in turn would sweep all of it."""
        return self.space.tidy_at

    @tidy_at.setter
    def tidy_at(self, size: int) -> None:
        self.space.tidy_at = size


class _Space:
    """The imports of one address space, and their keeper."""

    def __init__(self) -> None:
        self.history: Atlas[Region] = Atlas()
        self.stains: Atlas[Stain] = Atlas()
        self.tidy_at = 64
        self._held: Atlas[Extent] = Atlas()

    def add(self, device: Device, extent: Extent, owner: object) -> Tensor:
        leases.collect()  # An array that was refilled and imported again starts unspoiled.
        allocation = _Import(device, self, extent, owner)
        self._held.add(allocation.bounds)
        region = allocation.whole = Region(allocation, extent.address, extent.layout)
        return Tensor(region, Lease(allocation))

    def release(self, whole: Region) -> None:
        assert isinstance(whole.allocation, _Import)
        when_finished(ordering.users(whole), partial(self._forget, whole.allocation))

    def _forget(self, allocation: _Import) -> None:
        """Leave nothing behind for whatever gets these addresses next."""
        for region in self.history.overlapping(allocation.bounds):
            if region.allocation is allocation:
                region.delist()
        self._held.remove(allocation.bounds)
        for stain in self.stains.overlapping(allocation.bounds):
            if not self._held.overlapping(stain):
                self.stains.remove(stain)
        release_later([allocation.owner])
        allocation.owner = allocation.whole = allocation.views = None


_spaces: dict[Device | None, _Space] = {}


def adopt(device: Device, extent: Extent, owner: object) -> Tensor:
    """Return a tensor over memory that lasts as long as `owner`. The device is open.

    Memory that was ours to begin with comes back as a view of its tensor, on that one's device.
    """
    host = device._processor.host_addressable
    if not extent.layout.size:
        return Tensor(*device._pool.allocate(extent.layout))
    with lock:
        if (loan := find_loan(extent)) and (whole := loan.allocation.whole):
            return Tensor(whole.view(extent.address - whole.address, extent.layout), loan)
        key = None if host else device
        if key not in _spaces:
            _spaces[key] = _Space()
        return _spaces[key].add(device, extent, owner)


_releasing = threading.Lock()
_kept_for_ever: list[object] = []


def release_later(objects: list[object]) -> None:
    """Empty a list on the janitor's thread, since another library's deleters may be slow."""
    janitor.later(partial(_release, objects))


def _release(objects: list[object]) -> None:
    if _releasing.acquire(blocking=False):
        objects.clear()
        _releasing.release()
    else:
        _kept_for_ever.extend(objects)


@atexit.register
def _stop_releasing() -> None:
    # The exiting interpreter kills a thread that asks for the GIL, and doing so inside a C++
    # destructor aborts the process.
    _releasing.acquire(timeout=_GRACE)
