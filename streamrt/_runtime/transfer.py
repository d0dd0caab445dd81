"""Copies that leave a device: uploads, downloads and copies to another device."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from streamrt._model.errors import OutOfMemoryError
from streamrt._model.extent import Extent
from streamrt._model.layout import contiguous
from streamrt._model.site import Site
from streamrt._runtime import loops, ordering, submit, tap, waiting
from streamrt._runtime.ambient import refuse_in_capture
from streamrt._runtime.command import Command
from streamrt._runtime.device import Device
from streamrt._runtime.failure import FailedError, Failure
from streamrt._runtime.hostmem import SMALL, Array
from streamrt._runtime.job import Job
from streamrt._runtime.line import Line
from streamrt._runtime.plan import copy_plan
from streamrt._runtime.regions import Region
from streamrt._runtime.signals import lock
from streamrt._runtime.staging import Mover, copy_on
from streamrt._runtime.stains import spoiler
from streamrt._runtime.submit import Recorder

_PIECE = 32 << 20
"""The most that a copy between two GPUs holds in a temporary, on either one or on the host."""


class Upload(Command):
    """Writes an array to a region."""

    def __init__(self, site: Site, region: Region, array: Array) -> None:
        super().__init__("upload", site, writes=[region])
        self.array = array
        self.mover = Mover()

    async def perform(self, job: Job) -> None:
        """Move the bytes."""
        if self.array.size:
            await self.mover.write(job, self.writes[0], self.array)
        if self.mover.cancelled:
            raise FailedError(Failure(self.name, self.site, "was cancelled part-way"))


class Download(Command):
    """Reads a region into an array."""

    def __init__(self, site: Site, region: Region, array: Array) -> None:
        super().__init__("download", site, reads=[region])
        self.array = array
        self.mover = Mover()

    async def perform(self, job: Job) -> None:
        """Move the bytes."""
        if self.array.size:
            await self.mover.read(job, self.reads[0], self.array)


class Transfer(Command):
    """Copies between regions of one shape on two devices, of which one at least is a GPU."""

    def __init__(self, site: Site, source: Region, target: Region) -> None:
        super().__init__("copy", site, [source], [target])

    async def perform(self, job: Job) -> None:
        """Take the shortest route that is known to work."""
        (source,), (target,) = self.reads, self.writes
        mover = Mover()
        if source.device._processor.host_addressable:
            # In a net, the source's writers may be this job's own launches.
            await (await job.on(source.device)).drain()
            await mover.write(job, target, source.array())
        elif target.device._processor.host_addressable:
            await mover.read(job, source, target.array())
        else:
            if await _linked(source.device, target.device):
                with suppress(OutOfMemoryError):  # The way through the host takes no device memory.
                    await self._over_the_link(job)
                    return
            await self._through_the_host(job, mover)

    async def _over_the_link(self, job: Job) -> None:
        (source,), (target,) = self.reads, self.writes
        whole = source.layout.contiguous and target.layout.contiguous
        for count, (part, place) in enumerate(
            self._pieces(source.layout.nbytes if whole else _PIECE)
        ):
            if count:
                await job.release_temporaries()
            dense, landing = await _contiguous(job, part), await _contiguous(job, place)
            if dense is not part:
                await copy_on(await job.on(source.device), part, dense)
            source.device._check()
            lane, origin = await job.on(target.device), source.device._processor
            nbytes = part.layout.nbytes
            await lane.submit(lane.queue.copy, landing.address, dense.address, nbytes, origin)
            if dense is not part:
                await lane.drain()  # the temporary is on a device whose pool cannot see this line
            if landing is not place:
                await copy_on(lane, landing, place)

    async def _through_the_host(self, job: Job, mover: Mover) -> None:
        for part, place in self._pieces(_PIECE):
            halfway = np.empty(part.layout.shape, part.layout.dtype)
            await mover.read(job, part, halfway)
            await mover.write(job, place, halfway)

    def _pieces(self, limit: int) -> Iterator[tuple[Region, Region]]:
        (source,), (target,) = self.reads, self.writes
        for (_, part), (_, place) in zip(source.pieces(limit), target.pieces(limit), strict=True):
            yield _region_of(source, part), _region_of(target, place)


def _region_of(whole: Region, part: Extent) -> Region:
    return whole.view(part.address - whole.address, part.layout)


async def _contiguous(job: Job, region: Region) -> Region:
    """Return the region if it is contiguous, and otherwise a temporary like it that is."""
    layout = region.layout
    if layout.contiguous:
        return region
    return await job.temporary(region.device, contiguous(layout.dtype, layout.shape))


async def _linked(source: Device, target: Device) -> bool:
    """From a backlog job, return whether one device can copy straight from another."""
    await target._probe(source)
    return source in target._linked


def copy_across(target: Line | Recorder, source: Region, destination: Region, site: Site) -> None:
    """Send a copy between regions of one shape and dtype on two devices."""
    source.device._check()
    if not destination.layout.size:
        return
    if source.device._processor.host_addressable and destination.device._processor.host_addressable:
        plan = copy_plan(destination.device, source.layout, destination.layout)
        words = (source.address, destination.address)
        submit.launch(target, plan, words, [source], [destination], site)
    else:
        submit.send(target, Transfer(site, source, destination))


async def run_aside(device: Device, command: Upload | Download) -> None:
    """Run a transfer on a line of its own, where it waits for nothing but its data."""
    await loops.running().raise_if_cancelled()
    with lock:
        device._check()
        side = device._side
        line = side.for_upload() if isinstance(command, Upload) else side.for_download()
        try:
            job = submit.enqueue(line, command)
        finally:
            line.close()
    await conclude(job, command)


async def conclude(job: Job, command: Upload | Download) -> None:
    """Wait for a transfer. If the task is cancelled, stop it and let go of its array."""
    try:
        failure = await waiting.job_finished(job)
    except BaseException:
        job.cancel()
        command.mover.cancel()
        raise
    if failure:
        raise failure.receive()


async def download(region: Region, array: Array, site: Site) -> None:
    """Fill an array with what the region's writers so far leave in it."""
    refuse_in_capture("a download")
    device = region.device
    if device._processor.host_addressable and array.nbytes <= SMALL:
        loop = loops.running()
        await loop.raise_if_cancelled()
        if _copy_if_ready(region, array, site):
            await loop.pause()
            return
    await run_aside(device, Download(site, region, array))


def _copy_if_ready(region: Region, array: Array, site: Site) -> bool:
    with lock:
        region.device._check()
        stamps = ordering.writers(region)
        if spoiler(region) or not all(stamp.done() for stamp in stamps):
            return False
        if tap.observer and not tap.observer.reading(region, site):
            return False
        np.copyto(array, region.array())
        for stamp in stamps:
            ordering.observe(stamp.line, stamp.position)
        return True
