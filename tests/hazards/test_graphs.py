"""Loops as graphs: built once, never shared by two runs, and safe from whatever else goes on."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

import streamrt as srt
from tests.hazards.rig import gpusim, isolated, loop_between, start_endless_loop
from tests.support import assert_waits, explode
from tools.gpucheck.raw import SIMULATED

pytestmark = pytest.mark.gpu


async def test_a_loop_made_anew_for_each_request_builds_one_graph_per_concurrent_run():
    async def serve(first, requests):
        async with srt.Stream():
            for start in range(first, first + requests):
                rounds = start % 3
                limit = srt.full((), start + rounds, "int64")
                loop, count = loop_between(start, limit, max_rounds=start + 2, resolve="device")
                assert (await loop.run(), await count.item()) == (rounds, start + rounds)

    before = gpusim.call_counts() if SIMULATED else None
    async with trio.open_nursery() as nursery:
        for first in 0, 1000:
            nursery.start_soon(serve, first, 20 if SIMULATED else 500)
    if SIMULATED:
        # The third is the trial loop, unless an earlier test has run it.
        assert (gpusim.call_counts() - before)["cuGraphInstantiateWithFlags"] <= 3


async def test_runs_of_one_structure_share_neither_state_nor_stop_flag():
    async with srt.Stream() as one, srt.Stream() as other:
        first, first_count = await start_endless_loop(one)
        second, second_count = await start_endless_loop(other)
        first.stop()
        assert await first.wait() == await first_count.item() - 1

        # This run takes over the first one's graph, and must not hear its late stop.
        with srt.StreamGuard(one):
            third = loop_between(0, srt.full((), 20, "int64"), resolve="device")[0].launch()
        first.stop()
        assert await third.wait() == 20

        await assert_waits(second.wait)
        second.stop()
        assert await second.wait() == await second_count.item() - 1


async def test_a_loop_is_captured_and_built_while_another_thread_frees_and_collects():
    finished, collected = threading.Event(), threading.Event()

    def churn():
        while not finished.wait(0.002):
            stream = srt.Stream()
            cycle = [srt.zeros(1000, "int64", stream=stream), stream, stream.record()]
            cycle.append(cycle)
            del stream, cycle
            gc.collect(1)
            collected.set()

    count, going = srt.zeros((), "int64"), srt.empty((), bool)
    with ThreadPoolExecutor() as threads:
        churning = threads.submit(churn)
        try:
            with srt.capture() as test:
                srt.less(count, 30, out=going)
            with srt.capture() as body:
                for _ in range(3):
                    collected.clear()
                    assert collected.wait(30)
                    srt.add(count, 1, out=count)
            assert await srt.While(going, body, test, resolve="device").run() == 10
        finally:
            finished.set()
            churning.result()


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [(explode, ZeroDivisionError, "on purpose"), (srt.Tensor.item, srt.StreamrtError, "capture")],
    ids=["raising", "reading"],
)
async def test_a_mistake_inside_a_capture_leaves_the_stream_usable(mistake, error, words):
    async def capture(x):
        with srt.capture():
            await mistake(srt.add(x, 1, out=x))

    async with srt.Stream():
        limit = srt.full((), 4, "int64")
        with pytest.raises(error, match=words):
            await capture(limit)
        gc.collect()
        assert await loop_between(0, limit, resolve="device")[0].run() == 4


@isolated(no_conditional_nodes=True, says="resolved on the host")
async def test_without_conditional_nodes_auto_falls_back_with_a_warning_and_device_raises():
    limit = srt.full((), 5, "int64")
    loop, count = loop_between(0, limit)
    assert (await loop.run(), await count.item()) == (5, 5)
    srt.copy(3, out=count)
    assert await loop.run() == 2

    with pytest.raises(srt.StreamError, match="NOT_SUPPORTED"):
        await loop_between(0, limit, resolve="device")[0].run()
    assert srt.device().status().healthy
    assert not gpusim.live_handles()["Graph"]
