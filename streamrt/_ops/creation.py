"""New tensors, and arrays that a GPU copies without staging."""

from functools import partial

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from streamrt._model import dtypes
from streamrt._model.dtypes import Scalar
from streamrt._model.layout import Layout, ShapeLike, contiguous, resolve_shape
from streamrt._model.site import caller
from streamrt._ops import checks
from streamrt._ops.builder import Builder
from streamrt._runtime import ambient, loops, submit, transfer, waiting
from streamrt._runtime import device as devices
from streamrt._runtime.device import Device, DeviceLike
from streamrt._runtime.hostmem import SMALL, Array, pinned_array
from streamrt._runtime.stream import Stream
from streamrt._runtime.tensor import Tensor
from streamrt._runtime.transfer import Upload
from streamrt._support.threads import chores


def _layout(shape: ShapeLike, dtype: DTypeLike) -> Layout:
    return contiguous(dtypes.resolve(dtype), resolve_shape(shape))


def _device_for(device: DeviceLike | None, stream: Stream | None) -> Device:
    if device is None and stream is not None:
        return ambient.line_of(stream).device
    return ambient.resolve_device(device)


def empty(
    shape: ShapeLike, dtype: DTypeLike = float, *, device: DeviceLike | None = None
) -> Tensor:
    """Return a tensor whose elements are whatever its memory last held."""
    return Tensor(*ambient.resolve_device(device)._pool.allocate(_layout(shape, dtype)))


def zeros(
    shape: ShapeLike,
    dtype: DTypeLike = float,
    *,
    device: DeviceLike | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return a tensor of zeros."""
    return _filled("zeros", _layout(shape, dtype), 0, _device_for(device, stream), stream)


def full(
    shape: ShapeLike,
    fill_value: Scalar,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return a tensor of one value. With no dtype, it has the one that NumPy gives the value."""
    if not isinstance(fill_value, Scalar):
        raise TypeError(f"full: fill_value must be a number, not {type(fill_value).__name__}")
    layout = _layout(shape, np.asarray(fill_value).dtype if dtype is None else dtype)
    word = dtypes.scalar_bits(fill_value, layout.dtype)
    return _filled("full", layout, word, _device_for(device, stream), stream)


def _filled(name: str, layout: Layout, word: int, device: Device, stream: Stream | None) -> Tensor:
    builder = Builder(name, device, stream, caller())
    result = builder.new(layout.dtype, layout.shape)
    key = (name, layout)
    if plan := device._plans.get(key):
        builder.add(plan, [word], [result])
    elif layout.size:
        builder.map(layout.dtype, [word], [], [(0, result)])
        builder.launches[0].plan.remember(key)
    builder.send()
    return result


async def pinned(shape: ShapeLike, dtype: DTypeLike = float) -> Array:
    """Return an uninitialised array that the current device's type copies without staging."""
    layout, device = _layout(shape, dtype), ambient.current_device()
    return await waiting.in_thread(chores, partial(_open_and_pin, device, layout))


def _open_and_pin(device: Device, layout: Layout) -> Array:
    return pinned_array(device._open(), layout)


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
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError("upload would lose the mask of a masked array; pass array.filled(value)")
    array = np.asarray(array)
    layout = _layout(array.shape, array.dtype)
    if out is not None and device is None:
        device = checks.tensor("upload", "out", out).device
    device = ambient.current_device() if device is None else devices.device(device)
    if out is not None:
        checks.outputs("upload", [out], checks.Common(device, layout.dtype, layout.shape))
    if not device._opened:
        await device.prepare()

    loop = loops.running()
    await loop.raise_if_cancelled()
    if array.nbytes > SMALL:
        # Fresh memory has no earlier work to wait for, so it can take the bytes right away.
        staged = Tensor(*device._pool.allocate(layout))
        await transfer.run_aside(device, Upload(site, staged._region, array))
        if out is None:
            submit.arrive(ambient.current_stream(device)._line, staged._region, site)
            return staged
        builder = Builder("upload", device, None, site)
        builder.map(out.dtype, [staged], [], [(0, out)])
        builder.send()
        return out
    if out is None and device._processor.host_addressable:
        out = Tensor(*device._pool.allocate(layout))
        np.copyto(out._region.array(), array)
        submit.arrive(ambient.current_stream(device)._line, out._region, site)
    else:
        out = Tensor(*device._pool.allocate(layout)) if out is None else out
        snapshot = np.array(array, layout.dtype, order="C")
        submit.send(ambient.target_for(device, None), Upload(site, out._region, snapshot))
    await loop.pause()
    return out
