"""Allocating and freeing: device memory, pools and pinned host memory."""

import ctypes
from ctypes import Structure, c_int, c_uint, c_uint64
from typing import Any

from cuda.bindings.driver import CUmemPool_attribute, CUpointer_attribute

from gpusim import record
from gpusim.errors import CudaError, Status, require
from gpusim.machine import Context, Device, current_context
from gpusim.marshal import I32, U32, array, name_of, structure
from gpusim.memory import (
    ALIGNMENT,
    READ_WRITE,
    Allocation,
    Pool,
    Span,
    allocation_at,
    allocations,
    round_up,
)
from gpusim.scheduler import Stream, await_context_lock, scheduler

HOST_MEMORY, DEVICE_MEMORY = 1, 2


class Location(Structure):
    _fields_ = structure({"type id": c_int})

    def device(self) -> Device:
        require(self.type == 1, "only device locations are simulated", Status.NOT_SUPPORTED)
        return Device.find(self.id)


class PoolProperties(Structure):
    _fields_ = structure(
        {"type handle_types": c_int, "location": Location, "security max_size": c_uint64}
    )


class Access(Structure):
    _fields_ = structure({"location": Location, "flags": c_int})


def _slow_call(reason: str) -> Context:
    context = current_context().check()
    record.may_block(reason)
    await_context_lock(context)
    return context


def _to_free(address: int, *kinds: str) -> Allocation:
    found = allocations.get(address)
    if found is None or found.released or found.kind not in kinds:
        reason = f"{address:#x} is not the start of a live {' or '.join(kinds)} allocation"
        raise CudaError(Status.INVALID_VALUE, reason)
    return found


def cuMemGetInfo(free: c_uint64, total: c_uint64) -> None:
    device = current_context().check().device
    free.value, total.value = device.free, device.total


def cuMemAlloc(out: c_uint64, size: int) -> None:
    context = _slow_call("allocating device memory may synchronise")
    require(size, "the size is 0")
    context.device.claim(round_up(size, ALIGNMENT))
    out.value = Allocation("device", size, context, context.device).address


def cuMemFree(address: int) -> None:
    current_context().check()
    if not address:
        return
    allocation = _to_free(address, "device", "pool")
    if allocation.pool:  # No synchronisation here: the client promises that all use is over.
        allocation.pool.begin_free(allocation, 0)
        allocation.pool.finish_free(allocation, 0)
    elif allocation.owner:
        allocation.released = True
        _slow_call("freeing device memory synchronises")
        scheduler.drain(allocation.owner)
        allocation.destroy()


def cuMemHostAlloc(out: c_uint64, size: int, flags: U32) -> None:
    context = _slow_call("pinning memory is slow and may synchronise")
    require(size, "the size is 0")
    require(flags < 8, f"unknown flags {flags:#x}")
    out.value = Allocation.pinned(size, context).address


def cuMemAllocHost(out: c_uint64, size: int) -> None:
    cuMemHostAlloc(out, size, 0)


def cuMemFreeHost(address: int) -> None:
    # Nothing promises that this waits, so work that still uses the memory faults.
    _slow_call("unpinning memory may synchronise")
    if address:
        _to_free(address, "pinned").destroy()


def cuMemHostGetDevicePointer(out: c_uint64, address: int, flags: U32) -> None:
    current_context().check()
    require(flags == 0, "the flags must be 0")
    require(Span(address, 1).mapped().device is None, f"{address:#x} is not host memory")
    out.value = address


def _known(address: int) -> Allocation:
    found = allocation_at(address)
    if found is None or found.released:
        raise CudaError(Status.INVALID_VALUE)  # How clients learn that memory is pageable.
    return found


def _pointer_attribute(out: int, attribute: int, address: int, found: Allocation | None) -> None:
    device = found and (found.device or (found.owner and found.owner.device))
    values: dict[str, tuple[Any, object]] = {
        "CONTEXT": (c_uint64, found and found.owner and found.owner.handle),
        "MEMORY_TYPE": (c_uint, found and (DEVICE_MEMORY if found.device else HOST_MEMORY)),
        "DEVICE_POINTER": (c_uint64, found and address),
        "HOST_POINTER": (c_uint64, None if found and found.device else address),
        "SYNC_MEMOPS": (ctypes.c_bool, 0),
        "BUFFER_ID": (c_uint64, found and found.handle),
        "IS_MANAGED": (ctypes.c_bool, 0),
        "DEVICE_ORDINAL": (c_int, device.ordinal if device else -2),
        "RANGE_START_ADDR": (c_uint64, found and found.address),
        "RANGE_SIZE": (c_uint64, found and found.size),
        "MAPPED": (ctypes.c_bool, found and 1),
        "ACCESS_FLAGS": (c_uint, found and READ_WRITE),
        "MEMPOOL_HANDLE": (c_uint64, found and found.pool and found.pool.handle),
    }
    name = name_of(CUpointer_attribute, attribute, "CU_POINTER_ATTRIBUTE_")
    require(name in values, f"attribute {name} is not simulated", Status.NOT_SUPPORTED)
    kind, value = values[name]
    array(kind, out, 1)[0] = value or 0


