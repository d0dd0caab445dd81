"""The NumPy arrays that a call's function gets in place of its tensors.

They are copies, on the CPU too, since the function may keep one, and nothing could then stop it
from changing with its tensor. Only read-only tensors, and those of a kernel, are lent as they are.
"""

import gc
import weakref
from collections.abc import Sequence

import numpy as np

from streamrt._model.dtypes import UINT8
from streamrt._model.extent import Extent
from streamrt._model.layout import contiguous
from streamrt._runtime.hostmem import Array
from streamrt._runtime.job import Job
from streamrt._runtime.leases import Lease
from streamrt._runtime.loans import lend
from streamrt._runtime.regions import Region
from streamrt._runtime.staging import Mover


class _Loan:
    """An array over a region's own memory, which lasts as long as the array or any view of it."""

    def __init__(self, region: Region) -> None:
        self._lease: Lease | None = lend(region.allocation)
        self.array: Array | None = region.array(self._lease)
        self._given = weakref.ref(self.array)
        self._base = weakref.ref(self.array.base)  # NumPy has every view refer to this one

    def is_out(self) -> bool:
        """Whether the function's side still holds the array, or a view of it."""
        self.array = None
        return self._base() is not None

    def detach(self) -> None:
        """Give the array, if it was kept, a copy of the memory."""
        self.array = None
        if (kept := self._given()) is not None and self._lease:
            # Something may have taken its address, as a memoryview does.
            weakref.finalize(kept, [self._lease].clear).atexit = False
            kept.__setstate__(kept.__reduce__()[2])  # type: ignore[arg-type]
            kept.flags.writeable = False
        self._lease = None


class Arrays:
    """The arrays of one run of a call. Those that overlap on the device overlap on the host too."""

    def __init__(self, regions: Sequence[Region]) -> None:
        self._regions = regions
        self._mover = Mover()
        self._copies: dict[Region, Array] = {}
        self._loans: dict[Region, _Loan] = {}

    def __getitem__(self, region: Region) -> Array | None:
        return self._loans[region].array if region in self._loans else self._copies[region]

    async def fetch(self, job: Job, in_place: bool) -> None:
        """Make the arrays, from a job whose earlier work has finished."""
        for group in _overlapping_groups(self._regions):
            first = group[0]
            lendable = first.layout.size and first.device._processor.host_addressable
            if lendable and (in_place or all(region.layout.frozen for region in group)):
                self._loans.update((region, _Loan(region)) for region in group)
            elif len(group) == 1 and first.layout.nbytes <= first.end - first.start:
                array = self._copies[first] = np.empty(first.layout.shape, first.layout.dtype)
                if array.size:
                    await self._mover.read(job, first, array)
                array.flags.writeable = first.layout.writable
            else:
                await self._fetch_span(job, group)

    async def _fetch_span(self, job: Job, group: Sequence[Region]) -> None:
        first = group[0]
        span = np.empty(max(region.end for region in group) - first.start, np.uint8)
        source = first.view(first.start - first.address, contiguous(UINT8, span.shape))
        await self._mover.read(job, source, span)
        for region in group:
            address = span.ctypes.data + region.address - first.start
            self._copies[region] = Extent(address, region.layout).array(span)

    def still_lent(self) -> bool:
        """Once the function has ended, return whether anything still holds a tensor's memory."""
        return sum(loan.is_out() for loan in self._loans.values()) > 0

    def detach(self) -> bool:
        """Cut the lent arrays that were kept off from their tensors. Return False for a view."""
        for loan in self._loans.values():
            loan.detach()
        for generation in (1, 2):  # A view may only be waiting for the collector.
            if self.still_lent():
                gc.collect(generation)
        return not self.still_lent()

    async def put_back(self, job: Job) -> None:
        """Write the copies that the function could change to their tensors."""
        for region, array in self._copies.items():
            if array.size and region.layout.writable:
                await self._mover.write(job, region, array)


def _overlapping_groups(regions: Sequence[Region]) -> list[list[Region]]:
    groups: list[list[Region]] = []
    end = 0
    for region in sorted(set(regions), key=lambda region: region.start):
        if not region.layout.size:
            groups.insert(0, [region])
            continue
        if region.start >= end:
            groups.append([])
        groups[-1].append(region)
        end = max(end, region.end)
    return groups
