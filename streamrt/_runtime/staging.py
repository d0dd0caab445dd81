"""How a backlog job moves bytes between a region and a host array.

A GPU copies only pinned host memory without blocking, so other arrays pass through pinned
buffers in pieces: one piece is on the bus while the next is copied on the host. A kernel moves
the pieces of a view with gaps, straight to or from those buffers, so no device memory is needed.
"""

from collections import deque
from functools import partial
from typing import Self

from streamrt._model.extent import Extent
from streamrt._model.layout import Layout, contiguous
from streamrt._runtime.device import Device
from streamrt._runtime.hostmem import SMALL, Array, HostCopier, is_pinned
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
        lane = await job.on(region.device)
        if region.device._processor.host_addressable:
            await lane.drain()
            await self._copy(array, region.array())
        elif _is_direct(region, array):
            await self._read_direct(lane, region.address, array)
        else:
            await self._read_staged(lane, region, array)

    async def write(self, job: Job, region: Region, array: Array) -> None:
        """Fill a region from an array, which is free again when this returns."""
        lane = await job.on(region.device)
        if region.device._processor.host_addressable:
            await lane.drain()
            await self._copy(region.array(), array)
        elif _is_direct(region, array):
            await copy_on(lane, Extent(array.ctypes.data, region.layout), region)
            await lane.drain()
        else:
            await self._write_staged(lane, region, array)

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

    async def _read_staged(self, lane: Lane, region: Region, array: Array) -> None:
        if array.nbytes > SMALL:
            await lane.drain()  # hold no large buffers while the data's writers run
        flying: deque[tuple[Signal, _Buffer, Array]] = deque()

        async def land() -> None:
            arrived, buffer, part = flying.popleft()
            await arrived
            lane.device._check()
            await self._copy(part, buffer.array())
            buffer.release()

        with _Buffers(lane) as buffers:
            for key, piece in region.pieces(_STAGE):
                if self.cancelled:
                    break
                buffer = await buffers.take(piece.layout)
                await copy_on(lane, piece, buffer)
                flying.append((lane.reached(lane.ticket), buffer, array[key]))
                if len(flying) > 1:
                    await land()
            while flying:
                await land()

    async def _write_staged(self, lane: Lane, region: Region, array: Array) -> None:
        before = last = FIRED
        with _Buffers(lane) as buffers:
            for key, piece in region.pieces(_STAGE):
                await before
                if self.cancelled:
                    break
                buffer = await buffers.take(piece.layout)
                await self._copy(buffer.array(), array[key])
                await copy_on(lane, buffer, piece)
                before, last = last, lane.reached(lane.ticket)
                last.subscribe(buffer.release)


def _is_direct(region: Region, array: Array) -> bool:
    """Whether the device can copy the bytes of the two as they lie."""
    alike = region.layout.contiguous and array.flags.c_contiguous
    return alike and array.dtype == region.layout.dtype and is_pinned(array, region.device)


class _Buffer(Extent):
    """Pinned memory on loan from a device's cache."""

    def __init__(self, device: Device, address: int, size: int, layout: Layout) -> None:
        super().__init__(address, layout)
        self._device, self._size = device, size

    def release(self) -> None:
        """Give it back. Repeating it is harmless."""
        size, self._size = self._size, 0
        if size:
            self._device._pinned.give(self.address, size)


class _Buffers:
    """The buffers of one transfer. If it fails, they go back once the lane is done with them."""

    def __init__(self, lane: Lane) -> None:
        self._lane = lane
        self._last: deque[_Buffer] = deque(maxlen=2)  # no more are ever in use

    async def take(self, like: Layout) -> _Buffer:
        device = self._lane.device
        size = max(1 << (like.nbytes - 1).bit_length(), 4096)  # few sizes, since pinning is slow
        cache = device._pinned
        address = cache.take(size) or await offload(chores, partial(cache.grow, size))
        self._last.append(_Buffer(device, address, size, contiguous(like.dtype, like.shape)))
        return self._last[-1]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        for buffer in self._last if kind and issubclass(kind, Exception) else ():
            self._lane.reached(self._lane.ticket).subscribe(buffer.release)


async def copy_on(lane: Lane, source: Extent, target: Extent) -> None:
    """Submit a copy between two extents of one shape, each pinned or on the lane's device."""
    if source.layout.contiguous and target.layout.contiguous:
        nbytes = source.layout.nbytes
        await lane.submit(lane.queue.copy, target.address, source.address, nbytes, None)
    else:
        plan = copy_plan(lane.device, source.layout, target.layout)
        await lane.launch(plan, (source.address, target.address))
