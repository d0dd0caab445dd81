"""Copies and memsets, with CUDA's rules for which of them wait."""

from ctypes import Structure, c_int, c_uint64
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gpusim import record
from gpusim.api.allocations import DEVICE_MEMORY, HOST_MEMORY
from gpusim.attributes import ATTRIBUTES
from gpusim.errors import Status, require
from gpusim.machine import Context, current_context
from gpusim.marshal import U32, structure
from gpusim.memory import Bytes, Span
from gpusim.scheduler import LEGACY, Stream, scheduler

UNIFIED_MEMORY = 4
STAGING = 64 << 10  # A pageable upload larger than this waits for its stream.


class Box(Span):
    """A span laid out as slices of rows of bytes."""

    def __init__(self, address: int, shape: tuple[int, ...], pitches: tuple[int, ...] = ()) -> None:
        self.shape = shape
        self.strides = (*pitches, 1)
        extent = 1 + sum((n - 1) * stride for n, stride in zip(shape, self.strides, strict=True))
        super().__init__(address, extent)

    def view(self) -> Bytes:
        flat = self.bytes()
        return flat if len(self.shape) == 1 else as_strided(flat, self.shape, self.strides)

    def expect(self, memory_type: int) -> "Box":
        if memory_type == HOST_MEMORY:
            require(self.device is None, f"{self.address:#x} is device memory, not host memory")
        elif memory_type == DEVICE_MEMORY:
            self.mapped()
        else:
            simulated = memory_type == UNIFIED_MEMORY
            require(simulated, f"memory type {memory_type} is not simulated", Status.NOT_SUPPORTED)
        return self

    def check_reach(self, context: Context, *, write: bool) -> None:
        reachable = not self.allocation or self.allocation.reachable_from(
            context.device, write=write
        )
        require(reachable, f"device {context.device.ordinal} has no access to {self.allocation}")


@dataclass
class Copy:
    target: Box
    source: Box

    def __call__(self) -> None:
        source, target = self.source.view(), self.target.view()
        if not (self.source.device and self.source.device.loses_writes_to(self.target.device)):
            target[...] = source


@dataclass
class Fill:
    target: Box
    value: int
    width: int

    def __post_init__(self) -> None:
        address = self.target.mapped().address
        require(address % self.width == 0, f"{address:#x} is not aligned to {self.width} bytes")

    def __call__(self) -> None:
        self.target.view().view(f"u{self.width}").fill(self.value % (1 << 8 * self.width))


class Side2D(Structure):
    _fields_ = structure({"x y": c_uint64, "type": c_int, "host device array pitch": c_uint64})


class Copy2D(Structure):
    _fields_ = structure({"source target": Side2D, "width height": c_uint64})


class Side3D(Structure):
    _fields_ = structure(
        {"x y z lod": c_uint64, "type": c_int, "host device array reserved pitch rows": c_uint64}
    )


class Copy3D(Structure):
    _fields_ = structure({"source target": Side3D, "width height depth": c_uint64})


def pitched_copy(description: Copy2D | Copy3D) -> Copy:
    shape = (getattr(description, "depth", 1), description.height, description.width)
    require(all(shape), "the copy is empty")

    def box(side: Any) -> Box:
        fits = side.x + shape[2] <= side.pitch <= ATTRIBUTES["MAX_PITCH"]
        require(fits or shape[:2] == (1, 1), f"the rows do not fit a pitch of {side.pitch}")
        plane = side.pitch * getattr(side, "rows", 0)
        require(shape[0] == 1 or side.y + shape[1] <= side.rows, "the slices overlap")
        base = side.host if side.type == HOST_MEMORY else side.device
        start = base + getattr(side, "z", 0) * plane + side.y * side.pitch + side.x
        return Box(start, shape, (plane, side.pitch)).expect(side.type)

    return Copy(box(description.target), box(description.source))


def _submit(copy: Copy, stream: Stream, *, synchronous: bool) -> None:
    source, target = copy.source, copy.target
    if source.pageable and target.device:
        # The bytes are staged before the call returns, but may reach the device later.
        record.may_block("the source is pageable")
        if synchronous or source.size > STAGING:
            scheduler.wait_for(stream.outstanding())
        staged = source.view().copy()
        stream.submit(lambda: np.copyto(target.view(), staged))
        return
    operation = stream.submit(copy)
    within_host = not source.device and not target.device
    if target.pageable or within_host or (synchronous and not (source.device and target.device)):
        record.may_block("the copy is synchronous" if synchronous else "no DMA can do this copy")
        scheduler.wait_for([operation])
        stream.context.check()


def _copy(copy: Copy, stream: Stream | None) -> None:
    """Copy on a stream, or synchronously."""
    context = current_context().check()
    on = stream or Stream.find(LEGACY)
    for box in (copy.source, copy.target):
        if box.allocation and box.allocation.pool:
            reason = "copying pool memory needs the stream's context to be current"
            require(context is on.context, reason, Status.INVALID_CONTEXT)
            box.check_reach(context, write=box is copy.target)
    _submit(copy, on, synchronous=stream is None)


def _linear(target: int, source: int, size: int, kinds: str, stream: Stream | None = None) -> None:
    require(abs(target - source) >= size, "the source and the target overlap, which is undefined")
    to, from_ = ({"H": HOST_MEMORY, "D": DEVICE_MEMORY, "?": UNIFIED_MEMORY}[k] for k in kinds)
    if size:
        _copy(Copy(Box(target, (size,)).expect(to), Box(source, (size,)).expect(from_)), stream)


def cuMemcpyHtoD(target: int, source: int, size: int) -> None:
    _linear(target, source, size, "DH")


def cuMemcpyDtoH(target: int, source: int, size: int) -> None:
    _linear(target, source, size, "HD")


def cuMemcpyAsync(target: int, source: int, size: int, stream: Stream) -> None:
    _linear(target, source, size, "??", stream)


def cuMemcpyHtoDAsync(target: int, source: int, size: int, stream: Stream) -> None:
    _linear(target, source, size, "DH", stream)


def cuMemcpyDtoHAsync(target: int, source: int, size: int, stream: Stream) -> None:
    _linear(target, source, size, "HD", stream)


def cuMemcpy2DAsync(description: Copy2D, stream: Stream) -> None:
    _copy(pitched_copy(description), stream)


def cuMemcpyPeerAsync(
    target: int, to: Context, source: int, from_: Context, size: int, stream: Stream
) -> None:
    if size:
        copy = Copy(Box(target, (size,)), Box(source, (size,)))
        for box, context in ((copy.target, to), (copy.source, from_)):
            device = context.check().device
            require(box.device is device, f"{box.address:#x} is not on device {device.ordinal}")
        stream.submit(copy)


def _memset(address: int, value: int, width: int, count: int, stream: Stream | None = None) -> None:
    current_context().check()
    if not count:
        return
    fill = Fill(Box(address, (count * width,)), value, width)
    on = stream or Stream.find(LEGACY)
    fill.target.check_reach(on.context, write=True)
    operation = on.submit(fill)
    if stream is None and fill.target.device is None:
        record.may_block("a memset of host memory is synchronous")
        scheduler.wait_for([operation])


def cuMemsetD8(address: int, value: U32, count: int) -> None:
    _memset(address, value, 1, count)


def cuMemsetD32(address: int, value: U32, count: int) -> None:
    _memset(address, value, 4, count)


def cuMemsetD16Async(address: int, value: U32, count: int, stream: Stream) -> None:
    _memset(address, value, 2, count, stream)


def cuMemsetD32Async(address: int, value: U32, count: int, stream: Stream) -> None:
    _memset(address, value, 4, count, stream)
