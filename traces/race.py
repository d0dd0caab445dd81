"""A double buffer with one wait missing. It gives the right answer nearly every time."""

import numpy as np
import trio

import streamrt as srt


async def main() -> None:
    """Find the peak of each frame while the next one is uploaded."""
    frames = np.arange(4 * 64, dtype="float32").reshape(4, 64)
    buffers, peaks = srt.empty((2, 64), "float32"), srt.empty(4, "float32")
    copy = srt.Stream(name="copy", ordering="manual")
    compute = srt.Stream(name="compute", ordering="manual")
    async with copy, compute:
        for number, frame in enumerate(frames):
            with srt.StreamGuard(copy):
                await srt.upload(frame, out=buffers[number % 2])
            copy.record().block(compute)
            srt.max(buffers[number % 2], out=peaks[number])
        print(await peaks.numpy())


trio.run(main)
