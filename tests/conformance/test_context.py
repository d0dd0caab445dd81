"""The current device and stream belong to the task, and decide where work runs."""

import numpy as np
import pytest

import streamrt as srt
from streamrt.testing import hold
from tests.conformance.guard_cases import GuardCases
from tests.support import assert_waits, values


class TestGuards(GuardCases):
    pass


async def test_an_operator_runs_on_its_tensors_device(device, peer):
    x = srt.full(4, 1.0, "float32")
    async with srt.Stream(peer) as elsewhere:
        with hold(elsewhere):
            y = srt.add(x, x)
            assert y.device is device
            assert await values(y) == [2] * 4


async def test_a_copy_runs_on_its_destination(device, peer):
    x = srt.full(4, 3, "int32")
    async with srt.Stream(peer) as stream:
        with hold(stream):
            y = x.to(peer)
            await assert_waits(y.wait)
        assert (y.device, await values(y)) == (peer, [3] * 4)
    assert x.to(device) is x


@pytest.mark.parametrize("other", ["peer", "cpu:5"])
async def test_strided_copies_cross_devices_and_back_ends(device, peer, other):
    other = peer if other == "peer" else srt.device(other)
    array = np.arange(60, dtype="int16").reshape(6, 10)
    there = srt.zeros((10, 6), "int16", device=other)
    srt.copy((await srt.upload(array))[::2, ::-1], out=there[:, 1:4].transpose())
    back = srt.zeros((10, 12), "int16")
    srt.copy(there, out=back[:, ::2])
    expected = np.zeros((10, 12), "int16")
    expected[:, 2:8:2] = array[::2, ::-1].T
    assert await values(back) == expected.tolist()
    assert await device.route_from(device) == "same"
    routes = {("cpu", "cpu"): "shared", ("cuda", "cuda"): "peer", ("cuda", "cpu"): "host"}
    assert await device.route_from(other) == routes[device.type, other.type]
