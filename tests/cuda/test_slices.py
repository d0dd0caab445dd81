"""A long run has its next launch queued already."""

import contextlib
import threading

import numpy as np
import pytest

from streamrt._model.errors import OutOfMemoryError
from streamrt._model.program import Block, Loop, Outcome, Program
from streamrt.backends.cuda import compiler, runs
from streamrt.backends.cuda.driver import call, cu
from tests.cpu.rig import word
from tests.cuda.rig import PATIENCE, eventually, in_thread, simulator, start, view
from tests.cuda.test_programs import counting, finish
from tests.cuda.test_queue import new_code

pytestmark = pytest.mark.gpu


class Gates:
    """Holds each graph launch of a queue behind a kernel that spins until it is let go."""

    def __init__(self, rig, queue, monkeypatch):
        self.address = rig.processor.allocate_host(8 * 64)
        self.words = view(self.address, 8 * 64).view(np.int32).reshape(-1, 2)
        self.words[:] = 0
        self.tickets = []
        spin, launch_graph = rig.own_kernel("spin", 1), queue.launch_graph

        def behind_a_gate(graph):
            assert queue.launch(spin, [word(self.words[min(self.launches, 63)])])
            self.tickets.append(launch_graph(graph))
            return self.tickets[-1]

        monkeypatch.setattr(queue, "launch_graph", behind_a_gate)

    @property
    def launches(self):
        return len(self.tickets)

    def allow(self, launches):
        """Let so many launches run, and wait until the next has reached its gate."""
        self.words[:launches, 0] = 1
        eventually(lambda: self.words[launches, 1])

    def two_queued(self):
        """Let the first launch use up its slice, after which a run queues two."""
        self.allow(1)
        eventually(lambda: self.launches == 3)

    def open(self):
        self.words[:, 0] = 1


@pytest.fixture
def gates(rig, queues, monkeypatch):
    """Gates on the first queue, where a launch has time for one round."""
    simulator()  # On a GPU, a queue that spins may hold up others.
    monkeypatch.setattr(runs, "SLICE", 0)
    gates = Gates(rig, queues[0], monkeypatch)
    yield gates
    for run in rig.processor.runs.copy():
        run.stop()
    gates.open()
    eventually(lambda: not rig.processor.runs)
    rig.processor.free_host(gates.address, 8 * 64)


@contextlib.contextmanager
def without_the_poller(rig):
    """Keep the poller from running, as a thread does that will not share the GIL."""
    caught, freed = threading.Event(), threading.Event()
    rig.processor.poller.watch(rig.queue, 0, lambda: (caught.set(), freed.wait(PATIENCE)))
    assert caught.wait(PATIENCE)
    try:
        yield
    finally:
        freed.set()


def test_a_short_loop_takes_one_launch(rig, queues, gates, monkeypatch):
    monkeypatch.setattr(runs, "SLICE", 1000)
    gates.open()
    assert finish(queues[0], counting(rig, 5)[0]) == Outcome("finished", (6, 5))
    assert gates.launches == 1


def test_the_next_slice_needs_no_host_and_a_stop_reaches_it(rig, queues, gates):
    count, increment = rig.counter()
    run, outcome = start(queues[0], rig.endless(increment, increment))
    gates.two_queued()
    with without_the_poller(rig):
        gates.allow(2)
        run.stop()
        gates.open()
    assert outcome.result(PATIENCE) == Outcome("stopped", (2, 2))
    assert (rig.read(count), gates.launches) == (4, 3)


@pytest.mark.parametrize("ending", ["finished", "limit"])
def test_a_launch_after_the_end_does_nothing_but_keeps_its_graph(
    rig, queues, gates, monkeypatch, ending
):
    monkeypatch.setattr(rig.processor.graphs, "_idle", [])
    (count, increment), condition = rig.counter(), rig.put(True)
    program = Program(Loop(condition, Block(0, ()), Block(1, (increment,)), 1), 2)
    _, outcome = start(queues[0], program)
    gates.two_queued()
    rig.write(condition, np.bool_(ending == "limit"))
    gates.allow(2)
    rig.write(condition, np.bool_(ending != "limit"))
    eventually(lambda: queues[0].completed() >= gates.tickets[1])
    with without_the_poller(rig):  # So it has dealt with the end of the program.
        assert not outcome.done()
        assert rig.processor.graphs.take(rig.processor.graphs.flow(program)) is None
    gates.open()
    assert outcome.result(PATIENCE) == Outcome(ending, (2, 1), 1 if ending == "limit" else None)
    assert (rig.read(count), gates.launches) == (1, 3)


def test_slices_grow_while_the_host_is_late_and_shrink_again(rig, queues, gates, monkeypatch):
    monkeypatch.setattr(runs, "SLICE", 64e-9)
    monkeypatch.setattr(runs, "LONGEST_SLICE", 192e-9)
    run, _ = start(queues[0], rig.endless(rig.counter()[1]))
    gates.two_queued()

    def length_after(launches):
        eventually(lambda: run._launches == launches)
        return pytest.approx(run._executable.orders.nanoseconds, abs=1)

    def let_the_device_idle():
        with without_the_poller(rig):
            gates.words[: gates.launches, 0] = 1
            eventually(lambda: run._flow.launches_over(run._executable.table) == gates.launches)

    assert length_after(3) == 64
    let_the_device_idle()
    assert length_after(5) == 128 * 15 / 16
    let_the_device_idle()
    assert length_after(7) == 192 * 15 / 16
    gates.allow(6)
    assert length_after(8) == 192 * (15 / 16) ** 2


@pytest.mark.parametrize("owner", ["ours", "foreign"])
def test_a_load_waits_only_for_the_launches_that_are_queued(rig, queues, gates, owner):
    gpusim, code = simulator(), new_code(f"between_slices_{owner}")

    def load():
        if owner == "ours":
            return rig.processor.modules.load(code)
        with rig.processor.current():
            return call(cu.cuModuleLoadData, compiler.cubin(code.source, 90))

    start(queues[0], rig.endless(rig.counter()[1]))
    gates.two_queued()
    loads = gpusim.call_counts()["cuModuleLoadData"]
    loaded = in_thread(load)
    eventually(lambda: gpusim.call_counts()["cuModuleLoadData"] > loads)
    gates.allow(3)
    assert loaded.result(PATIENCE)


def test_a_failed_launch_ends_the_run_only_after_the_one_in_flight(rig, queues, gates, monkeypatch):
    def refuse(graph):
        refusals.append(graph)
        raise OutOfMemoryError("no room")

    (count, increment), refusals = rig.counter(), []
    _, outcome = start(queues[0], rig.endless(increment))
    gates.two_queued()
    monkeypatch.setattr(queues[0], "launch_graph", refuse)
    gates.allow(2)
    eventually(lambda: refusals)
    with without_the_poller(rig):
        assert not outcome.done()
    gates.open()
    assert isinstance(outcome.result(PATIENCE), OutOfMemoryError)
    assert rig.read(count) == 3
