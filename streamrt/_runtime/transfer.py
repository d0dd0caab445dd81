"""Copies that leave a device: uploads, downloads and copies to another device."""

import numpy as np

from streamrt._model.site import Site
from streamrt._runtime import loops, ordering, submit, tap, waiting
from streamrt._runtime.ambient import refuse_in_capture
from streamrt._runtime.command import Command
from streamrt._runtime.device import Device
from streamrt._runtime.hostmem import SMALL, Array
from streamrt._runtime.job import Job
from streamrt._runtime.line import Line
from streamrt._runtime.plan import copy_plan
from streamrt._runtime.regions import Region
from streamrt._runtime.signals import lock
from streamrt._runtime.staging import Mover, copy_within, gather, landing_for
from streamrt._runtime.stains import spoiler
from streamrt._runtime.submit import Recorder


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
        mover, layout = Mover(), source.layout
        if source.device._processor.host_addressable:
            # In a net, the source's writers may be this job's own launches.
            await (await job.on(source.device)).drain()
            await mover.write(job, target, source.array())
        elif target.device._processor.host_addressable:
            await mover.read(job, source, target.array())
        elif await _linked(source.device, target.device):
            dense, landing = await gather(job, source), landing_for(job, target)
            source.device._check()
            lane, origin = await job.on(target.device), source.device._processor
            await lane.submit(
                lane.queue.copy, landing.address, dense.address, layout.nbytes, origin
            )
            if dense is not source:
                await lane.drain()  # the temporary is on a device whose pool cannot see this line
            await copy_within(job, landing, target)
        else:
            halfway = np.empty(layout.shape, layout.dtype)
            await mover.read(job, source, halfway)
            await mover.write(job, target, halfway)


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
        line = Line(device, device._borrow_queue(), f"{device} transfer", "auto", internal=True)
        try:
            job = submit.enqueue(line, command)
        finally:
            line.close()
    try:
        failure = await waiting.job_finished(job)
    except BaseException:
        with lock:
            job.abandon()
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
