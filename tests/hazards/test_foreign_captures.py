"""While another library captures a stream, many driver calls on any thread would spoil it."""

import gc

import numpy as np
import pytest

import streamrt as srt
from tests.hazards.rig import isolated
from tests.support import counter_loop, values
from tools.gpucheck.raw import Raw, call, cu, new_stream

pytestmark = pytest.mark.gpu


async def transfers():
    array = np.arange(300_000)
    assert (await (await srt.upload(array)).numpy() == array).all()


async def loops():
    for resolve in "device", "host":
        assert await counter_loop(3, resolve=resolve)[0].run() == 3


async def events():
    async with srt.Stream() as stream:
        start, _, end = srt.Event(timing=True).record(), srt.zeros(4), srt.Event(timing=True)
        end.record().query()
        stream.synchronize()
        assert end.elapsed(start) >= 0


async def growing_reductions():
    x = srt.full((16384, 256), 1, "int64")
    async with srt.Stream():
        for part in x[:, :1], x:
            assert set(await values(srt.sum(part, axis=0))) == {16384}


WORK = {each.__name__: each for each in (transfers, loops, events, growing_reductions)}


@pytest.mark.parametrize("work", WORK)
@isolated()
async def test_our_work_leaves_a_global_capture_intact(work):
    with Raw().current(), srt.DeviceGuard("cuda"):
        await WORK[work]()  # so that its kernels are loaded
        theirs = new_stream()
        call(cu.cuStreamBeginCapture, theirs, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
        await WORK[work]()
        gc.collect()
        assert cu.cuStreamEndCapture(theirs)[0] == cu.CUresult.CUDA_SUCCESS
