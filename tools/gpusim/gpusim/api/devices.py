"""Initialisation, device queries, contexts and peer access."""

import ctypes
import functools
from ctypes import c_int, c_uint64

from cuda.bindings.driver import CUdevice_attribute, CUresult  # type: ignore[import-untyped]

from gpusim import record
from gpusim.errors import CudaError, Status, require
from gpusim.machine import Context, Device, current_context, devices, process, thread
from gpusim.marshal import I32, U32
from gpusim.memory import release_cached
from gpusim.options import options
from gpusim.scheduler import reset, scheduler

# Whatever is not listed is 0: a feature that this device lacks.
ATTRIBUTES = {
    "ASYNC_ENGINE_COUNT": 3,
    "CAN_MAP_HOST_MEMORY": 1,
    "CAN_USE_64_BIT_STREAM_MEM_OPS": 1,
    "CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM": 1,
    "CAN_USE_STREAM_WAIT_VALUE_NOR": 1,
    "CLOCK_RATE": 1_000_000,
    "COMPUTE_CAPABILITY_MAJOR": 9,
    "COMPUTE_PREEMPTION_SUPPORTED": 1,
    "CONCURRENT_KERNELS": 1,
    "GLOBAL_MEMORY_BUS_WIDTH": 64,
    "GPU_OVERLAP": 1,
    "HOST_NUMA_ID": -1,
    "HOST_REGISTER_SUPPORTED": 1,
    "L2_CACHE_SIZE": 1 << 20,
    "MAX_BLOCKS_PER_MULTIPROCESSOR": 32,
    "MAX_BLOCK_DIM_X": 1024,
    "MAX_BLOCK_DIM_Y": 1024,
    "MAX_BLOCK_DIM_Z": 64,
    "MAX_GRID_DIM_X": 2**31 - 1,
    "MAX_GRID_DIM_Y": 65535,
    "MAX_GRID_DIM_Z": 65535,
    "MAX_PITCH": 2**31 - 1,
    "MAX_REGISTERS_PER_BLOCK": 65536,
    "MAX_REGISTERS_PER_MULTIPROCESSOR": 65536,
    "MAX_SHARED_MEMORY_PER_BLOCK": 48 << 10,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 227 << 10,
    "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": 228 << 10,
    "MAX_THREADS_PER_BLOCK": 1024,
    "MAX_THREADS_PER_MULTIPROCESSOR": 2048,
    "MEMORY_CLOCK_RATE": 1_000_000,
    "MEMORY_POOLS_SUPPORTED": 1,
    "MULTIPROCESSOR_COUNT": options.multiprocessors,
    "RESERVED_SHARED_MEMORY_PER_BLOCK": 1024,
    "STREAM_PRIORITIES_SUPPORTED": 1,
    "TEXTURE_ALIGNMENT": 512,
    "TOTAL_CONSTANT_MEMORY": 65536,
    "UNIFIED_ADDRESSING": 1,
    "WARP_SIZE": 32,
}
_BY_NUMBER = {
    int(getattr(CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")): value
    for name, value in ATTRIBUTES.items()
}
_PCI_BUS_ID, _LAST_ATTRIBUTE = 33, 147


@functools.cache
def _static_text(text: str) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(text.encode())


def static_text(text: str) -> int:
    """The address of a C string that lasts as long as the process."""
    return ctypes.addressof(_static_text(text))


def _write_text(address: int, capacity: int, text: str) -> None:
    require(address and capacity > 0, "there is no room for the text")
    data = text.encode()[: capacity - 1] + b"\0"
    ctypes.memmove(address, data, len(data))


def _error_name(status: int) -> str:
    try:
        return str(CUresult(status).name)
    except ValueError:
        raise CudaError(Status.INVALID_VALUE) from None


def cuInit(flags: U32) -> None:
    require(flags == 0, "the flags must be 0")
    if process.forked:
        raise CudaError(Status.NOT_INITIALIZED)
    if not devices:
        raise CudaError(Status.NO_DEVICE)
    process.initialised = True


def cuDriverGetVersion(version: c_int) -> None:
    version.value = 13000


def cuGetErrorName(status: I32, text: c_uint64) -> None:
    text.value = static_text(_error_name(status))


def cuGetErrorString(status: I32, text: c_uint64) -> None:
    words = _error_name(status).removeprefix("CUDA_").removeprefix("ERROR_")
    text.value = static_text(words.lower().replace("_", " "))


def cuDeviceGetCount(count: c_int) -> None:
    count.value = len(devices)


def cuDeviceGet(out: c_int, device: Device) -> None:
    out.value = device.ordinal


def cuDeviceGetName(text: int, capacity: I32, device: Device) -> None:
    _write_text(text, capacity, "Simulated GPU")


def cuDeviceGetPCIBusId(text: int, capacity: I32, device: Device) -> None:
    _write_text(text, capacity, f"0000:{device.ordinal + 1:02x}:00.0")


def cuDeviceGetUuid(uuid: int, device: Device) -> None:
    _write_text(uuid, 16, f"gpusim-{device.ordinal:08}")


def cuDeviceTotalMem(size: c_uint64, device: Device) -> None:
    size.value = device.total


def cuDeviceGetAttribute(out: c_int, attribute: I32, device: Device) -> None:
    if not 0 < attribute <= _LAST_ATTRIBUTE:
        raise CudaError(Status.INVALID_VALUE)
    out.value = device.ordinal + 1 if attribute == _PCI_BUS_ID else _BY_NUMBER.get(attribute, 0)


def cuDevicePrimaryCtxRetain(out: c_uint64, device: Device) -> None:
    if not device.context.references:
        record.may_block("creating a context is slow")
    device.context.references += 1
    device.context.ever_active = True
    out.value = device.context.handle


def cuDevicePrimaryCtxRelease(device: Device) -> None:
    require(device.context.references, "the context is not retained", Status.INVALID_CONTEXT)
    device.context.references -= 1
    if not device.context.references:
        reset(device.context)


def cuDevicePrimaryCtxReset(device: Device) -> None:
    reset(device.context)


def cuDevicePrimaryCtxGetState(device: Device, flags: c_int, active: c_int) -> None:
    flags.value = device.context.flags
    active.value = device.context.references > 0


def cuDevicePrimaryCtxSetFlags(device: Device, flags: U32) -> None:
    device.context.flags = flags


def cuCtxGetCurrent(out: c_uint64) -> None:
    out.value = thread.contexts[-1].handle if thread.contexts else 0


def cuCtxSetCurrent(context: Context | None) -> None:
    thread.contexts[-1:] = [context] if context else []


def cuCtxPushCurrent(context: Context) -> None:
    thread.contexts.append(context)


def cuCtxPopCurrent(out: c_uint64 | None) -> None:
    handle = current_context().handle
    thread.contexts.pop()
    if out is not None:
        out.value = handle


def cuCtxGetDevice(out: c_int) -> None:
    cuCtxGetDevice_v2(out, None)


def cuCtxGetDevice_v2(out: c_int, context: Context | None) -> None:
    if not context and not thread.contexts:  # Libraries ask this to learn whether there is one.
        raise CudaError(Status.INVALID_CONTEXT)
    out.value = (context or current_context()).device.ordinal


def cuCtxGetFlags(out: c_int) -> None:
    out.value = current_context().flags


def cuCtxGetId(context: Context | None, out: c_uint64) -> None:
    out.value = (context or current_context()).handle


def cuCtxSynchronize() -> None:
    cuCtxSynchronize_v2(None)


def cuCtxSynchronize_v2(context: Context | None) -> None:
    context = (context or current_context()).check()
    record.may_block("it waits for the device")
    scheduler.drain(context)
    release_cached(context.check().device)


def cuDeviceCanAccessPeer(out: c_int, device: Device, peer: Device) -> None:
    out.value = device.can_reach(peer)


def cuCtxEnablePeerAccess(peer: Context, flags: U32) -> None:
    context = current_context().check()
    require(flags == 0, "the flags must be 0")
    if not context.device.can_reach(peer.check().device):
        raise CudaError(Status.PEER_ACCESS_UNSUPPORTED)
    if peer.device in context.peers:
        raise CudaError(Status.PEER_ACCESS_ALREADY_ENABLED)
    context.peers.add(peer.device)


def cuCtxDisablePeerAccess(peer: Context) -> None:
    context = current_context().check()
    if peer.device not in context.peers:
        raise CudaError(Status.PEER_ACCESS_NOT_ENABLED)
    context.peers.remove(peer.device)
