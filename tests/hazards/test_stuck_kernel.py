"""A kernel that never ends gives no error, so the runtime has to stay responsive and tell."""

import sys

import pytest
import trio

import streamrt as srt
from tests.hazards.rig import gpusim, isolated
from tests.support import eventually
from tools.gpucheck.raw import SIMULATED, Raw, pinned

pytestmark = pytest.mark.gpu

SOURCE = """
__global__ void stuck(unsigned long long flag) { while (!*(volatile long long*)flag) {} }
__global__ void step(long long* count) { ++*count; }
"""
PAST_THE_DRIVERS_QUEUE = 1200


@isolated()
async def test_submitting_behind_a_stuck_kernel_never_blocks_and_the_status_names_it():
    with Raw().current():
        flag = pinned(1)
    stuck = srt.Kernel(SOURCE, "stuck", ["uint64"])
    step = srt.Kernel(SOURCE, "step", [srt.InOut("int64")])
    for kernel in stuck, step:
        await kernel.compile()
    count, other = srt.zeros((), "int64"), srt.zeros((), "int64")
    await other.item()
    await eventually(lambda: not srt.device().status().pending)
    known = len(gpusim.blocking_calls()) if SIMULATED else 0

    async with srt.Stream(name="jammed") as stream:
        _, line = stuck(flag.ctypes.data, grid=1, block=1), sys._getframe().f_lineno
        for _ in range(PAST_THE_DRIVERS_QUEUE):
            step(count, grid=1, block=1)
        for wait in stream.drain, count.item, lambda: stream.throttle(10):
            with trio.move_on_after(0.01) as deadline:
                await wait()
            assert deadline.cancelled_caught

        status = srt.device().status()
        assert status.healthy
        assert status.pending > PAST_THE_DRIVERS_QUEUE
        oldest = status.oldest
        assert (oldest.name, oldest.stream) == ("stuck", "jammed"), oldest
        assert oldest.source.startswith(f"{__file__}:{line}"), oldest
        assert oldest.age >= 0.03

        step(other, grid=1, block=1, stream=srt.device().default_stream)
        assert await other.item() == 1
        flag[0] = 1
    assert await count.item() == PAST_THE_DRIVERS_QUEUE
    if SIMULATED:
        assert not gpusim.blocking_calls()[known:]
