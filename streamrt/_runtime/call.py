"""Python functions in stream order."""

import contextvars
import inspect
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from streamrt._model.dtypes import UINT8
from streamrt._model.extent import Extent
from streamrt._model.layout import contiguous
from streamrt._model.site import Site
from streamrt._runtime import waiting
from streamrt._runtime.command import Command
from streamrt._runtime.device import Device
from streamrt._runtime.failure import FailedError, Failure
from streamrt._runtime.hostmem import Array
from streamrt._runtime.job import Job
from streamrt._runtime.line import Stamp
from streamrt._runtime.loans import lend
from streamrt._runtime.regions import Region
from streamrt._runtime.signals import offload
from streamrt._runtime.staging import Mover
from streamrt._runtime.tensor import Tensor
from streamrt._support.threads import Workers

MAX_CALLS = 16
"""How many calls run at once, over all streams."""

callers = Workers("call", MAX_CALLS)


class Call(Command):
    """Runs a function on a helper thread, with NumPy arrays in place of tensors."""

    def __init__(
        self, device: Device, fn: Callable[..., object], args: Sequence[object], site: Site
    ) -> None:
        if not callable(fn) or inspect.iscoroutinefunction(fn):
            raise TypeError(f"call() runs a plain function on a helper thread, not {fn!r}")
        regions = [arg._region for arg in args if isinstance(arg, Tensor)]
        for position, arg in enumerate(args):
            if isinstance(arg, Tensor) and arg.device is not device:
                raise ValueError(
                    f"argument {position} is on {arg.device} but the stream is on {device}; "
                    "move it with .to()"
                )
        super().__init__("call", site, regions, [r for r in regions if r.layout.writable])
        self.device = device
        self.fn = fn
        self.args = args
        self._regions = regions
        self._context = contextvars.copy_context()

    async def perform(self, job: Job) -> None:
        """Wait for the stream, run the function, and put back what it wrote."""
        lane = await job.on(self.device)
        await lane.drain()
        if self.device._processor.host_addressable:
            # The leases keep the memory for as long as the function keeps an array.
            await self._invoke(job, [r.array(lend(r.allocation)) for r in self._regions])
            return
        mover = Mover()
        arrays = await _mirror(job, mover, self._regions)
        await self._invoke(job, arrays)
        for region, array in zip(self._regions, arrays, strict=True):
            if array.size and region in self.writes:
                await mover.write(job, region, array)

    async def _invoke(self, job: Job, arrays: list[Array]) -> None:
        supply = iter(arrays)
        args = [next(supply) if isinstance(arg, Tensor) else arg for arg in self.args]
        if failure := await offload(callers, partial(self._run, job, args)):
            raise FailedError(failure)

    def _run(self, job: Job, args: list[object]) -> Failure | None:
        job.check(self)  # it may have waited long for a thread
        try:
            self._context.copy().run(_call, job.stamp, self.fn, args)
        except BaseException as error:  # even SystemExit only fails the command
            # This frame is still running, so it cannot be cleared, and it holds the arrays.
            traceback = error.__traceback__ and error.__traceback__.tb_next
            failure = Failure.raised(self.name, self.site, error.with_traceback(traceback))
            del self, job, args
            return failure
        return None


def _call(stamp: Stamp, fn: Callable[..., object], args: list[object]) -> None:
    waiting.running_call.set(stamp)
    result = fn(*args)
    if inspect.iscoroutine(result) or inspect.isgenerator(result) or inspect.isasyncgen(result):
        if inspect.iscoroutine(result):
            result.close()
        raise TypeError(
            f"call() runs a plain function, but this one returned {result!r}, whose body never ran"
        )


async def _mirror(job: Job, mover: Mover, regions: Sequence[Region]) -> list[Array]:
    """Return host copies of regions. Those that overlap on the device overlap on the host too."""
    arrays: dict[Region, Array] = {}
    for group in _overlapping_groups(regions):
        first = group[0]
        if len(group) == 1:
            array = arrays[first] = np.empty(first.layout.shape, first.layout.dtype)
            if array.size:
                await mover.read(job, first, array)
            array.flags.writeable = first.layout.writable
            continue
        span = np.empty(max(region.end for region in group) - first.start, np.uint8)
        source = first.view(first.start - first.address, contiguous(UINT8, span.shape))
        await mover.read(job, source, span)
        for region in group:
            address = span.ctypes.data + region.address - first.start
            arrays[region] = Extent(address, region.layout).array(span)
    return [arrays[region] for region in regions]


def _overlapping_groups(regions: Sequence[Region]) -> list[list[Region]]:
    groups: list[list[Region]] = []
    end = 0
    for region in sorted(set(regions), key=lambda region: region.start):
        if region.start >= end:
            groups.append([])
        groups[-1].append(region)
        end = max(end, region.end)
    return groups
