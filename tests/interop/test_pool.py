import gc

import pytest
import trio

import streamrt as srt
from streamrt.testing import hold
from tests.support import assert_waits, background, counter_loop, eventually, explode, values


async def borrow(pool):
    async with pool.acquire() as stream:
        return stream


def test_a_loan_is_current_then_drained_and_closed(device, run):
    async def main():
        pool = srt.StreamPool(1)
        for _ in range(3):
            async with pool.acquire() as stream:
                assert srt.current_stream() is stream
                assert (stream.device, pool.available) == (device, 0)
                x = srt.full(3, 7)
            assert stream.closed
            assert stream.query()
            assert await values(x) == [7, 7, 7]
        assert pool.available == 1

    run(main)


async def test_waiters_are_served_in_order_and_overload_is_refused(device):
    pool, order = srt.StreamPool(1, max_waiting=3), []

    async def take(number):
        async with pool.acquire():
            order.append(number)

    async with trio.open_nursery() as nursery, pool.acquire():
        for number in range(3):
            nursery.start_soon(take, number)
            await eventually(lambda n=number: pool.waiting == n + 1)
        with pytest.raises(srt.OverloadError, match="max_waiting"):
            await borrow(pool)
    assert order == [0, 1, 2]


def test_an_abandoned_stream_returns_only_when_its_work_has_ended(device, run):
    async def main():
        pool = srt.StreamPool(1)
        with pytest.raises(ZeroDivisionError):  # noqa: PT012
            async with pool.acquire() as stream:
                gate = hold(stream)
                counter_loop(None)[0].launch()
                explode()
        await assert_waits(borrow, pool)
        assert (pool.available, pool.waiting) == (0, 0)
        gate.release()
        await borrow(pool)

    run(main)


def test_cancelling_a_borrower_stops_its_loop(device, run):
    async def main():
        pool, started = srt.StreamPool(1), []

        async def spin():
            async with pool.acquire():
                loop, _ = counter_loop(None)
                started.append(loop.launch())
                await started[0].wait()

        async with background(spin):
            await eventually(lambda: started)
        await borrow(pool)

    run(main)


async def test_no_borrower_sees_anothers_failure_or_leftover_tasks(device):
    pool, go, seen = srt.StreamPool(1), trio.Event(), []

    async def straggler():
        await go.wait()
        seen.append(srt.current_stream())

    async with trio.open_nursery() as nursery:
        with pytest.raises(srt.StreamError, match="on purpose"):  # noqa: PT012
            async with pool.acquire() as first:
                nursery.start_soon(straggler)
                first.call(explode)
                first.call(explode)
        async with pool.acquire() as second:
            go.set()
            await eventually(lambda: seen)
            await second.drain()
            with pytest.raises(ValueError, match="closed"):
                first.call(print)
    assert seen == [device.default_stream]
    with pytest.raises(srt.StreamError):
        await first.drain()


async def test_a_waiter_cancelled_as_its_turn_comes_passes_it_on(device):
    pool = srt.StreamPool(1)
    async with trio.open_nursery() as nursery:
        async with pool.acquire():
            nursery.start_soon(borrow, pool)
            await eventually(lambda: pool.waiting)
        nursery.cancel_scope.cancel()
    await eventually(lambda: pool.available == 1)


@pytest.mark.gpu
async def test_the_drivers_stream_is_reused():
    pool, handles = srt.StreamPool(1, "cuda"), set()
    for _ in range(3):
        async with pool.acquire() as stream, stream.external():
            handles.add(stream.__cuda_stream__())
        gc.collect()
    assert len(handles) == 1


@pytest.mark.parametrize("arguments", [(0,), (1.5,), (1, None, -1), (1, "nowhere")])
def test_bad_arguments(arguments):
    with pytest.raises((TypeError, ValueError)):
        srt.StreamPool(*arguments)
