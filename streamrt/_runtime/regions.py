"""Allocations, the regions of them that tensors view, and who touched each region last."""

from typing import TYPE_CHECKING, Protocol

from streamrt._model.atlas import Atlas
from streamrt._model.extent import Extent
from streamrt._model.layout import Layout, Shape

if TYPE_CHECKING:
    from streamrt._runtime.device import Device
    from streamrt._runtime.line import Line, Stamp
    from streamrt._runtime.plan import Plan
    from streamrt._runtime.stains import Stain


class Region(Extent):
    """One view of an allocation, with the last read and write of each stream through that view.

    `may_read` and `may_write` name a stream that needs no checks to do so: the region is not
    spoiled, and nothing that overlaps it is in conflict. They make the usual case one comparison.
    """

    __slots__ = (
        "allocation", "device", "last_call", "may_read", "may_write", "reads", "version", "writes",
    )  # fmt: skip

    def __init__(self, allocation: "Allocation", address: int, layout: Layout) -> None:
        # Extent.__init__ is spelled out, since every operator without out= comes through here.
        self.address = address
        self.layout = layout
        self.start = address + layout.low
        self.end = address + layout.high
        self.allocation = allocation
        self.device: Device = allocation.device
        self.reads: dict[Line, Stamp] = {}
        self.writes: dict[Line, Stamp] = {}
        self.may_read: Line | None = None
        self.may_write: Line | None = None
        self.version = 0
        """Rises whenever a line may have come to write some of it since it was last read."""
        self.last_call: tuple[str, list[Region], Plan, list[int]] | None = None
        """The operator, inputs, plan and words that last had this region as `out`."""

    def view(self, offset: int, layout: Layout) -> "Region":
        """Return another region of the allocation, `offset` bytes on from this one."""
        allocation = self.allocation
        address = self.address + offset
        if layout is self.layout and not offset:
            return self
        known = allocation.views and allocation.views.get((address, layout))
        return known or Region(allocation, address, layout)

    def neighbours(self) -> list["Region"]:
        """Return the regions with a history that overlap this one."""
        allocation = self.allocation
        if allocation.atlas is not None:
            return allocation.atlas.overlapping(self)
        return [allocation.whole] if allocation.whole and self.layout.size else []

    def enlist(self) -> None:
        """Make this region one that `neighbours` finds."""
        allocation = self.allocation
        if allocation.atlas is None:
            if self is allocation.whole:
                return
            atlas: Atlas[Region] = Atlas()
            if allocation.whole:
                atlas.add(allocation.whole)
            allocation.atlas = atlas  # last, or a Ctrl-C could hide the history so far
        if self not in allocation.atlas:
            allocation.atlas.add(self)
            if allocation.views is None:
                allocation.views = {}
            allocation.views[self.address, self.layout] = self

    def delist(self) -> None:
        """Forget a region that has no history left. Its next use lists it again."""
        allocation = self.allocation
        self.may_read = self.may_write = self.last_call = None
        self.version += 1
        if allocation.atlas is not None and self in allocation.atlas:
            allocation.atlas.remove(self)
            if allocation.views:
                allocation.views.pop((self.address, self.layout), None)


class Keeper(Protocol):
    """Whoever takes an allocation back."""

    def release(self, whole: Region) -> None:
        """Take back the allocation of a region, under the lock, once its last lease has ended."""


class Allocation:
    """One lifetime of a block of device memory.

    Most are only ever used whole, so the collections for views start as None.
    """

    __slots__ = (
        "atlas", "device", "keeper", "leases", "prefixes", "size", "stains", "tidy_at", "views",
        "whole",
    )  # fmt: skip

    def __init__(self, device: "Device", keeper: Keeper, size: int) -> None:
        self.device = device
        self.keeper = keeper
        self.size = size
        self.leases = 0
        self.whole: Region | None = None
        """The region it was made for, until the last lease has ended."""
        self.atlas: Atlas[Region] | None = None
        self.views: dict[tuple[int, Layout], Region] | None = None
        self.prefixes: dict[tuple[int, int, Shape], tuple[Region, int]] | None = None
        """By line number, address and strides, the last view read among many, and its version."""
        self.tidy_at = 64
        self.stains: Atlas[Stain] | None = None
