"""A gain that overflows float16, after which one subtraction makes NaN out of infinity."""

import numpy as np
import trio

import streamrt as srt


async def main() -> None:
    """Print each power relative to the largest."""
    signal = await srt.upload(np.array([0.5, -3, 300, 12], "float16"))
    power = srt.multiply(signal, signal)
    relative = srt.subtract(power, srt.max(power))
    print(await srt.maximum(relative, -100).numpy())


trio.run(main)