def cuPointerGetAttribute(out: int, attribute: I32, address: int) -> None:
    _pointer_attribute(out, attribute, address, _known(address))


def cuPointerGetAttributes(count: U32, attributes: int, outs: int, address: int) -> None:
    wanted = zip(array(c_int, attributes, count), array(c_uint64, outs, count), strict=True)
    for attribute, out in wanted:
        _pointer_attribute(out, attribute, address, allocation_at(address))


def _default_pool(device: Device) -> Pool:
    device.default_pool = device.default_pool or Pool(device, implicit=True)
    return device.default_pool


def cuDeviceGetMemPool(out: c_uint64, device: Device) -> None:
    out.value = _default_pool(device).handle


def cuMemPoolCreate(out: c_uint64, properties: PoolProperties) -> None:
    require(properties.type == 1, "allocType must be CU_MEM_ALLOCATION_TYPE_PINNED")
    require(not properties.handle_types, "shareable pools are not simulated", Status.NOT_SUPPORTED)
    out.value = Pool(properties.location.device(), properties.max_size).handle


def cuMemPoolTrimTo(pool: Pool, keep: int) -> None:
    pool.trim(keep)


def cuMemPoolGetAttribute(pool: Pool, attribute: I32, out: int) -> None:
    name = name_of(CUmemPool_attribute, attribute, "CU_MEMPOOL_ATTR_")
    if name.startswith("REUSE_"):
        array(c_int, out, 1)[0] = pool.reuse.get(name, 1)
        return
    sizes = {
        "RELEASE_THRESHOLD": pool.threshold,
        "RESERVED_MEM_CURRENT": pool.reserved,
        "USED_MEM_CURRENT": pool.used,
    }
    require(name in sizes, f"attribute {name} is not simulated", Status.NOT_SUPPORTED)
    array(c_uint64, out, 1)[0] = sizes[name]


def cuMemPoolSetAttribute(pool: Pool, attribute: I32, address: int) -> None:
    name = name_of(CUmemPool_attribute, attribute, "CU_MEMPOOL_ATTR_")
    if name.startswith("REUSE_"):
        pool.reuse[name] = array(c_int, address, 1)[0]
    elif name == "RELEASE_THRESHOLD":
        pool.threshold = array(c_uint64, address, 1)[0]
    else:
        raise CudaError(Status.NOT_SUPPORTED, f"setting {name} is not simulated")


def cuMemPoolSetAccess(pool: Pool, descriptions: int, count: int) -> None:
    for description in array(Access, descriptions, count):
        device, flags = description.location.device(), description.flags
        if device is pool.device:
            require(flags == READ_WRITE, "a pool's own device keeps access", Status.INVALID_DEVICE)
        elif not flags:
            pool.access.pop(device, None)
        elif pool.reserved and not device.can_reach(pool.device):
            raise CudaError(Status.INVALID_DEVICE, "that device cannot reach the pool's device")
        else:
            pool.access[device] = flags


def cuMemAllocFromPoolAsync(out: c_uint64, size: int, pool: Pool, stream: Stream) -> None:
    if not size:
        out.value = 0
        return
    allocation = pool.allocate(size, stream.handle)
    stream.submit(lambda: setattr(allocation, "usable", allocation.alive))
    out.value = allocation.address


def cuMemAllocAsync(out: c_uint64, size: int, stream: Stream) -> None:
    cuMemAllocFromPoolAsync(out, size, _default_pool(stream.context.device), stream)


def cuMemFreeAsync(address: int, stream: Stream) -> None:
    if not address:
        return
    allocation = _to_free(address, "pool", "device")
    pool = allocation.pool

    def free() -> None:
        allocation.check_usable()  # The free must follow the allocation, like any other use.
        if pool:
            pool.finish_free(allocation, stream.handle)
        allocation.destroy()

    allocation.released = True
    if pool:
        pool.begin_free(allocation, stream.handle)
    stream.submit(free)
