"""Fill the sinks of three terrains, as a server would: one request and one loop for each.

Uploads go on a copy stream, and the runtime adds the waits between it and the loops.
"""

import numpy as np
import structlog
import trio

import streamrt as srt


async def fill_sinks(terrain: np.ndarray, copy: srt.Stream) -> np.ndarray:
    """Flood all but the border, and let the water drain."""
    flooded = terrain.copy()
    flooded[1:-1, 1:-1] = terrain.max()
    with srt.StreamGuard(copy):
        ground = await srt.upload(terrain[1:-1, 1:-1])
        water = await srt.upload(flooded)
    inner = water[1:-1, 1:-1]
    neighbours = water[:-2, 1:-1], water[2:, 1:-1], water[1:-1, :-2], water[1:-1, 2:]
    changed = srt.full((), True)
    with srt.capture() as drain:
        lowered = srt.maximum(ground, srt.minimum(inner, *neighbours))
        srt.any(srt.less(lowered, inner), out=changed)
        srt.copy(lowered, out=inner)
    srt.While(changed, drain).launch()
    return await water.numpy()


async def serve(request_id: int, terrain: np.ndarray, copy: srt.Stream) -> None:
    """Handle one request on a stream of its own."""
    structlog.contextvars.bind_contextvars(request_id=request_id)
    async with srt.Stream(name=f"request {request_id}"):
        filled = await fill_sinks(terrain, copy)
    print(f"request {request_id}: raised {np.count_nonzero(filled > terrain)} cells")


async def main() -> None:
    """Serve three requests at once."""
    terrains = np.random.default_rng(0).integers(250, size=(3, 96, 128), dtype="uint8")
    async with srt.Stream(name="copy") as copy, trio.open_nursery() as nursery:
        for request_id, terrain in enumerate(terrains, 41):
            nursery.start_soon(serve, request_id, terrain, copy)


trio.run(main)
