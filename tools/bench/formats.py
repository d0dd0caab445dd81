"""Quantising, and blobs."""

import time
import tracemalloc
from collections.abc import Iterator

import numpy as np
import trio

import streamrt as srt
from streamrt import caffe2
from streamrt.caffe2._schema import BlobProto
from tools.bench.harness import OURS, Figure, Race, Timed, download, race, upload

COUNT = 32 << 20
BITS = 4


def rows() -> Iterator[Race | Figure]:
    array = np.random.default_rng(0).standard_normal(COUNT, np.float32)
    with srt.DeviceGuard("cpu"):
        x = upload(array)
        yield quantising(array, x)
        q = trio.run(srt.quantize, x, BITS)
        yield serialising(q)
        yield peak_memory(x)
        for name, blob in ("float32", x), ("4-bit", q):
            stall = trio.run(longest_stall, blob)
            yield Figure(f"longest stall of the loop, saving and loading 32 Mi {name}", stall, "ms")


def quantising(array: np.ndarray, x: srt.Tensor) -> Race:
    async def ours() -> Timed:
        start = time.perf_counter()
        q = await srt.quantize(x, BITS)
        await q.wait()
        return Timed(time.perf_counter() - start, q.planes)

    def with_numpy() -> np.ndarray:
        low, high = array.min(), array.max()
        scaled = array - low
        scaled *= (2**BITS - 1) / (high - low)
        levels = np.rint(scaled, out=scaled).astype(np.uint8)
        return np.stack([np.packbits(levels & 1 << bit) for bit in range(BITS)])

    def agree(planes: srt.Tensor, theirs: np.ndarray) -> None:
        # NumPy is given the faster float32 arithmetic, which rounds a few near-ties the other way.
        assert np.mean(download(planes) != theirs) < 1e-4

    contenders = {OURS: lambda: trio.run(ours), "NumPy with packbits": with_numpy}
    return race("quantise 32 Mi float32 to 4 bits", contenders, target=0.25, agree=agree)


def serialising(q: srt.QTensor) -> Race:
    def with_lists() -> bytes:
        fields = {"precision": q.precision, "scale": q.scale, "bias": q.bias, "is_signed": False}
        blob = BlobProto(name="q", type="QTensor", qtensor={"name": "q", "dims": q.shape, **fields})
        blob.qtensor.data.extend(download(q.planes).ravel().tolist())
        return blob.SerializeToString()

    def agree(ours: bytes, theirs: bytes) -> None:
        assert ours == theirs

    contenders = {OURS: lambda: trio.run(caffe2.serialize, "q", q), "protobuf, a list": with_lists}
    return race("serialise 32 Mi 4-bit values", contenders, repeats=5, agree=agree)


def peak_memory(x: srt.Tensor) -> Figure:
    """Three copies of the elements take 12 bytes for each. A Python float alone takes 24."""
    tracemalloc.start()
    trio.run(caffe2.serialize, "x", x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return Figure("peak memory serialising float32", peak / COUNT, "bytes/element", at_most=16)


async def longest_stall(blob: srt.Tensor | srt.QTensor) -> float:
    gaps = []

    async def tick() -> None:
        while True:
            start = time.perf_counter()
            await trio.sleep(0.001)
            gaps.append(time.perf_counter() - start)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(tick)
        await caffe2.deserialize(await caffe2.serialize("blob", blob))
        nursery.cancel_scope.cancel()
    return 1e3 * max(gaps)
