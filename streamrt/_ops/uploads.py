"""Arrays on their way to a device, and arrays that a GPU copies without staging."""

from functools import partial

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from streamrt._model import dtypes
from streamrt._model.errors import OutOfMemoryError
from streamrt._model.layout import Layout, ShapeLike, contiguous
from streamrt._model.site import Site, caller
from streamrt._ops import checks
from streamrt._ops.builder import Builder
from streamrt._ops.creation import new_layout
from streamrt._runtime import ambient, loops, ordering, submit, transfer, waiting
from streamrt._runtime.device import Device, DeviceLike
from streamrt._runtime.hostmem import SMALL, Array, is_masked, pinned_array
from streamrt._runtime.regions import Region
from streamrt._runtime.signals import lock
from streamrt._runtime.tensor import Tensor
from streamrt._runtime.transfer import Upload
from streamrt._support.threads import chores


async def pinned(shape: ShapeLike, dtype: DTypeLike = float) -> Array:
    """Return an uninitialised array that the current device's type copies without staging."""
    layout = new_layout(shape, dtype)
    device = await waiting.opened_device(None)
    return await waiting.in_thread(chores, partial(pinned_array, device, layout))


async def upload(
    array: ArrayLike, device: DeviceLike | None = None, out: Tensor | None = None
) -> Tensor:
    """Copy an array to a new tensor or to `out`, in the order of that device's current stream.

    This never waits for the stream, and the array is the caller's again when it returns.
    """
    ambient.refuse_in_capture("upload()")
    site = caller()
    if isinstance(array, Tensor):
        raise TypeError("upload takes a NumPy array; move a tensor with .to() or streamrt.copy")
    if is_masked(array):
        raise TypeError("upload would lose the mask of a masked array; pass array.filled(value)")
    array = np.asarray(array)
    layout = contiguous(dtypes.resolve(array.dtype), array.shape)
    if out is not None and device is None:
        device = checks.tensor("upload", "out", out).device
    device = await waiting.opened_device(device)
    if out is not None:
        checks.outputs("upload", [out], checks.Common(device, layout.dtype, layout.shape))

    loop = loops.running()
    await loop.raise_if_cancelled()
    if array.nbytes > SMALL:
        if out is not None:
            await _overwrite(out, array, layout, site)
            return out
        out = await _to_new_memory(device, array, layout, site)
        submit.arrive(ambient.current_stream(device)._line, out._region, site)
        return out
    if out is None and device._processor.host_addressable:
        out = Tensor(*device._pool.allocate(layout))
        np.copyto(out._region.array(), array)
        submit.arrive(ambient.current_stream(device)._line, out._region, site)
    else:
        target = Tensor(*device._pool.allocate(layout)) if out is None else out
        command = Upload(site, target._region, np.array(array, layout.dtype, order="C"))
        # A new tensor may be shared at once, and owes nothing to the work before it.
        command.droppable, out = out is not None, target
        submit.send(ambient.target_for(device, None), command)
    await loop.pause()
    return out


async def _to_new_memory(device: Device, array: Array, layout: Layout, site: Site) -> Tensor:
    """New memory has no earlier work to wait for, so it can take the bytes right away."""
    tensor = Tensor(*device._pool.allocate(layout))
    await transfer.run_aside(device, Upload(site, tensor._region, array))
    return tensor


async def _overwrite(out: Tensor, array: Array, layout: Layout, site: Site) -> None:
    """Upload a large array into a tensor, where it may have to wait its turn somewhere."""
    device, region = out.device, out._region
    stream, command = ambient.current_stream(device), Upload(site, region, array)
    with lock:
        ahead = [*stream._line.unfinished()[-1:], *ordering.users(region)]
        idle = not stream._wrapped and all(stamp.poll() for stamp in ahead)
        job = submit.enqueue(stream._line, command) if idle and not _shared(region, array) else None
    if job:
        await transfer.conclude(job, command)
        return
    try:
        staged = await _to_new_memory(device, array, layout, site)
    except OutOfMemoryError:
        if device._processor.host_addressable:
            raise
        copy = partial(np.array, array, layout.dtype, order="C")
        snapshot = await waiting.in_thread(chores, copy)
        submit.send(ambient.target_for(device, None), Upload(site, region, snapshot))
    else:
        builder = Builder("upload", device, None, site)
        builder.map(out.dtype, [staged], [], [(0, out)])
        builder.send()


def _shared(region: Region, array: Array) -> bool:
    """Whether the array may lie in the region, where a copy in pieces would overwrite it."""
    host = region.device._processor.host_addressable
    return host and np.may_share_memory(region.array(), array)
