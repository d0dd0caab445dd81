"""Programs that are wrong on hardware, at least sometimes, fail here."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver as cu

from tests.gpusim.client import (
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


@pytest.mark.parametrize("waits", [True, False])
@simulated()
def test_a_dropped_event_wait_gives_a_wrong_answer(waits):
    use()
    fill, copy = load("fill copy")
    producer, consumer = new_stream(), new_stream()
    cell, seen = ok(cu.cuMemAlloc(4)), pinned()
    wrong = 0
    for value in range(1, 101):
        ok(launch(fill, cell, value, stream=producer))
        if waits:
            ok(cu.cuStreamWaitEvent(consumer, record(producer), 0))
        ok(launch(copy, seen, cell, stream=consumer))
        ok(cu.cuCtxSynchronize())
        wrong += seen[0] != value
    assert (wrong == 0) == waits


@simulated(says="has been freed")
def test_freeing_before_another_stream_has_read():
    use()
    copy, owner, reader = load("copy"), new_stream(), new_stream()
    buffer = ok(cu.cuMemAllocAsync(4, owner))
    ok(cu.cuStreamWaitEvent(reader, record(owner), 0))
    gate = hold(reader)
    ok(launch(copy, pinned(), buffer, stream=reader))
    ok(cu.cuMemFreeAsync(buffer, owner))
    ok(cu.cuStreamSynchronize(owner))
    gate[0] = 1
    assert status(cu.cuStreamSynchronize(reader)) == "ILLEGAL_ADDRESS"


@simulated(says="has not been allocated yet")
def test_using_pool_memory_before_its_allocation():
    use()
    fill, owner, user = load("fill"), new_stream(), new_stream()
    hold(owner)
    ok(launch(fill, ok(cu.cuMemAllocAsync(4, owner)), 1, stream=user))
    assert status(cu.cuStreamSynchronize(user)) == "ILLEGAL_ADDRESS"


@simulated(says="has been freed")
def test_freeing_pinned_memory_under_a_copy():
    use()
    stream, host = new_stream(), pinned().ctypes.data
    gate = hold(stream)
    ok(cu.cuMemcpyHtoDAsync(ok(cu.cuMemAlloc(4)), host, 4, stream))
    ok(cu.cuMemFreeHost(host))
    gate[0] = 1
    assert status(cu.cuStreamSynchronize(stream)) == "ILLEGAL_ADDRESS"


@simulated("--gpus 2", says="the current context is that of device 1")
def test_the_wrong_context():
    use(0)
    fill, stream, cell = load("fill"), new_stream(), ok(cu.cuMemAlloc(4))
    pooled = ok(cu.cuMemAllocAsync(4, stream))
    use(1)
    assert status(launch(fill, cell, 1, stream=stream)) == "INVALID_HANDLE"
    assert status(launch(fill, cell, 1, stream=new_stream())) == "INVALID_HANDLE"
    assert status(cu.cuEventRecord(ok(cu.cuEventCreate(0)), stream)) == "INVALID_HANDLE"
    assert status(cu.cuMemcpyAsync(cell, pooled, 4, stream)) == "INVALID_CONTEXT"
    event = ok(cu.cuEventCreate(0))
    calls = {cu.cuStreamCreate: 0, cu.cuEventQuery: event, cu.cuEventSynchronize: event}
    with ThreadPoolExecutor() as fresh:
        for call, argument in calls.items():
            assert status(fresh.submit(call, argument).result()) == "INVALID_CONTEXT"


@simulated(says="the source and the target overlap")
def test_an_overlapping_copy():
    use()
    buffer = int(ok(cu.cuMemAlloc(16)))
    ok(cu.cuMemcpyAsync(buffer, buffer + 8, 8, 0))
    assert status(cu.cuMemcpyAsync(buffer, buffer + 7, 8, 0)) == "INVALID_VALUE"


@simulated(says="fill takes 12 bytes of parameters, but was given 8")
def test_a_short_parameter_buffer():
    use()
    fill, cell = load("fill"), pinned()
    values = np.array([cell.ctypes.data, 7], np.uint64)

    def launch_with(size):
        size = ctypes.c_size_t(size)
        extra = (ctypes.c_uint64 * 5)(1, values.ctypes.data, 2, ctypes.addressof(size), 0)
        return status(cu.cuLaunchKernel(fill, 1, 1, 1, 1, 1, 1, 0, 0, 0, ctypes.addressof(extra)))

    assert [launch_with(8), launch_with(12)] == ["INVALID_VALUE", "SUCCESS"]
    ok(cu.cuCtxSynchronize())
    assert cell[0] == 7


@simulated(says="neither device memory nor pinned")
def test_a_pointer_passed_as_32_bits():
    use()
    values = np.array([int(ok(cu.cuMemAlloc(4))) % 2**32, 7], np.uint32)
    pointers = np.array([values.ctypes.data, values.ctypes.data + 4], np.uint64)
    ok(cu.cuLaunchKernel(load("fill"), 1, 1, 1, 1, 1, 1, 0, 0, pointers.ctypes.data, 0))
    assert status(cu.cuCtxSynchronize()) == "ILLEGAL_ADDRESS"


@simulated(says="is past the end of the 128-byte device allocation")
def test_writing_past_a_buffer_is_a_sticky_error():
    use()
    fill, stream = load("fill"), new_stream()
    ok(launch(fill, ok(cu.cuMemAlloc(128)), 1, block=33))
    assert status(cu.cuCtxSynchronize()) == "ILLEGAL_ADDRESS"
    assert status(cu.cuMemAlloc(4)) == status(cu.cuStreamQuery(stream)) == "ILLEGAL_ADDRESS"


BAD_KERNELS = {
    "*(int*)((char*)p + 2) = 1": ("MISALIGNED_ADDRESS", "not aligned to 4"),
    "*(int4*)(p + 2) = make_int4(n, n, 3, 4)": ("MISALIGNED_ADDRESS", "not aligned to 16"),
    "p[-1] = 1": ("ILLEGAL_ADDRESS", "between allocations"),
    "__shared__ int s[8]; s[n] = n; __syncthreads(); *p = s[*p & 7]": ("ILLEGAL_ADDRESS", "shared"),
    "volatile int a[8]; a[n] = 1; *p = a[n / 2]": ("ILLEGAL_ADDRESS", "local"),
    "__trap()": ("LAUNCH_FAILED", "trapped"),
    "assert(n < 3)": ("ASSERT", "n < 3"),
    'asm volatile("pmevent 1;")': ("ILLEGAL_INSTRUCTION", "unknown instruction pmevent"),
}


@simulated(says="gpusim: device 0")
def test_bad_kernels_fault_with_a_reason():
    for body, (error, reason) in BAD_KERNELS.items():
        use()
        kernel = load("k", f"KERNEL k(int* p) {{ int n = threadIdx.x; {body}; }}")
        ok(launch(kernel, ok(cu.cuMemAlloc(256)), block=64))
        assert status(cu.cuCtxSynchronize()) == error, body
        assert reason in gpusim.violations()[-1]
        ok(cu.cuDevicePrimaryCtxRelease(0))


@simulated(says="neither device memory nor pinned")
def test_a_kernel_cannot_touch_pageable_memory():
    use()
    pageable = np.zeros(1, np.int32)
    ok(launch(load("fill"), pageable, 1))
    assert status(cu.cuCtxSynchronize()) == "ILLEGAL_ADDRESS"


@simulated(says="is not a live Stream handle")
def test_stale_handles_and_double_frees():
    use()
    stream, event, buffer = new_stream(), ok(cu.cuEventCreate(0)), ok(cu.cuMemAlloc(4))
    assert status(cu.cuMemsetD8(buffer, 0, 5)) == "INVALID_VALUE"
    assert status(cu.cuStreamQuery(int(event))) == "INVALID_HANDLE"
    for result in cu.cuStreamDestroy(stream), cu.cuEventDestroy(event), cu.cuMemFree(buffer):
        ok(result)
    assert status(cu.cuStreamQuery(stream)) == status(cu.cuEventQuery(event)) == "INVALID_HANDLE"
    assert status(cu.cuMemFree(buffer)) == status(cu.cuMemsetD8(buffer, 0, 4)) == "INVALID_VALUE"


@simulated()
def test_fresh_memory_is_poisoned():
    use()
    assert (download(ok(cu.cuMemAlloc(64)), 64, np.uint8) == 0xCD).all()


@simulated(says="cuMemAllocManaged: NOT_SUPPORTED: not simulated")
def test_an_unknown_call_fails_by_name():
    use()
    assert status(cu.cuMemAllocManaged(4, 1)) == "NOT_SUPPORTED"
