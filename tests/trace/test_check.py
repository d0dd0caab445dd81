"""The race checker, against an oracle that shares no code with it."""

import itertools
import random

import numpy as np
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

import streamrt as srt
from streamrt.trace._reading.happens_before import HappensBefore
from tests.trace.tools import here, lines, recorded, rewrite

STREAMS, EVENTS = 4, 3
VIEWS = [
    "[:]", "[:2]", "[2:]", "[1:3]", "[3]", "[:, :2]", "[:, 2:]", "[:, 1]", "[:, ::2]", "[:, 1::2]",
    "[1:3, 1:3]", "[::-1]", "[0, 0]", "[3, 3]", "[:0]",
]  # fmt: skip

a_stream, an_event = st.integers(0, STREAMS - 1), st.integers(0, EVENTS - 1)
a_view = st.tuples(st.integers(0, 1), st.sampled_from(VIEWS))
statements = st.one_of(
    st.tuples(st.sampled_from(["read", "write", "update"]), a_stream, a_view),
    st.tuples(st.sampled_from(["read", "write", "loop"]), a_stream, a_view),
    st.tuples(st.sampled_from(["record", "block"]), a_stream, an_event),
    st.tuples(st.just("follow"), a_stream, a_stream),
    st.tuples(st.sampled_from(["drain", "await", "record", "block"]), a_stream, an_event),
)
TEMPLATES = {
    "read": "srt.any({x}, stream=s[{0}])",
    "write": "srt.copy(1, out={x}, stream=s[{0}])",
    "update": "srt.add({x}, 1, out={x}, stream=s[{0}])",
    "loop": "idle_loop({x}).launch(s[{0}])",
    "record": "e[{1}].record(s[{0}])",
    "block": "e[{1}].block(s[{0}])",
    "follow": "s[{1}].record().block(s[{0}])",
    "drain": "s[{0}].synchronize()",
    "await": "e[{1}].synchronize()",
}


def oracle(program):
    """Return the pairs of lines that race, and the lines that wait for nothing."""
    pasts, events, host = [set() for _ in range(STREAMS)], {}, set()
    accesses, races, unrecorded = [], set(), set()
    for line, (verb, stream, operand) in enumerate(program, 1):
        if verb in {"block", "await"} and operand not in events:
            unrecorded.add(line)
        if verb == "drain":
            host |= pasts[stream]
        elif verb == "await":
            host |= events.get(operand, set())
        elif verb == "record":
            events[operand] = set(pasts[stream])
        elif verb in {"block", "follow"}:
            pasts[stream] |= events.get(operand, set()) if verb == "block" else pasts[operand]
        else:
            grid = np.arange(16).reshape(4, 4) + 16 * operand[0]
            cells, writes = set(np.ravel(eval(f"grid{operand[1]}", {"grid": grid}))), verb != "read"
            races |= {
                (earlier, line)
                for earlier, theirs, wrote in accesses
                if cells & theirs and (writes or wrote) and earlier not in pasts[stream] | host
            }
            accesses.append((line, cells, writes))
            pasts[stream].add(line)
    return races, unrecorded


def execute(program, log, ordering):
    def source(verb, stream, operand):
        view = f"b[{operand[0]}]{operand[1]}" if isinstance(operand, tuple) else ""
        return TEMPLATES[verb].format(stream, operand, x=view)

    def idle_loop(x):
        with srt.capture() as body:
            srt.copy(2, out=x)
        return srt.While(never, body, max_rounds=1)

    never = srt.full((), False)
    names = {
        "srt": srt,
        "idle_loop": idle_loop,
        "s": [srt.Stream(ordering=ordering) for _ in range(STREAMS)],
        "e": [srt.Event() for _ in range(EVENTS)],
        "b": [srt.zeros((4, 4), "int32") for _ in range(2)],
    }
    srt.current_stream().synchronize()
    with srt.trace.record(log, overwrite=True):
        exec(compile("\n".join(itertools.starmap(source, program)), "program", "exec"), names)
        for stream in names["s"]:
            stream.synchronize()
    return srt.trace.check(log)


def line_of(source):
    return int(source.removeprefix("program:"))


@settings(max_examples=4 * settings.default.max_examples)
@given(program=st.lists(statements, min_size=2, max_size=40))
def test_check_agrees_with_the_oracle(log, program):
    with srt.DeviceGuard("cpu"):
        report = execute(program, log, "manual")
    races = {(line_of(race.first.source), line_of(race.second.source)) for race in report.races}
    assert (races, {line_of(wait.source) for wait in report.unrecorded}) == oracle(program)


