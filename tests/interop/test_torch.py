"""The PyTorch bridge on the CPU."""

import collections
import threading

import numpy as np
import pytest

import streamrt as srt
from streamrt.testing import hold
from tests.support import (
    allocated,
    assert_waits,
    background,
    eventually,
    explode,
    run_python,
    values,
)

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("cpu")


def test_a_module_runs_in_stream_order(run):
    async def main():
        model = torch.nn.Linear(3, 2)
        x = srt.add(srt.full((4, 3), 1, "float32"), 1)
        y = await srt.torch.call(model, x)
        np.testing.assert_array_equal(await y.numpy(), model(torch.full((4, 3), 2.0)).detach())

    run(main)


async def test_nested_values_cross_both_ways_without_copies():
    pair, made = collections.namedtuple("pair", "a b"), []

    def work(items, *, scale):
        items["x"][0].mul_(scale)
        made.append(items["x"][1].a + 1)
        return {"new": [made[0]], "view": pair(items["x"][0][1:], "text"), "top": made[0].max(0)}

    x, y = (srt.full(3, n, device="cpu:2") for n in (1, 2))
    result = await srt.torch.call(work, {"x": (x, pair(y, None))}, scale=5)
    assert await values(x) == [5, 5, 5]
    assert (await result["top"].values.item(), result["view"].b) == (3, "text")
    assert result["new"][0].device is x.device
    assert np.from_dlpack(result["new"][0]).ctypes.data == made[0].data_ptr()
    with hold(x.device.default_stream):
        srt.add(x, 1, out=x)
        await assert_waits(result["view"].a.wait)
    assert await values(result["view"].a) == [6, 6]


async def test_views_that_pytorch_cannot_express():
    data = np.arange(3)
    data.flags.writeable = False
    frozen = srt.from_dlpack(data)
    assert await values(await srt.torch.call(lambda x: x.add_(1), frozen)) == [1, 2, 3]
    assert data.tolist() == [0, 1, 2]
    x = await srt.upload(data)
    assert await values(await srt.torch.call(torch.neg, x[::-1])) == [-2, -1, 0]
    assert await (await srt.torch.call(torch.sum, x.broadcast_to((2, 3)))).item() == 6
    assert (await srt.torch.call(torch.neg, x[:0])).shape == (0,)


def test_a_blocked_function_stalls_neither_the_loop_nor_a_cancel(run):
    async def main():
        started, go, x = threading.Event(), threading.Event(), srt.full(2, 1)

        def work(x):
            started.set()
            go.wait()
            x += x.sum().item()

        async with background(srt.torch.call, work, x):
            await eventually(started.is_set)
            assert torch.is_grad_enabled()
        y = srt.add(x, 1)
        await assert_waits(y.wait)
        go.set()
        assert await values(y) == [4, 4]

    run(main)


async def test_a_call_cancelled_before_its_turn_never_runs():
    x, ran = srt.full(2, 1), []
    with hold(srt.current_stream()):
        await assert_waits(srt.torch.call, ran.append, x)
    assert await values(x) == [1, 1]
    assert not ran


async def test_grad_mode_does_not_leak():
    def work():
        before = torch.is_grad_enabled()
        torch.set_grad_enabled(True)
        return before, torch.ones(1, requires_grad=True) * 2

    for _ in range(3):
        enabled, y = await srt.torch.call(work)
        assert (enabled, await y.item()) == (False, 2)


async def test_an_exception_spoils_only_what_was_changed():
    def work(weights, state):
        state[:1] += weights[:1]
        explode()

    async with srt.Stream():
        weights, state = srt.full(2, 1), srt.full(2, 1)
        with pytest.raises(ZeroDivisionError):
            await srt.torch.call(work, weights, state)
        assert await values(weights) == [1, 1]
        with pytest.raises(srt.StreamError, match="on purpose"):
            await srt.torch.call(torch.neg, state)


async def test_results_outlive_pytorchs_references_and_inputs_are_freed():
    device = srt.device("cpu:5")
    before = allocated(device)
    y = await srt.torch.call(torch.neg, srt.full(1000, 1.0, device=device))
    with hold(device.default_stream):
        z = srt.add(y, 0)
        del y
        litter = [torch.zeros(1000, dtype=torch.float64) for _ in range(50)]
    assert await values(z) == [-1] * 1000
    del z, litter
    await eventually(lambda: allocated(device) == before)


async def test_mistakes_are_refused():
    with pytest.raises(ValueError, match="cpu:0 and cpu:1"):
        await srt.torch.call(torch.add, srt.zeros(1), srt.zeros(1, device="cpu:1"))
    with pytest.raises(TypeError, match="plain function"):
        await srt.torch.call(values)
    with pytest.raises(ValueError, match="capture"), srt.capture():
        await srt.torch.call(print)
    with pytest.raises(TypeError, match="dtype"):
        await srt.torch.call(lambda: torch.ones(1, dtype=torch.complex64))


async def test_pytorchs_cpu_streams_and_events_are_always_done():
    for x in (torch.cpu.Stream(), torch.cpu.Event(), torch.Stream("cpu"), torch.Event("cpu")):
        assert await srt.wait(x) is None


def test_pytorch_is_imported_only_on_demand():
    script = "import sys, streamrt; print('torch' in sys.modules); sys.modules['torch'] = None\n"
    _, output, errors = run_python(script + "streamrt.torch")
    assert output == "False\n"
    assert "pip install 'streamrt[torch]'" in errors
