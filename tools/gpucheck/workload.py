"""Runs each path of each kernel once, small enough for compute-sanitizer, and checks it.

Tensors are a whole number of the pool's blocks long, and views touch their ends, so that a stray
access falls outside an allocation.
"""

import argparse
import math

import numpy as np
import trio
from numpy.testing import assert_allclose, assert_array_equal

import streamrt as srt
from streamrt.backends.cuda import gpus

VIEWS = [
    lambda x: x,  # packets
    lambda x: x.reshape(-1)[1:],  # misaligned
    lambda x: x.reshape(-1)[-1008:-1],  # packets and a tail
    lambda x: x[1:, 16:],  # rows of packets
    lambda x: x[::-1, 1::3],
    lambda x: x.reshape(-1, 4)[:, 1:],  # narrow rows
    lambda x: x.transpose(),
]

TRANSPOSED_CORNERS = [(64, 512), (63, 45), (3, 512)]
"""Whole large tiles, ragged small ones, and too few rows for any."""


async def kernels(dtype: str) -> None:
    a, b = np.random.default_rng(0).integers(0, 4, (2, 64, 512)).astype(dtype)
    x, y = await srt.upload(a), await srt.upload(b)
    for view in VIEWS:
        result = srt.maximum(view(x), view(y), 1)
        assert_array_equal(await result.numpy(), np.maximum(view(a), view(b)).clip(1))
        low, high = srt.minmax(view(x))
        assert (await low.item(), await high.item()) == (0, 3)
    for rows, columns in TRANSPOSED_CORNERS:
        result = srt.empty((columns, rows), dtype)
        srt.copy(x[-rows:, -columns:].transpose(), out=result)
        assert_array_equal(await result.numpy(), a[-rows:, -columns:].T)
    for axis in 0, 1:
        assert_array_equal(await srt.sum(x, axis=axis).numpy(), a.sum(axis, float))

    with srt.capture() as net:  # It fuses into an elementwise kernel that ends in a fold.
        differ = srt.any(srt.not_equal(x, y))
    net.launch()
    assert await differ.item()


async def long_walks() -> None:
    """Only a GPU that is full several times over gives its threads more than one turn of a loop."""
    shape = 64 * gpus.discover()[0].processors, 16, 16
    a = np.arange(math.prod(shape), dtype="int64").reshape(shape)
    x = await srt.upload(a)
    for view in lambda x: x, lambda x: x[:, 1:, 1:], lambda x: x.transpose((0, 2, 1)):
        result = srt.maximum(view(x), 9, out=srt.empty(view(a).shape, "int64"))
        assert_array_equal(await result.numpy(), view(a).clip(9))


async def planes() -> None:
    array = np.linspace(0, 1, 4096, dtype="float32")
    packed = await srt.quantize(await srt.upload(array), 8)
    assert_allclose(await srt.dequantize(packed).numpy(), array, atol=1 / 255)


async def loops() -> None:
    x, going = srt.zeros(4096, "int32"), srt.empty((), bool)
    with srt.capture() as test:
        srt.any(srt.less(x, 5), out=going)
    with srt.capture() as body:
        srt.add(x, 1, out=x)
    assert await srt.While(going, body, test, resolve="device").run() == 5


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", action="store_true", help="also run a loop as a graph")
    graphs = parser.parse_args().graphs
    with srt.DeviceGuard("cuda"):
        for dtype in "uint8", "float16", "float32", "int64":
            await kernels(dtype)
        await long_walks()
        await planes()
        if graphs:
            await loops()
    print("The kernels gave the right results")


if __name__ == "__main__":
    trio.run(main)
