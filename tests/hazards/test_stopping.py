"""A loop that was stopped must give the GPU back at once."""

import pytest

import streamrt as srt
from tests.hazards.rig import gpusim, simulated_only, start_endless_loop
from tests.support import eventually

pytestmark = pytest.mark.gpu


@simulated_only
async def test_a_graph_ends_within_two_rounds_of_its_stop():
    def rounds():
        return gpusim.kernel_counts()["end_segment"]

    async with srt.Stream() as stream:
        handle, _ = await start_endless_loop(stream)
        at_the_start = rounds()
        await eventually(lambda: rounds() > at_the_start + 5)
        handle.stop()
        at_the_stop = rounds()
        await handle.wait()
    assert rounds() <= at_the_stop + 2
