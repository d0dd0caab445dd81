"""The rules of `Stream.external` that hold on every device."""

import numpy as np
import pytest
import trio

import streamrt as srt
from streamrt.testing import hold
from tests.support import assert_waits, eventually, explode, values


async def visit(stream, *tensors, **options):
    async with stream.external(*tensors, **options):
        return True


def test_entry_waits_for_the_backlog_and_a_cancel_harms_nothing(device, run):
    async def main():
        async with srt.Stream() as stream:
            with hold(stream):
                x = srt.full(2, 1)
                await assert_waits(visit, stream, x)
            assert await values(srt.add(x, 1)) == [2, 2]

    run(main)


async def test_other_tasks_and_streams_wait_for_the_block(device):
    x, inside, results = srt.full(2, 1), trio.Event(), []

    async def neighbour():
        await inside.wait()
        results.extend([srt.full(2, 5), srt.add(x, 1, stream=device.default_stream)])
        await assert_waits(results[0].wait)
        await assert_waits(results[1].wait)
        results.append(None)

    async with srt.Stream() as stream, trio.open_nursery() as nursery:
        nursery.start_soon(neighbour)
        async with stream.external(x):
            inside.set()
            await eventually(lambda: len(results) == 3)
    assert [await values(y) for y in results[:2]] == [[5, 5], [2, 2]]


async def test_what_would_fall_behind_or_hang_inside_the_block_is_refused(device):
    async with srt.Stream() as stream:
        x, y = srt.full(2, 1), srt.full(2, 2)
        async with stream.external(x, reads=[y]):
            with pytest.raises(ValueError, match="move it after the block"):
                srt.add(x, 1)
            for wait in (stream.drain, x.wait, x.numpy, lambda: visit(stream)):
                with pytest.raises(ValueError, match="external"):
                    await wait()
            assert await values(y) == [2, 2]
        assert await values(srt.add(x, 1)) == [2, 2]


async def test_failure_flows_in_and_out(device):
    async with srt.Stream() as stream:
        x, y = srt.full(2, 1), srt.full(2, 2)
        with pytest.raises(ZeroDivisionError):
            async with stream.external(x, reads=[y]):
                explode()
        with pytest.raises(srt.StreamError, match=r"test_external.py.*ZeroDivisionError"):
            await x.wait()
        with pytest.raises(srt.StreamError):
            await visit(stream, y, reads=[x])
        assert await values(y) == [2, 2]


async def test_bad_arguments(device, peer):
    with pytest.raises(ValueError, match=r"\.to\(\)"):
        await visit(device.default_stream, srt.zeros(1, device=peer))
    with pytest.raises(TypeError, match="Tensor"):
        await visit(device.default_stream, np.zeros(1))
    with pytest.raises(TypeError, match="PyTorch, CuPy or cuda"):
        srt.Stream.wrap(5)
    with pytest.raises(TypeError, match="PyTorch, CuPy or cuda"):
        await srt.wait(5)


async def test_on_the_cpu_listed_tensors_are_exported_without_a_wait(cpu):
    async with srt.Stream() as stream:
        x, unlisted = srt.full(4, 1), srt.full(4, 1)
        async with stream.external(x):
            np.from_dlpack(x[1:])[...] = 7
            with pytest.raises(BufferError):
                np.from_dlpack(unlisted)
            with pytest.raises(TypeError, match="no CUDA handle"):
                stream.__cuda_stream__()
        assert await values(x) == [1, 7, 7, 7]


async def test_with_no_list_the_block_covers_what_this_task_shares(cpu):
    data = np.zeros(2)
    x = srt.from_dlpack(data)
    async with srt.Stream() as writer, srt.Stream() as stream:
        with hold(writer):
            srt.add(x, 1, out=x, stream=writer)
            await visit(stream, reads=[])
            await assert_waits(visit, stream)
        async with stream.external():
            assert data.tolist() == [1, 1]
