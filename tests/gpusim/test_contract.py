"""What correct programs can rely on, and where the driver makes them wait."""

import ctypes
import threading

import numpy as np
from cuda.bindings import driver as cu

from tests.gpusim.client import (
    KERNELS,
    cubin,
    download,
    gpusim,
    hold,
    launch,
    load,
    new_stream,
    ok,
    pinned,
    record,
    simulated,
    status,
    use,
)

Pool = cu.CUmemPool_attribute
Pointer = cu.CUpointer_attribute
DEVICE = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE


def blocked_in(name, call):
    """Start `call` on a thread, and return that once it is inside the driver call `name`."""
    before = gpusim.call_counts()[name]
    thread = threading.Thread(target=lambda: (use(), call()))
    thread.start()
    while gpusim.call_counts()[name] == before:
        thread.join(0.001)
    return thread


def new_pool(device=0):
    properties = cu.CUmemPoolProps()
    properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type, properties.location.id = DEVICE, device
    return ok(cu.cuMemPoolCreate(properties))


@simulated()
def test_the_statuses_are_those_of_the_bindings():
    for each in gpusim.errors.Status:
        assert status([cu.CUresult(each.value)]) == each.name


@simulated("--gpus 3")
def test_devices_and_contexts():
    assert status(cu.cuDeviceGetCount()) == "NOT_INITIALIZED"
    assert ok(cu.cuGetErrorName(cu.CUresult(700))) == b"CUDA_ERROR_ILLEGAL_ADDRESS"
    context = use(2)
    assert ok(cu.cuDeviceGetCount()) == 3
    assert status(cu.cuDeviceGet(3)) == "INVALID_DEVICE"
    assert int(ok(cu.cuCtxGetDevice())) == int(ok(cu.cuStreamGetDevice(2))) == 2
    assert int(ok(cu.cuStreamGetCtx(1))) == int(context)
    assert ok(cu.cuStreamGetPriority(ok(cu.cuStreamCreateWithPriority(1, -99)))) == -5
    assert gpusim.live_handles() == {"Stream": 1}
    ok(cu.cuDevicePrimaryCtxRelease(2))
    assert gpusim.live_handles() == {}
    assert gpusim.activated_devices() == {2}


@simulated(says="an event is untimed")
def test_events():
    use()
    held, follower = new_stream(), new_stream()
    event = ok(cu.cuEventCreate(0))
    ok(cu.cuEventQuery(event))
    start, gate = record(held), hold(held)
    ok(cu.cuEventRecord(event, held))
    assert status(cu.cuEventElapsedTime(start, event)) == "NOT_READY"
    ok(cu.cuStreamWaitEvent(follower, event, 0))
    ok(cu.cuEventRecord(event, new_stream()))
    ok(cu.cuEventSynchronize(event))
    assert status(cu.cuStreamQuery(follower)) == "NOT_READY"  # Its wait kept the earlier record.
    gate[0] = 1
    end, untimed = record(follower), ok(cu.cuEventCreate(2))
    ok(cu.cuEventRecord(untimed, follower))
    ok(cu.cuStreamSynchronize(follower))
    assert ok(cu.cuEventElapsedTime(start, end)) > 0
    assert status(cu.cuEventElapsedTime(start, untimed)) == "INVALID_HANDLE"


@simulated()
def test_the_legacy_stream_orders_only_blocking_streams():
    use()
    blocking, free, words = ok(cu.cuStreamCreate(0)), new_stream(), pinned(2, np.uint64)
    gate = hold(1)
    ok(cu.cuStreamWriteValue32(blocking, words.ctypes.data, 5, 0))
    ok(cu.cuStreamWriteValue64(free, words.ctypes.data + 8, 2**40, 0))
    ok(cu.cuStreamSynchronize(free))
    assert words.tolist() == [0, 2**40]
    gate[0] = 1
    ok(cu.cuStreamSynchronize(1))
    assert words[0] == 5


@simulated(says="a host function may not call CUDA")
def test_a_host_function_stalls_only_its_stream():
    use()
    stream, other, proceed, seen = new_stream(), new_stream(), threading.Event(), []

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def function(data):
        proceed.wait()
        seen.extend([data, status(cu.cuStreamQuery(other))])

    ok(cu.cuLaunchHostFunc(stream, ctypes.cast(function, ctypes.c_void_p).value, 42))
    ok(cu.cuEventSynchronize(record(other)))
    assert status(cu.cuStreamQuery(stream)) == "NOT_READY"
    proceed.set()
    ok(cu.cuStreamSynchronize(stream))
    assert seen == [42, "NOT_PERMITTED"]


@simulated()
def test_pageable_uploads_are_staged_and_pinned_ones_are_not():
    use()
    stream, buffer = new_stream(), int(ok(cu.cuMemAlloc(12)))
    pageable, locked = np.zeros(1, np.int32), pinned()
    gate = hold(stream)
    ok(cu.cuMemcpyHtoDAsync(buffer, pageable.ctypes.data, 4, stream))
    ok(cu.cuMemcpyAsync(buffer + 4, locked.ctypes.data, 4, stream))
    ok(cu.cuMemsetD16Async(buffer + 8, 1, 2, stream))
    pageable[0] = locked[0] = gate[0] = 1
    result = np.empty(3, np.int32)
    ok(cu.cuMemcpyDtoHAsync(result.ctypes.data, buffer, 12, stream))
    assert result.tolist() == [0, 1, 0x10001]


