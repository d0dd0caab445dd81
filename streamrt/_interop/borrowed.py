"""Memory that belongs to another library.

Each import is an allocation of its own, which keeps its owner. All those of one address space
share one history and one record of what is spoiled, so two that overlap are ordered like two
views of one tensor.
"""

from functools import partial

from streamrt._interop.releasing import releaser
from streamrt._model.atlas import Atlas
from streamrt._model.extent import Extent
from streamrt._runtime import leases, ordering
from streamrt._runtime.device import Device
from streamrt._runtime.leases import Lease
from streamrt._runtime.loans import find_loan
from streamrt._runtime.memory import when_finished
from streamrt._runtime.regions import Allocation, Region
from streamrt._runtime.signals import lock
from streamrt._runtime.stains import Stain
from streamrt._runtime.tensor import Tensor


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
        owners, allocation.owner = [allocation.owner], None
        allocation.whole = allocation.views = allocation.prefixes = None
        releaser.add(owners, allocation.size)


_spaces: dict[Device | None, _Space] = {}


def adopt(device: Device, extent: Extent, owner: object) -> Tensor:
    """Return a tensor over memory that lasts as long as `owner`. The device is open.

    Memory that was ours to begin with comes back as a view of its tensor, on that one's device.
    """
    host = device._processor.host_addressable
    if not extent.layout.size:
        return Tensor(*device._pool.allocate(extent.layout))
    releaser.give_way()
    with lock:
        if (loan := find_loan(extent)) and (whole := loan.allocation.whole):
            return Tensor(whole.view(extent.address - whole.address, extent.layout), loan)
        key = None if host else device
        if key not in _spaces:
            _spaces[key] = _Space()
        return _spaces[key].add(device, extent, owner)
