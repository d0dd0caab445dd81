"""PyTorch and CuPy on a real GPU. They cannot use a simulated one, so elsewhere these skip."""

import threading

import numpy as np
import pytest
import trio

import streamrt as srt
from tests.support import counter_loop, values

pytestmark = pytest.mark.gpu

COUNT = 1 << 20
CYCLES = 200_000_000  # long enough that a missing wait gives a wrong answer
DELAY = """extern "C" __global__ void delay(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}"""
delay = srt.Kernel(DELAY, "delay", ["int64"])


class Torch:
    def __init__(self):
        self.module = self.torch = pytest.importorskip("torch")
        if not self.torch.cuda.is_available():
            pytest.skip("needs PyTorch on a real GPU")

    def stream(self, kind):
        if kind == "per-thread":
            pytest.skip("PyTorch has no per-thread default stream")
        return self.torch.cuda.Stream() if kind == "created" else self.torch.cuda.default_stream()

    def adopt(self, stream):
        return self.torch.cuda.ExternalStream(stream.__cuda_stream__()[1])

    def on(self, stream):
        return self.torch.cuda.stream(stream)

    def delay(self):
        self.torch.cuda._sleep(CYCLES)

    def zeros(self):
        return self.torch.zeros(COUNT, dtype=self.torch.float32, device="cuda")

    def record(self, stream):
        return stream.record_event()

    def done(self, event):
        return event.query()


class CuPy:
    def __init__(self):
        self.module = self.cupy = pytest.importorskip("cupy", minversion="14")
        if not self.cupy.cuda.is_available():
            pytest.skip("needs CuPy on a real GPU")
        self._delay = self.cupy.RawKernel(DELAY, "delay")

    def stream(self, kind):
        streams = self.cupy.cuda.Stream
        if kind == "created":
            return streams(non_blocking=True)
        return streams.null if kind == "legacy" else streams.ptds

    def adopt(self, stream):
        return self.cupy.cuda.Stream.from_external(stream)

    def on(self, stream):
        return stream

    def delay(self):
        self._delay((1,), (1,), (np.int64(CYCLES),))

    def zeros(self):
        return self.cupy.zeros(COUNT, "float32")

    def record(self, stream):
        return stream.record()

    def done(self, event):
        return event.done


@pytest.fixture(autouse=True)
def _on_the_gpu(monkeypatch):
    monkeypatch.setenv("STREAMRT_DEVICE", "cuda")


@pytest.fixture(params=[Torch, CuPy])
def library(request):
    return request.param()


@pytest.fixture
def torch():
    return Torch().torch


@pytest.fixture(params=["created", "legacy", "per-thread"])
def stream(request, library):
    return library.stream(request.param)


async def total(x):
    return await srt.sum(srt.cast(x, "int64")).item()


@pytest.mark.parametrize("what", ["event", "stream"])
async def test_wait(library, stream, what):
    with library.on(stream):
        library.delay()
        event = library.record(stream)
    await srt.wait(event if what == "event" else stream)
    assert library.done(event)


async def test_an_event_that_was_never_recorded_is_complete(library):
    assert await srt.wait(library.module.cuda.Event()) is None


async def test_an_import_follows_its_producer_and_outlives_its_owner(library, stream):
    for _ in range(2):  # the first round loads kernels, which hides a missing wait
        with library.on(stream):
            array = library.zeros()
            library.delay()
            array += 3
            x = srt.from_dlpack(array)
        delay(2 * CYCLES, grid=1, block=1)
        y = srt.add(x, 1)
        del array, x
        await trio.sleep(0.05)
        with library.on(stream):
            litter = [library.zeros() for _ in range(4)]
        assert await total(y) == 4 * COUNT
        del litter


async def test_an_export_outlives_the_consumers_work(library, stream):
    for _ in range(2):
        x = srt.full(COUNT, 3, "float32")
        with pytest.raises(BufferError):
            library.module.from_dlpack(x)
        await x.wait()
        with library.on(stream):
            array = library.module.from_dlpack(x)
            library.delay()
            result = array + 1
        del array, x
        await trio.sleep(0.05)
        litter = [srt.zeros(COUNT, "float32") for _ in range(4)]
        with library.on(stream):
            assert float(result.sum()) == 4 * COUNT
        del litter


@pytest.mark.parametrize("wrapped", [False, True])
async def test_foreign_work_in_a_block(library, wrapped):
    ours = srt.Stream.wrap(library.stream("created")) if wrapped else srt.Stream()
    async with ours:
        for _ in range(2):
            delay(CYCLES, grid=1, block=1)
            x = srt.full(COUNT, 2, "float32")
            async with ours.external(x):
                with library.on(library.adopt(ours)):
                    array = library.module.from_dlpack(x)
                    library.delay()
                    array *= 3
            assert await total(srt.add(x, 1, stream=srt.device().default_stream)) == 7 * COUNT


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "bool", "int64"])
async def test_dtypes_cross_the_bridge(torch, dtype):
    y = await srt.torch.call(torch.clone, srt.full(3, 1, dtype))
    assert (y.dtype, y.device, await values(y)) == (dtype, srt.device(), [1, 1, 1])


async def test_a_model_runs_on_our_stream_and_leaves_this_thread_alone(torch):
    model, before = torch.nn.Linear(4, 2).cuda(), torch.cuda.current_stream()

    def work(x):
        assert threading.current_thread() is not threading.main_thread()
        assert torch.cuda.current_stream().cuda_stream == handle
        x.sum().item()
        torch.cuda._sleep(CYCLES)
        y = model(x)
        return y, y.to("cpu", non_blocking=True)

    async with srt.Stream() as stream:
        async with stream.external(reads=[]):
            _, handle = stream.__cuda_stream__()
        for value in (1.0, 2.0):
            results = await srt.torch.call(work, srt.full((3, 4), value, "float32"))
            assert (torch.cuda.current_stream(), torch.is_grad_enabled()) == (before, True)
            expected = model(torch.full((3, 4), value, device="cuda")).detach().cpu()
            for y in reversed(results):
                np.testing.assert_allclose(await y.numpy(), expected, rtol=1e-5, atol=1e-6)


async def test_pytorch_does_not_reuse_a_result_that_another_stream_reads(torch):
    async with srt.Stream() as reader, srt.Stream():
        for _ in range(2):
            y = await srt.torch.call(torch.ones, COUNT, device="cuda")
            delay(CYCLES, grid=1, block=1, stream=reader)
            z = srt.add(y, 1, stream=reader)
            del y
            await trio.sleep(0.05)
            await srt.torch.call(torch.zeros, COUNT, device="cuda")
            assert await total(z) == 2 * COUNT


async def test_a_loop_stops_although_pytorch_is_loading_a_kernel(torch):
    async with srt.Stream() as looping, srt.Stream():
        handle = counter_loop(None)[0].launch(looping)
        y = await srt.torch.call(torch.special.bessel_j0, srt.zeros(1, "float32"))
        assert await y.item() == 1
        handle.stop()
        await handle.wait()
