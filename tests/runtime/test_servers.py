"""What a server does to the runtime: it preloads and forks, shares guards, gives up and crashes."""

import asyncio
import contextlib

import numpy as np
import pytest

import streamrt as srt
from tests.support import allocated, background, eventually, run_python, tick

FORKING = """
import os, sys, warnings, trio, streamrt as srt
warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, about fork and threads

SOURCE = "__global__ void seven(int* x) { *x = 7; }"
seven = srt.Kernel(SOURCE, "seven", [srt.Out("int32")], cpu=lambda x: x.fill(7))

async def request(device):
    try:
        async with srt.Stream(device):
            seven(x := srt.empty((), "int32"), grid=1, block=1)
            print(x.device, await x.item())
    except srt.StreamrtError as error:
        print(error)

def in_a_worker(device=None):
    if not (worker := os.fork()):
        trio.run(request, device)
        sys.exit()
    assert os.waitpid(worker, 0)[1] == 0
"""


def test_workers_can_use_kernels_that_were_defined_before_the_fork(device):
    source = f"{FORKING}in_a_worker(); trio.run(request, None)"
    assert run_python(source) == (0, f"{device} 7\n" * 2, "")


@pytest.mark.gpu
def test_listing_gpus_before_a_fork_leaves_workers_the_cpu_and_names_the_cause():
    code, output, errors = run_python(
        f"{FORKING}srt.devices(); in_a_worker('cpu'); in_a_worker('cuda')"
    )
    assert (code, errors) == (0, "")
    on_the_cpu, on_the_gpu = output.splitlines()
    assert on_the_cpu == "cpu:0 7"
    assert "choose devices after the fork" in on_the_gpu


def test_a_crash_with_work_in_flight_prints_its_traceback_and_no_more(device):
    code, output, errors = run_python("""
        import numpy as np, trio, streamrt as srt
        from tests.support import counter_loop

        async def main():
            shared = srt.zeros(8, device="cpu")
            await shared.wait()
            exported = np.from_dlpack(shared)
            srt.testing.hold(held := srt.Stream())
            pending = srt.zeros(8, stream=held)
            running = counter_loop(None)[0].launch(srt.Stream())
            await srt.zeros(8).wait()
            raise KeyError("on purpose")

        trio.run(main)
    """)
    assert (code, output) == (1, "")
    unindented = [line for line in errors.splitlines() if not line.startswith(" ")]
    assert unindented == ["Traceback (most recent call last):", "KeyError: 'on purpose'"]


@pytest.mark.parametrize("kind", ["device", "stream"])
def test_tasks_that_share_a_guard_each_get_back_what_they_had(device, peer, run, kind):
    shared = srt.DeviceGuard(peer) if kind == "device" else srt.StreamGuard(srt.Stream(peer))
    inside, left = [], []

    async def entrant(home, turn):
        with srt.StreamGuard(own := srt.Stream(home)):
            with shared:
                inside.append(srt.current_device())
                await eventually(lambda: len(inside) == 2 and len(left) == turn)
            left.append(srt.current_stream() is own)

    async def main():  # The first in is the first out, which a stack on the guard would mix up.
        async with background(entrant, device, 0):
            await eventually(lambda: inside)
            await entrant(peer, 1)

    run(main)
    assert (inside, left) == ([peer, peer], [True, True])


def test_a_request_cancelled_twice_delays_no_other_and_leaks_nothing(device):
    gates = []

    async def request():
        async with srt.Stream() as stream:
            x = srt.zeros(1000, "int32")
            gates.append(srt.testing.hold(stream))
            for _ in range(1000):
                srt.add(x, 1, out=x)
            await x.wait()

    async def main():
        before = allocated(device)
        task = asyncio.create_task(request())
        await eventually(lambda: gates)
        for _ in range(2):
            task.cancel()
            await tick()
        with contextlib.suppress(asyncio.CancelledError):
            await task
        assert task.cancelled()
        del task

        async with srt.Stream():
            assert await srt.sum(srt.full(1000, 2, "int32")).item() == 2000
        gates.pop().release()
        await eventually(lambda: allocated(device) <= before)

    asyncio.run(main())


async def test_a_native_loop_ends_within_a_round_of_its_stop():
    rounds = np.zeros((), "int64")  # shared, so that it can be read while the loop runs
    with srt.DeviceGuard("cpu"):
        count = srt.from_dlpack(rounds)
        with srt.capture() as body:
            srt.add(count, 1, out=count)
        handle = srt.While(srt.full((), True), body, max_rounds=2**60, resolve="device").launch()
    await eventually(lambda: rounds > 1000)
    handle.stop()
    at_the_stop = int(rounds)
    assert await handle.wait() <= at_the_stop + 1
