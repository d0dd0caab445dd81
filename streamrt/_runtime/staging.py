"""How a backlog job moves bytes between a region and a host array.

A GPU copies only pinned host memory without blocking, so other arrays pass through pinned
buffers in pieces: one piece is on the bus while the next is copied on the host.
"""

from collections import deque
from functools import partial

import numpy as np

from streamrt._model.dtypes import UINT8
from streamrt._model.extent import Extent
from streamrt._model.layout import contiguous
from streamrt._runtime.device import Device
from streamrt._runtime.hostmem import SMALL, Array, HostCopier, as_bytes, is_pinned
from streamrt._runtime.job import Job
from streamrt._runtime.lane import Lane
from streamrt._runtime.plan import copy_plan
from streamrt._runtime.regions import Region
from streamrt._runtime.signals import FIRED, Signal, offload
from streamrt._support.threads import chores

_STAGE = 8 << 20
_DIRECT = 64 << 20


class Mover(HostCopier):
    """Moves the bytes of one command."""

    def __init__(self) -> None:
        super().__init__()
        self._landing = FIRED

    def cancel(self) -> None:
        """Stop moving. This waits for at most one piece, which is already on its way."""
        super().cancel()
        self._landing.block()

    async def read(self, job: Job, region: Region, array: Array) -> None:
        """Fill an array from a region of its shape and dtype, after the job's earlier work."""
        device = region.device
        lane = await job.on(device)
        if device._processor.host_addressable:
            await lane.drain()
            await self._copy(array, region.array())
            return
        address = (await gather(job, region)).address
        if not array.flags.c_contiguous:
            dense = np.empty(array.shape, array.dtype)
            await self._read_staged(lane, address, as_bytes(dense))
            await self._copy(array, dense)
        elif is_pinned(array, device):
            await self._read_direct(lane, address, array)
        else:
            await self._read_staged(lane, address, as_bytes(array))

    async def write(self, job: Job, region: Region, array: Array) -> None:
        """Fill a region from an array, which is free again when this returns."""
        device, layout = region.device, region.layout
        lane = await job.on(device)
        if device._processor.host_addressable:
            await lane.drain()
            await self._copy(region.array(), array)
            return
        if not (array.flags.c_contiguous and array.dtype == layout.dtype):
            array, original = np.empty(array.shape, layout.dtype), array
            await self._copy(array, original)
        landing = landing_for(job, region)
        if is_pinned(array, device):
            source = array.ctypes.data
            await lane.submit(lane.queue.copy, landing.address, source, array.nbytes, None)
            await lane.drain()
        else:
            await self._write_staged(lane, landing.address, as_bytes(array))
        await copy_within(job, landing, region)

    async def _copy(self, target: Array, source: Array) -> None:
        if target.nbytes <= SMALL:
            self.copy(target, source)
        else:
            await offload(chores, partial(self.copy, target, source))

    async def _read_direct(self, lane: Lane, address: int, array: Array) -> None:
        await lane.drain()  # so that a cancel never waits for more than the piece itself
        target = array.ctypes.data

        def offer(start: int) -> bool:
            size = min(_DIRECT, array.nbytes - start)
            with self._copying:
                if self.cancelled:
                    return True
                if ticket := lane.queue.copy(target + start, address + start, size, None):
                    lane.ticket, self._landing = ticket, lane.reached(ticket)
                return bool(ticket)

        for start in range(0, array.nbytes, _DIRECT):
            await lane.accepted(offer, start)
            await lane.drain()

    async def _read_staged(self, lane: Lane, address: int, data: Array) -> None:
        if data.nbytes > SMALL:
            await lane.drain()  # hold no large buffers while the data's writers run
        flying: deque[tuple[Signal, _Buffer, Array]] = deque()

        async def land() -> None:
            arrived, buffer, piece = flying.popleft()
            await arrived
            lane.device._check()
            await self._copy(piece, buffer.bytes)
            buffer.release()

        for start in range(0, data.nbytes, _STAGE):
            if self.cancelled:
                break
            piece = data[start : start + _STAGE]
            buffer = await _Buffer.take(lane.device, piece.nbytes)
            copy = lane.queue.copy
            ticket = await lane.submit(copy, buffer.address, address + start, piece.nbytes, None)
            flying.append((lane.reached(ticket), buffer, piece))
            if len(flying) > 1:
                await land()
        while flying:
            await land()

    async def _write_staged(self, lane: Lane, address: int, data: Array) -> None:
        before = last = FIRED
        for start in range(0, data.nbytes, _STAGE):
            await before
            if self.cancelled:
                break
            piece = data[start : start + _STAGE]
            buffer = await _Buffer.take(lane.device, piece.nbytes)
            await self._copy(buffer.bytes, piece)
            copy = lane.queue.copy
            ticket = await lane.submit(copy, address + start, buffer.address, piece.nbytes, None)
            before, last = last, lane.reached(ticket)
            last.subscribe(buffer.release)


class _Buffer:
    """Pinned memory on loan from a device's cache."""

    def __init__(self, device: Device, address: int, size: int, nbytes: int) -> None:
        self.address = address
        self.bytes = Extent(address, contiguous(UINT8, (nbytes,))).array()
        self.release = partial(device._pinned.give, address, size)

    @classmethod
    async def take(cls, device: Device, nbytes: int) -> "_Buffer":
        size = max(1 << (nbytes - 1).bit_length(), 4096)  # few sizes, since pinning is slow
        cache = device._pinned
        address = cache.take(size) or await offload(chores, partial(cache.grow, size))
        return cls(device, address, size, nbytes)


def landing_for(job: Job, region: Region) -> Region:
    """Return the region if it is contiguous, and otherwise a temporary like it that is."""
    layout = region.layout
    if layout.contiguous:
        return region
    return job.temporary(region.device, contiguous(layout.dtype, layout.shape))


async def gather(job: Job, region: Region) -> Region:
    """Return a contiguous region with the same elements."""
    dense = landing_for(job, region)
    await copy_within(job, region, dense)
    return dense


async def copy_within(job: Job, source: Region, target: Region) -> None:
    """Copy between two regions of one device, unless they are the same."""
    if source is not target:
        lane = await job.on(target.device)
        plan = copy_plan(target.device, source.layout, target.layout)
        await lane.launch(plan, (source.address, target.address))
