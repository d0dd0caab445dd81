"""Pipelines: throughput against the ideal, overhead against a chain of threads, and memory."""

import asyncio
import gc
import time
import tracemalloc
from collections.abc import Iterator
from functools import partial

import numpy as np
import trio

import streamrt as srt
from tools.bench.harness import OURS, Figure, Race, Timed, race

STAGES = 4
IN_FLIGHT = 32
LATENCY = 0.005


def rows() -> Iterator[Race | Figure]:
    for loop, run, chain in ("trio", trio.run, trio_chain), ("asyncio", on_asyncio, asyncio_chain):
        yield throughput(f"{loop}, host stages", run, on_host(dawdle), sleep_alone)
        yield throughput(
            f"{loop}, CPU device stages", run, on_devices(dawdle_on_stream), call_alone
        )
        count = 2000
        yield race(
            f"overhead per item and stage, {loop}",
            {
                OURS: partial(run, through, on_host(increment), range(count)),
                "to_thread chain": partial(run, chain, range(count)),
            },
            target=0.5,
            units=count * STAGES,
            repeats=5,
        )
    tiles = [np.zeros(16, np.float32)] * 500
    stages = on_devices(lambda x: srt.add(x, 1))
    seconds = min(trio.run(through, stages, tiles).seconds for _ in range(3))
    yield Figure("a CPU device stage with one operator", seconds / len(tiles) / STAGES * 1e6, "µs")
    yield Figure("memory at 100,000 items over 10,000", trio.run(growth), "times", at_most=1.1)


def increment(x):
    return x + 1


def dawdle(x):
    time.sleep(LATENCY)
    return x


def dawdle_on_stream(x):
    srt.current_stream().call(time.sleep, LATENCY)
    return x


def on_host(fn):
    return [srt.Stage(fn) for _ in range(STAGES)]


def on_devices(fn):
    return [srt.Stage(fn, on=f"cpu:{index}") for index in range(STAGES)]


def on_asyncio(main, *args):
    return asyncio.run(main(*args))


async def through(stages, items) -> Timed:
    async with srt.Pipeline(*stages, max_in_flight=IN_FLIGHT) as pipe:
        start = time.perf_counter()
        async with pipe.map(items) as results:
            collected = [result async for result in results]
        return Timed(time.perf_counter() - start, collected)


def sleep_alone(count):
    for _ in range(count):
        time.sleep(LATENCY)


def call_alone(count):
    stream = srt.Stream("cpu")
    for _ in range(count):
        stream.call(time.sleep, LATENCY)
    stream.synchronize()


def throughput(name, run, stages, alone) -> Figure:
    """The ideal is the pace of one stage's work done back to back, with no pipeline around it.

    It is measured beside each run, because a sleep overshoots by an amount that varies with load.
    """
    items = [np.zeros(16, np.float32)] * 200
    shares = []
    for _ in range(3):
        start = time.perf_counter()
        alone(len(items) + STAGES - 1)  # the last item leaves that many steps after the first came
        ideal = time.perf_counter() - start
        shares.append(100 * ideal / run(through, stages, items).seconds)
    title = f"{STAGES} stages of {LATENCY * 1e3:g} ms, {name}"
    return Figure(title, float(np.median(shares)), "% of ideal throughput", at_least=90)


async def trio_chain(items) -> Timed:
    async def feed(outbox):
        async with outbox:
            for item in items:
                await outbox.send(item)

    async def stage(inbox, outbox):
        async with outbox:
            async for item in inbox:
                await outbox.send(await trio.to_thread.run_sync(increment, item))

    start = time.perf_counter()
    async with trio.open_nursery() as nursery:
        outbox, inbox = trio.open_memory_channel(IN_FLIGHT // STAGES)
        nursery.start_soon(feed, outbox)
        for _ in range(STAGES):
            outbox, following = trio.open_memory_channel(IN_FLIGHT // STAGES)
            nursery.start_soon(stage, inbox, outbox)
            inbox = following
        collected = [item async for item in inbox]
    return Timed(time.perf_counter() - start, collected)


async def asyncio_chain(items) -> Timed:
    queues = [asyncio.Queue(IN_FLIGHT // STAGES) for _ in range(STAGES + 1)]

    async def feed():
        for item in items:
            await queues[0].put(item)

    async def stage(inbox, outbox):
        for _ in items:
            await outbox.put(await asyncio.to_thread(increment, await inbox.get()))

    start = time.perf_counter()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(feed())
        for index in range(STAGES):
            tasks.create_task(stage(queues[index], queues[index + 1]))
        collected = [await queues[-1].get() for _ in items]
    return Timed(time.perf_counter() - start, collected)


async def growth() -> float:
    """Return the peak of Python's heap over 100,000 items, against that over the first 10,000."""
    source = (np.zeros(4096, np.float32) for _ in range(100_000))
    peaks = []
    gc.collect()
    tracemalloc.start()
    try:
        pipe = srt.Pipeline(*on_host(increment), max_in_flight=IN_FLIGHT)
        async with pipe, pipe.map(source) as results:
            for count in (10_000, 90_000):
                for _ in range(count):
                    await anext(results)
                peaks.append(tracemalloc.get_traced_memory()[1])
    finally:
        tracemalloc.stop()
    return peaks[1] / peaks[0]
