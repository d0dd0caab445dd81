"""New tensors."""

import numpy as np
from numpy.typing import DTypeLike

from streamrt._model import dtypes
from streamrt._model.dtypes import Scalar
from streamrt._model.layout import Layout, ShapeLike, contiguous, resolve_shape
from streamrt._model.site import caller
from streamrt._ops.builder import Builder
from streamrt._runtime import ambient
from streamrt._runtime.device import Device, DeviceLike
from streamrt._runtime.stream import Stream
from streamrt._runtime.tensor import Tensor


def new_layout(shape: ShapeLike, dtype: DTypeLike) -> Layout:
    """Return the layout for a shape and a dtype as users give them."""
    return contiguous(dtypes.resolve(dtype), resolve_shape(shape))


def _device_for(device: DeviceLike | None, stream: Stream | None) -> Device:
    if device is None and stream is not None:
        return ambient.line_of(stream).device
    return ambient.resolve_device(device)


def empty(
    shape: ShapeLike, dtype: DTypeLike = float, *, device: DeviceLike | None = None
) -> Tensor:
    """Return a tensor whose elements are whatever its memory last held."""
    return Tensor(*ambient.resolve_device(device)._pool.allocate(new_layout(shape, dtype)))


def zeros(
    shape: ShapeLike,
    dtype: DTypeLike = float,
    *,
    device: DeviceLike | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return a tensor of zeros."""
    return _filled("zeros", new_layout(shape, dtype), 0, _device_for(device, stream), stream)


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
    layout = new_layout(shape, np.asarray(fill_value).dtype if dtype is None else dtype)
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
