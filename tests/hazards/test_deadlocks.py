"""Ways in which the driver's locks, the GIL and a loop that waits for the host can meet."""

import ctypes
import threading
import time

import numpy as np
import pytest
import trio

import streamrt as srt
from tests.hazards.rig import gpusim, isolated, simulated_only, start_endless_loop
from tests.support import counter_loop, eventually, values
from tools.gpucheck.raw import SIMULATED, Raw, Spinner, launch, new_stream

pytestmark = pytest.mark.gpu


@isolated()
async def test_completions_arrive_while_a_thread_holds_the_gil_inside_the_driver():
    tasks, rounds = (8, 25) if SIMULATED else (100, 100)
    raw, finished, statuses = Raw(), threading.Event(), set()

    def hold_the_gil():
        synchronize = ctypes.PyDLL("libcuda.so.1").cuCtxSynchronize
        with raw.current():
            while not finished.is_set():
                statuses.add(synchronize())
                time.sleep(0.001)

    async def count():
        async with srt.Stream():
            x = srt.zeros((), "int64")
            for _ in range(rounds):
                await srt.add(x, 1, out=x).wait()
            assert await x.item() == rounds

    threading.Thread(target=hold_the_gil, daemon=True).start()
    async with trio.open_nursery() as nursery:
        for _ in range(tasks):
            nursery.start_soon(count)
    finished.set()
    assert statuses == {0}
    if SIMULATED:  # These two are the only ways for Python to get onto a driver's thread.
        assert not {"cuLaunchHostFunc", "cuStreamAddCallback"} & set(gpusim.call_counts())


@isolated()
async def test_kernels_load_beside_an_endless_loop_and_the_loop_still_stops():
    raw = Raw()

    def foreign_first_launch():
        with raw.current():
            launch(raw.load("nothing"), new_stream())

    handle, count = await start_endless_loop(srt.Stream())
    x = await srt.upload(np.arange(3, dtype="int16"))
    assert await values(srt.multiply(x, x)) == [0, 1, 4]
    await trio.to_thread.run_sync(foreign_first_launch)
    foreign_first_launch()  # PyTorch would do it right here, on the only thread that can stop us
    handle.stop()
    assert await handle.wait() == await count.item() - 1


@simulated_only
@isolated()
async def test_a_loop_is_cancelled_while_a_foreign_load_holds_the_drivers_lock():
    raw = Raw()
    with raw.current():
        spinner, stream = Spinner(raw), new_stream()
    loop, count = counter_loop(None, resolve="device")

    def load():
        with raw.current():
            raw.load("nothing")

    async with trio.open_nursery() as loading:
        async with trio.open_nursery() as looping:
            looping.start_soon(loop.run)
            # The trial loop accounts for four.
            await eventually(lambda: gpusim.kernel_counts()["end_segment"] > 6)
            with raw.current():
                spinner.start(stream)
            loads = gpusim.call_counts()["cuModuleLoadData"]
            loading.start_soon(trio.to_thread.run_sync, load)
            await eventually(lambda: gpusim.call_counts()["cuModuleLoadData"] > loads)
            looping.cancel_scope.cancel()
        assert srt.device().status().healthy
        spinner.release()  # Only an event loop that never waited for the lock gets here.
    assert await count.item() > 0
