"""Tasks and pauses on whichever event loop is running."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence

import sniffio
import trio

from tests.support import tick


async def pause(rng: random.Random) -> None:
    for _ in range(rng.randrange(6)):
        await tick()
    if rng.random() < 0.3:
        await (trio if sniffio.current_async_library() == "trio" else asyncio).sleep(0.002)


async def together(jobs: Sequence[Callable[[], Awaitable[None]]]) -> None:
    if sniffio.current_async_library() == "asyncio":
        await asyncio.gather(*(job() for job in jobs))
    else:
        async with trio.open_nursery() as nursery:
            for job in jobs:
                nursery.start_soon(job)