@settings(max_examples=settings.default.max_examples // 2)
@given(program=st.lists(statements, min_size=10, max_size=30))
def test_automatic_streams_never_race(device, log, program):
    assert execute(program, log, "auto").races == []
    assert srt.trace.replay(log, "cpu", schedules=3).clean


@pytest.mark.parametrize("seed", range(6))
def test_long_chains_of_waits_are_followed(seed):
    rng, order = random.Random(seed), HappensBefore()
    streams, pasts, tails = {}, {}, {}
    for command in range(1, 1500):
        stream = streams[command] = rng.randint(1, [5, 40, 400][seed % 3])
        waits = {max(command - rng.randint(1, 9), 0) for _ in range(rng.randint(0, 2))} - {0}
        order.add(command, stream, tuple(waits))
        pasts[command] = {command}.union(*(pasts[each] for each in waits), tails.get(stream, ()))
        tails[stream] = pasts[command]
        for earlier in rng.sample(range(1, command), min(command - 1, 3)):
            assert order.precedes(earlier, streams[earlier], stream) == (earlier in pasts[command])


def test_a_race_is_found_even_when_the_timing_was_safe(device, log):
    async def main():
        first, second = (srt.Stream(name=name, ordering="manual") for name in "ab")
        gate, x = srt.testing.hold(second), srt.empty(4)
        for _ in range(3):
            srt.copy(1, out=x, stream=first)
        for _ in range(2):
            srt.sum(x, stream=second)
        first.synchronize()
        gate.release()
        await second.drain()
        return here(-6), here(-4)

    writer, reader = recorded(log, main, values=False)
    (race,) = srt.trace.check(log).races
    assert race.first.source.endswith(writer)
    assert race.second.source.endswith(reader)
    assert (race.first_access, race.second_access, race.count) == ("writes", "reads", 2)
    assert race.fix == (
        f"record an event on 'a' after {race.first.source}, "
        f"and block 'b' on it before {race.second.source}"
    )


def test_order_comes_from_recorded_waits_and_not_from_times(log):
    async def main():
        await srt.add(srt.zeros(3, device="cpu"), 1, stream=srt.Stream("cpu")).wait()

    recorded(log, main, values=False)
    assert srt.trace.check(log).clean
    rewrite(log, lambda record: record.pop("added", None))
    assert len(srt.trace.check(log).races) == 1


@pytest.mark.parametrize("how", ["wait", "numpy", "query"])
def test_what_the_host_saw_orders_later_work(device, log, how):
    async def main():
        first, second = srt.Stream(ordering="manual"), srt.Stream(ordering="manual")
        x = srt.zeros(3, stream=first)
        if how == "query":
            while not first.query():
                await trio.sleep(0)
        else:
            await getattr(x, how)()
        await srt.add(x, 1, stream=second).wait()

    recorded(log, main, values=False)
    assert srt.trace.check(log).clean


def test_history_that_the_runtime_forgot_is_no_race(log):
    async def main():
        x = srt.zeros(3, device="cpu")
        for _ in range(300):
            srt.add(x, 1, stream=srt.Stream("cpu"))
        await srt.add(x, 1, out=x).wait()

    recorded(log, main, values=False)
    assert any(sync.get("added") for sync in lines(log, "sync"))
    assert srt.trace.check(log).clean


def test_imports_race_where_they_overlap(log):
    async def main():
        array = np.zeros(8)
        streams = [srt.Stream("cpu", ordering="manual") for _ in range(3)]
        tensors = [srt.from_dlpack(array[part]) for part in np.s_[:4, 3:6, 6:]]
        for tensor, stream in zip(tensors, streams, strict=True):
            srt.copy(1, out=tensor, stream=stream)
        for stream in streams:
            await stream.drain()

    recorded(log, main, values=False)
    (race,) = srt.trace.check(log).races
    assert (race.first.id, race.second.id, race.count) == (1, 2, 1)


def test_an_import_that_ended_does_not_race_with_its_successor(log):
    class Owner(np.ndarray):
        def __del__(self):
            released.append(True)

    async def main():
        for turn in range(2):
            stream = srt.Stream("cpu", ordering="manual")
            srt.copy(1, out=srt.from_dlpack(array.view(Owner)), stream=stream)
            while len(released) <= turn:
                await trio.sleep(0.001)

    array, released = np.zeros(8), []
    recorded(log, main, values=False)
    assert srt.trace.check(log).clean
