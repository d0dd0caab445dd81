"""Setting a replica up, and again when its state is spoiled."""

import contextlib
import threading

import anyio
import pytest
from structlog.contextvars import bound_contextvars, get_contextvars

import streamrt as srt
from streamrt.pipeline import StageError
from tests.pipeline.rig import (
    Turnstile,
    collect,
    first,
    outline,
    rows,
    same,
    settle,
    spoil_if,
    through,
)
from tests.support import background, eventually, explode


class Tally:
    """A state whose tensors only a closure holds. Each call adds its item, in a nested loop."""

    rounds = 0

    def __init__(self):
        total, left, going = srt.zeros((), "int64"), srt.zeros((), "int64"), srt.empty((), bool)
        with srt.capture() as test:
            more = srt.greater(left, 0)
        with srt.capture() as step:
            srt.add(total, 1, out=total)
            srt.subtract(left, 1, out=left)
        with srt.capture() as body:
            srt.current_stream().call(Tally.note_round)
            srt.While(more, step, test).launch()
            srt.copy(False, out=going)
        loop = srt.While(going, body)

        def prepare(count):
            srt.copy(count, out=left)
            srt.copy(True, out=going)
            return loop, total

        self.prepare = prepare

    @classmethod
    def note_round(cls):
        cls.rounds += 1


@contextlib.asynccontextmanager
async def doomed(submit, *state):
    """Have an endless item in the middle of its round, and cancel it after the block."""
    before = Tally.rounds
    async with background(submit, 1 << 60, *state):
        await eventually(lambda: Tally.rounds > before)
        yield
        await settle()


def launching(count, tally):
    loop, total = tally.prepare(count)
    loop.launch()
    return total


async def awaiting(count, tally):
    loop, total = tally.prepare(count)
    await loop.run()
    return total


async def on_a_stream(count, tally):
    async with srt.Stream():
        return launching(count, tally)


def restarts(pipe):
    return [stage.restarts for stage in pipe.statistics().stages]


@pytest.mark.parametrize(
    ("fn", "on_host"),
    [(launching, True), (launching, False), (awaiting, False), (on_a_stream, False)],
)
def test_a_replica_that_a_cancel_spoils_is_set_up_again_before_its_next_item(
    run, device, fn, on_host
):
    bound = []

    def setup():
        bound.append(get_contextvars())
        return Tally()

    async def main():
        stage = srt.Stage(fn, on="host" if on_host else device, setup=setup, name="tally")
        async with srt.Pipeline(stage, srt.Stage(same, on=device), srt.Stage(int)) as pipe:
            assert await pipe.submit(5) == 5
            async with contextlib.AsyncExitStack() as stack:
                async with doomed(pipe.submit):
                    with bound_contextvars(request=1):
                        results = await stack.enter_async_context(pipe.map([1, 2, 3]))
                assert [x async for x in results] == [1, 3, 6]
        assert restarts(pipe) == [1, 0, 0]
        assert bound == [{"stage": "tally"}] * 2

    run(main)


def test_a_stages_own_timeout_counts_as_a_cancel(run, device):
    async def impatient(count, tally):
        if count:
            return await awaiting(count, tally)
        async with doomed(awaiting, tally):
            return -1

    async def main():
        stages = srt.Stage(impatient, on=device, setup=Tally), srt.Stage(int)
        assert await through(stages, [5, 0, 2]) == [5, -1, 2]

    run(main)


def test_a_cancel_does_not_reach_a_later_stages_state(run, device):
    def add_up(x, total):
        return srt.add(total, x, out=total)

    async def main():
        stages = (
            srt.Stage(launching, on=device, setup=Tally),
            srt.Stage(add_up, on=device, setup=lambda: srt.full((), 100, "int64")),
            srt.Stage(int),
        )
        async with srt.Pipeline(*stages) as pipe:
            assert await pipe.submit(1) == 101
            async with doomed(pipe.submit):
                pass
            assert await pipe.submit(2) == 103
        assert restarts(pipe) == [1, 0, 0]

    run(main)


def test_a_cancel_that_spoils_nothing_keeps_the_state(run, device):
    entered = []

    async def count(wait, total):
        entered.append(srt.add(total, 1, out=total))
        if wait:
            await anyio.sleep_forever()
        return total

    async def main():
        stage = srt.Stage(count, on=device, setup=lambda: srt.zeros((), "int64"))
        async with srt.Pipeline(stage, srt.Stage(int)) as pipe:
            async with background(pipe.submit, True):
                await eventually(lambda: entered)
            assert await pipe.submit(False) == 2
        assert restarts(pipe) == [0, 0]

    run(main)


@pytest.mark.parametrize("scratch", [True, False])
def test_a_state_that_a_failure_spoils_is_set_up_again_unless_it_is_overwritten(
    run, device, scratch
):
    def model(x, state):
        return srt.add(spoil_if(1)(x), 0 if scratch else state, out=state)

    async def main():
        stage = srt.Stage(model, on=device, setup=lambda: srt.zeros(4, "int32"))
        pipe = srt.Pipeline(stage, srt.Stage(first), max_in_flight=1)
        async with pipe:
            got = outline(await collect(pipe, rows(5), return_exceptions=True))
        assert got == [0, ("model", 1), *([2, 3, 4] if scratch else [("model", 2), 3, 7])]
        assert restarts(pipe) == [0 if scratch else 1, 0]

    run(main)


@pytest.mark.parametrize("on_host", [True, False])
def test_a_failed_restart_is_tried_again_for_each_item(run, device, on_host):
    setups = iter([Tally, explode, explode, Tally])

    async def main():
        on = "host" if on_host else device
        stage = srt.Stage(launching, on=on, setup=lambda: next(setups)())
        async with srt.Pipeline(stage, srt.Stage(int)) as pipe:
            async with doomed(pipe.submit):
                pass
            with pytest.raises(StageError, match="on purpose"):
                await pipe.submit(1)
            assert await pipe.submit(2) == 2

    run(main)


def test_plain_setups_take_turns_off_the_loop_with_their_device_current(run, device, peer):
    gate = Turnstile()

    def setup():
        return gate((threading.get_ident(), srt.current_stream().device, srt.current_stream().name))

    async def main():
        pipe = srt.Pipeline(srt.Stage(max, on=[device, peer], setup=setup))
        async with background(pipe.__aenter__) as entered:
            await eventually(lambda: gate.seen)
            await settle()
            assert len(gate.seen) == 1
            gate.open()
            await eventually(lambda: entered)
        await pipe.__aexit__(None, None, None)

    run(main)
    assert threading.get_ident() not in [each[0] for each in gate.seen]
    assert {each[1:] for each in gate.seen} == {(device, "max.0 setup"), (peer, "max.1 setup")}


def test_a_cancel_does_not_wait_for_a_setup(run):
    gate = Turnstile()

    async def main():
        pipe = srt.Pipeline(srt.Stage(max, on="cpu", setup=lambda: gate(0)))
        async with background(pipe.__aenter__) as entered:
            await eventually(lambda: gate.seen)
        assert not entered

    run(main)
    gate.open()