@simulated()
def test_a_pitched_copy():
    use()
    source, buffer = np.arange(20, dtype=np.uint8).reshape(4, 5), ok(cu.cuMemAlloc(6))
    copy = cu.CUDA_MEMCPY2D()
    copy.srcMemoryType, copy.srcHost = cu.CUmemorytype.CU_MEMORYTYPE_HOST, source.ctypes.data
    copy.dstMemoryType, copy.dstDevice = cu.CUmemorytype.CU_MEMORYTYPE_DEVICE, buffer
    copy.srcXInBytes, copy.srcY, copy.srcPitch = 2, 1, 5
    copy.dstPitch, copy.WidthInBytes, copy.Height = 2, 2, 3
    ok(cu.cuMemcpy2DAsync(copy, 0))
    assert (download(buffer, 6, np.uint8) == source[1:, 2:4].ravel()).all()


@simulated()
def test_a_pool_keeps_memory_only_up_to_its_threshold():
    use()
    pool, stream, (free, _) = new_pool(), new_stream(), ok(cu.cuMemGetInfo())

    def cycle():
        buffer = ok(cu.cuMemAllocFromPoolAsync(3 << 20, pool, stream))
        assert int(ok(cu.cuPointerGetAttribute(Pointer.CU_POINTER_ATTRIBUTE_CONTEXT, buffer))) == 0
        assert [each.size for each in gpusim.live_allocations()] == [3 << 20]
        ok(cu.cuMemFreeAsync(buffer, stream))
        ok(cu.cuStreamSynchronize(stream))
        return int(ok(cu.cuMemPoolGetAttribute(pool, Pool.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)))

    assert cycle() == 0
    ok(cu.cuMemPoolSetAttribute(pool, Pool.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, cu.cuuint64_t(2**60)))
    assert cycle() == cycle() == free - ok(cu.cuMemGetInfo())[0] == 4 << 20
    ok(cu.cuMemPoolTrimTo(pool, 0))
    assert ok(cu.cuMemGetInfo())[0] == free


@simulated("--gpus 2", says="this device has no access")
def test_pools_need_a_grant_of_their_own():
    home = use(0)
    granted, private, plain = new_pool(), new_pool(), ok(cu.cuMemAlloc(4))
    buffers = [ok(cu.cuMemAllocFromPoolAsync(4, pool, 0)) for pool in (granted, private)]
    ok(cu.cuCtxSynchronize())
    access = cu.CUmemAccessDesc()
    access.location.type, access.location.id = DEVICE, 1
    access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    ok(cu.cuMemPoolSetAccess(granted, [access], 1))
    use(1)
    fill = load("fill")
    ok(cu.cuCtxEnablePeerAccess(home, 0))
    assert status(cu.cuCtxEnablePeerAccess(home, 0)) == "PEER_ACCESS_ALREADY_ENABLED"
    for buffer in plain, buffers[0]:
        ok(launch(fill, buffer, 9))
        assert download(buffer, 1) == 9
    ok(launch(fill, buffers[1], 9))
    assert status(cu.cuCtxSynchronize()) == "ILLEGAL_ADDRESS"


@simulated("--queue-depth 8")
def test_a_full_launch_queue_blocks():
    use()
    add, cell, stream = load("add"), pinned(), new_stream()
    gate = hold(stream)
    for _ in range(7):
        ok(launch(add, cell, 1, stream=stream))
    late = blocked_in("cuLaunchKernel", lambda: launch(add, cell, 1, stream=stream))
    late.join(0.05)
    assert late.is_alive()
    gate[0] = 1
    late.join()
    ok(cu.cuStreamSynchronize(stream))
    assert cell[0] == 8


@simulated()
def test_a_module_load_waits_for_a_spinning_kernel_and_holds_up_launches():
    use()
    (spin, fill), image = load("spin fill"), cubin(KERNELS)
    stop, cell, busy, idle = pinned(), pinned(), new_stream(), new_stream()
    ok(launch(spin, stop, stream=busy, grid=2, block=64))
    ok(launch(fill, cell, 7, stream=idle))
    ok(cu.cuStreamSynchronize(idle))
    loader = blocked_in("cuModuleLoadData", lambda: cu.cuModuleLoadData(image))
    launcher = blocked_in("cuLaunchKernel", lambda: launch(fill, stop, 1, stream=idle))
    launcher.join(0.05)
    assert (loader.is_alive(), launcher.is_alive(), cell[0]) == (True, True, 7)
    stop[0] = 1
    loader.join()
    launcher.join()


@simulated("--gpus 2", says="the block cannot be")
def test_libraries_and_function_queries():
    use(1)
    stream = new_stream()
    use(0)
    library = ok(cu.cuLibraryLoadData(cubin(KERNELS), None, None, 0, None, None, 0))
    kernel, cell = ok(cu.cuLibraryGetKernel(library, b"fill")), pinned()
    assert status(cu.cuLibraryGetKernel(library, b"absent")) == "NOT_FOUND"
    ok(launch(kernel, cell, 3, stream=stream))  # A kernel takes its context from the stream.
    ok(cu.cuStreamSynchronize(stream))
    assert cell[0] == 3
    function = ok(cu.cuKernelGetFunction(kernel))
    assert [ok(cu.cuFuncGetParamInfo(function, n)) for n in (0, 1)] == [(0, 8), (8, 4)]
    assert status(cu.cuFuncGetParamInfo(function, 2)) == "INVALID_VALUE"
    assert ok(cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, 256, 0)) == 8
    assert status(launch(function, cell, 1, block=1025)) == "INVALID_VALUE"
    assert status(launch(function, cell, 1, grid=0)) == "INVALID_VALUE"
    assert status(launch(function, cell, 1, shared=64 << 10)) == "INVALID_VALUE"
    limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    ok(cu.cuFuncSetAttribute(function, limit, 64 << 10))
    ok(launch(function, cell, 1, shared=64 << 10))
    ok(cu.cuLibraryUnload(library))
    assert status(launch(function, cell, 1)) == "INVALID_HANDLE"
