"""The cases for guards and events, which need nothing of a back end but its queues."""

import contextvars
import threading

import pytest
import trio.testing

import streamrt as srt
from streamrt.testing import hold
from tests.support import assert_waits, background, tick


class GuardCases:
    def test_guards_nest_and_restore(self, device, peer):
        stream = srt.Stream(peer)
        assert srt.current_device() is device
        assert srt.current_stream() is device.default_stream
        with srt.StreamGuard(stream):
            assert (srt.current_device(), srt.current_stream()) == (peer, stream)
            with srt.DeviceGuard(device):
                assert srt.current_stream() is device.default_stream
                assert srt.current_stream(peer) is stream
            assert srt.current_device() is peer
        assert srt.current_device() is device
        assert srt.current_stream(peer) is peer.default_stream

    def test_guards_of_none_are_inert(self, device):
        stream = srt.Stream()
        with srt.StreamGuard(stream), srt.StreamGuard(None), srt.DeviceGuard(None):
            assert srt.current_stream() is stream

    def test_a_guard_restores_after_an_exception(self, device):
        with pytest.raises(KeyError), srt.StreamGuard(srt.Stream()):
            raise KeyError
        assert srt.current_stream() is device.default_stream

    def test_tasks_that_alternate_keep_their_own_streams(self, device, run):
        async def worker():
            async with srt.Stream() as stream:
                for _ in range(10):
                    await tick()
                    assert srt.current_stream() is stream
                return "done"

        async def main():
            async with background(worker) as theirs:
                assert await worker() == "done"
                while not theirs:
                    await tick()
            assert srt.current_stream() is device.default_stream

        run(main)

    def test_a_child_inherits_a_stream_until_it_closes(self, device, run):
        async def main():
            async with srt.Stream() as stream:
                inherited = contextvars.copy_context()
                assert inherited.run(srt.current_stream) is stream
            assert inherited.run(srt.current_stream) is device.default_stream

        run(main)

    def test_another_task_can_close_a_generator_that_holds_a_guard(self, device, run):
        async def generate():
            with srt.StreamGuard(srt.Stream()):
                yield "started"

        async def main():
            generator, mine = generate(), srt.Stream()
            async with background(generator.__anext__) as started:
                while not started:
                    await tick()
            with srt.StreamGuard(mine):
                await generator.aclose()
                assert srt.current_stream() is mine

        run(main)

    def test_one_guard_serves_many_entrants(self, device):
        shared, seen = srt.StreamGuard(stream := srt.Stream()), []
        inside, leave = threading.Barrier(3), [threading.Event(), threading.Event()]

        def entrant(turn):
            with srt.StreamGuard(own := srt.Stream()):
                with shared:
                    with shared:
                        inside.wait()
                        turn.wait()
                    seen.append(srt.current_stream() is stream)
                seen.append(srt.current_stream() is own)

        threads = [threading.Thread(target=entrant, args=[turn]) for turn in leave]
        for thread in threads:
            thread.start()
        inside.wait()
        assert srt.current_stream() is device.default_stream
        for thread, turn in zip(threads, leave, strict=True):
            turn.set()
            thread.join()
        assert seen == [True] * 4

    def test_guards_left_out_of_order(self, device):
        outer, inner = srt.StreamGuard(srt.Stream()), srt.StreamGuard(kept := srt.Stream())
        outer.__enter__()
        inner.__enter__()
        outer.__exit__()
        assert srt.current_stream() is kept
        inner.__exit__()
        assert srt.current_stream() is device.default_stream


class EventCases:
    async def test_an_unrecorded_event_is_complete_and_orders_nothing(self, device):
        event, stream = srt.Event(), srt.Stream()
        assert event.query()
        event.block(stream)
        await event.wait()
        await stream.drain()
        assert stream.query()

    def test_an_event_waits_for_the_work_before_it_only(self, device, run):
        async def main():
            stream = srt.Stream()
            first, event, second = hold(stream), stream.record(), hold(stream)
            assert not event.query()
            await assert_waits(event.wait)
            first.release()
            await event.wait()
            assert event.query()
            assert not stream.query()
            second.release()

        run(main)

    async def test_a_block_keeps_the_record_that_it_saw(self, device, peer):
        early, late, waiter, order = srt.Stream(), srt.Stream(), srt.Stream(peer), []
        first, second = hold(early), hold(late)
        early.call(order.append, "early")
        event = srt.Event().record(early)
        event.block(waiter)
        event.record(late)
        waiter.call(order.append, "waiter")
        await assert_waits(waiter.drain)
        first.release()
        await waiter.drain()
        assert order == ["early", "waiter"]
        assert not event.query()
        second.release()

    async def test_destroying_an_event_keeps_its_blocks(self, device):
        source, waiter = srt.Stream(), srt.Stream()
        with hold(source):
            event = source.record()
            event.block(waiter)
            event.destroy()
            event.destroy()
            await assert_waits(waiter.drain)
        await waiter.drain()
        for use in event.query, event.record, event.block, event.synchronize:
            with pytest.raises(ValueError, match="destroyed"):
                use()
        with pytest.raises(ValueError, match="destroyed"):
            await event.wait()

    async def test_an_event_outlives_its_stream(self, device):
        async with srt.Stream() as stream:
            event = stream.record()
        event.block(other := srt.Stream())
        await other.drain()
        assert event.query()

    def test_an_event_stays_on_its_device(self, device, peer):
        event = srt.Event().record()
        with pytest.raises(ValueError, match="one event for each device"):
            event.record(peer.default_stream)

    async def test_waits_are_checkpoints_even_when_all_is_done(self, device):
        stream = srt.Stream()
        event = stream.record()
        event.synchronize()
        for wait in event.wait, stream.drain, srt.Event().wait, lambda: stream.throttle(5):
            with trio.testing.assert_checkpoints():
                await wait()
