"""A long run of random work, checked against a sequential NumPy model: `python -m tools.soak`.

It fails on a wrong result, on a hang, and if memory, threads or descriptors keep growing.
"""

import argparse
import asyncio
import faulthandler
import gc
import os
import random
import threading
import time
from pathlib import Path

import sniffio
import trio

import streamrt as srt
from tests.conformance.programs import Player, random_step
from tests.support import background, eventually, tick

HANG = 120
SLACK = {"resident MiB": 48, "device KiB": 0, "streams": 0, "threads": 8, "descriptors": 0}
"""How far each gauge may rise after the first third of the run. Thread pools grow on demand."""


async def program(rng: random.Random, devices: list[srt.Device]) -> None:
    player = Player(rng.choices(devices, k=2))
    await player.start()
    for _ in range(rng.randrange(1, 60)):
        await player.step(*random_step(rng.choice))
        if rng.random() < 0.05:  # a wait that may be cancelled at any stage
            async with background(peek, rng.choice(player.tensors)):
                await pause(rng)
        if rng.random() < 0.02:
            gc.collect(rng.choice([0, 0, 1]))
    await player.finish()


async def peek(tensor: srt.Tensor) -> None:
    try:
        await tensor.numpy()
    except srt.StreamError:
        return  # the model's own looks check these


async def cancelled_request(rng: random.Random, devices: list[srt.Device]) -> None:
    """Cancel an endless loop, whose state must then be that of a whole round."""
    device = rng.choice(devices)
    size = rng.choice([1, 100, 200_000 if device.type == "cpu" else 300])
    a, b = (srt.zeros(size, "int64", device=device) for _ in range(2))
    with srt.capture() as body:
        srt.add(a, 1, out=a)
        srt.add(b[::-1], 2, out=b[::-1])
    going, resolve = srt.full((), True, device=device), rng.choice(["device", "host"])
    loop = srt.While(going, body, max_rounds=2**60, resolve=resolve)

    async def request() -> None:
        async with srt.Stream(device):
            await loop.run()

    async with background(request):
        await pause(rng)
    assert (2 * await a.numpy() == await b.numpy()).all()


async def pause(rng: random.Random) -> None:
    for _ in range(rng.randrange(6)):
        await tick()
    if rng.random() < 0.3:
        await (trio if sniffio.current_async_library() == "trio" else asyncio).sleep(0.002)


async def burst(rng: random.Random, devices: list[srt.Device]) -> None:
    """Run a few programs and requests at once."""
    work = [
        (rng.choice([program, program, cancelled_request]), random.Random(rng.random()))
        for _ in range(3)
    ]
    if sniffio.current_async_library() == "asyncio":
        await asyncio.gather(*(job(own, devices) for job, own in work))
    else:
        async with trio.open_nursery() as nursery:
            for job, own in work:
                nursery.start_soon(job, own, devices)


async def gauges(devices: list[srt.Device]) -> dict[str, float]:
    gc.collect()
    await eventually(lambda: not any(device.status().pending for device in devices))
    await trio.sleep(0.2)
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "resident MiB": pages * os.sysconf("SC_PAGE_SIZE") / 2**20,
        "device KiB": sum(device.status().allocated_bytes for device in devices) / 1024,
        "streams": sum(device.status().streams for device in devices),
        "threads": len([*Path("/proc/self/task").iterdir()]),
        "descriptors": len([*Path("/proc/self/fd").iterdir()]),
    }


def soak(devices: list[srt.Device], seed: int, seconds: float, bursts: int | None = None) -> int:
    """Run for a time or a number of bursts, on both loops at once, and return how many ran."""
    deadline, errors, counts = time.monotonic() + seconds, [], [0, 0]

    def runner(index: int) -> None:
        rng = random.Random(f"{seed}/{index}")
        try:
            while time.monotonic() < deadline and counts[index] != bursts and not errors:
                trio.run(burst, rng, devices) if index else asyncio.run(burst(rng, devices))
                counts[index] += 1
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=runner, args=[index], daemon=True) for index in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return sum(counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    devices = [*srt.devices("cuda")[:2], *srt.devices("cpu")[:2]]
    print("devices:", *devices)

    readings, periods = [], 12
    for period in range(periods):
        seconds = 60 * args.minutes / periods
        faulthandler.dump_traceback_later(seconds + HANG, exit=True)
        count = soak(devices, args.seed * periods + period, seconds)
        readings.append(trio.run(gauges, devices))
        print(
            f"{count:6} bursts;",
            ", ".join(f"{k} {v:.0f}" for k, v in readings[-1].items()),
            flush=True,
        )
    settled = readings[: periods // 3]
    for gauge, slack in SLACK.items():
        if readings[-1][gauge] > max(reading[gauge] for reading in settled) + slack:
            raise SystemExit(f"{gauge} kept growing")
    print("no wrong result, no hang, and nothing grew")


if __name__ == "__main__":
    main()
