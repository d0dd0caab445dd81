"""After a kernel faults, nobody hangs and nothing claims to be healthy."""

import sys

import numpy as np
import pytest
import trio
import trio.testing

import streamrt as srt
from tests.hazards.rig import gpusim, isolated, simulated_only, start_endless_loop
from tests.support import eventually, values
from tools.gpucheck.raw import Raw, launch, new_stream

pytestmark = pytest.mark.gpu


async def expect_the_loss(wait, errors):
    with pytest.raises(srt.DeviceLostError, match="restart") as raised:
        await wait()
    errors.append(str(raised.value))


@simulated_only
@isolated(says="device lost")
async def test_a_fault_reaches_every_waiter_and_names_the_suspects():
    streams, errors = [srt.Stream() for _ in range(4)], []
    x = srt.full(4, 2, "int64")
    await srt.multiply(x, x).wait()
    gate = srt.testing.hold(streams[0])
    y, line = srt.multiply(x, x, stream=streams[0]), sys._getframe().f_lineno
    waits = []
    for stream in streams:
        z = srt.add(y, 1, stream=stream)
        waits += [stream.drain, stream.record().wait, z.wait, z.numpy]

    async with trio.open_nursery() as nursery:
        for at in range(50):
            nursery.start_soon(expect_the_loss, waits[at % len(waits)], errors)
        await trio.testing.wait_all_tasks_blocked()
        gpusim.fault_kernel("multiply")
        gate.release()

    assert len(errors) == 50
    for error in errors:
        assert "ILLEGAL_ADDRESS" in error, error
        assert f"multiply at {__file__}:{line}" in error, error


@isolated(says="device lost")
async def test_another_librarys_fault_ends_our_loops_and_refuses_new_work():
    raw, errors = Raw(), []
    with raw.current():
        store, foreign = raw.load("store"), new_stream()
    x = srt.zeros(4, "int64")
    await srt.add(x, x, out=x).wait()
    handle, count = await start_endless_loop(srt.Stream())

    async with trio.open_nursery() as nursery:
        for wait in [handle.wait, count.item] * 25:
            nursery.start_soon(expect_the_loss, wait, errors)
        await trio.testing.wait_all_tasks_blocked()
        with raw.current():
            launch(store, foreign, 0, 1)

    assert len(errors) == 50
    status = srt.device().status()
    assert not status.healthy
    assert "restart" in status.error
    for enqueue in (lambda: srt.add(x, x, out=x), lambda: srt.zeros(4), srt.Stream):
        with pytest.raises(srt.DeviceLostError):
            enqueue()
    await expect_the_loss(lambda: srt.upload(np.ones(3)), errors)
    assert await values(srt.full(2, 7, "int64", device="cpu")) == [7, 7]


@simulated_only
@isolated(says="device lost")
async def test_a_fault_that_nobody_awaits_still_shows_in_the_status():
    x = srt.zeros(4, "int64")
    await srt.add(x, x, out=x).wait()
    gpusim.fault_kernel("add")
    srt.add(x, x, out=x)
    await eventually(lambda: not srt.device().status().healthy)
    calls = gpusim.call_counts()
    assert "ILLEGAL_ADDRESS" in srt.device().status().error
    assert gpusim.call_counts() == calls
