"""Copies between GPUs, over links that work, links that are missing and links that lie."""

import numpy as np
import pytest

import streamrt as srt
from tests.hazards.rig import gpusim, isolated, simulated_only
from tests.support import assert_same, eventually

pytestmark = pytest.mark.gpu


@pytest.fixture
def device():
    return srt.device("cuda")


async def copy_both_ways():
    """Return the routes, after copies that were the first use of each."""
    first, second = srt.devices("cuda")[:2]
    array = np.arange(1, 601).reshape(20, 30)
    there = (await srt.upload(array, first)).to(second)
    back = there[::2, 1:].to(first)
    assert_same(await there.numpy(), array)
    assert_same(await back.numpy(), array[::2, 1:])
    return {await second.route_from(first), await first.route_from(second)}


@isolated(gpus=2, drop_peer_writes=True, says="a test pattern did not arrive", times=2)
async def test_a_link_that_drops_writes_is_caught_and_avoided():
    assert await copy_both_ways() == {"host"}
    assert await copy_both_ways() == {"host"}
    assert gpusim.call_counts()["cuMemcpyPeerAsync"] == 2  # the two patterns


@isolated(gpus=2, no_peer_access=True)
async def test_without_peer_access_copies_go_quietly_through_the_host():
    assert await copy_both_ways() == {"host"}
    assert not gpusim.call_counts()["cuCtxEnablePeerAccess"]


@simulated_only
async def test_a_sound_link_is_used(device, peer):
    assert await copy_both_ways() == {"peer"}


async def test_a_peer_copy_on_a_side_stream_survives_reuse_of_memory_on_both_devices(device, peer):
    async with srt.Stream(peer) as side, srt.Stream(peer) as busy, srt.Stream(device) as home:
        copies = []
        for value in range(12):
            source = srt.full(512, value, "int64", stream=home)
            for _ in range(3):  # temporaries of the very size that the copy is about to take
                srt.add(srt.full(512, -1, "int64", stream=busy), 1, stream=busy)
            with srt.StreamGuard(side):
                copies.append(source.to(peer))
            del source
            srt.full(512, -2, "int64", stream=home)
        for value, copy in enumerate(copies):
            assert_same(await copy.numpy(), np.full(512, value))


async def test_a_query_gives_one_answer_whichever_device_is_current(device, peer):
    def answers():
        found = set()
        for current in device, peer:
            with srt.DeviceGuard(current):
                found |= {side.query(), copied.query()}
        return found

    async with srt.Stream(peer) as side, srt.Stream(device) as home:
        with srt.testing.hold(home):
            source = srt.full(8, 3, "int64")
            with srt.StreamGuard(side):
                copy = source.to(peer)
            copied = side.record()
            assert answers() == {False}
        await eventually(copied.query)
        assert answers() == {True}
        assert_same(await copy.numpy(), np.full(8, 3))
