"""A program on its way: get an executable, and launch it until the program has ended."""

import itertools
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from streamrt._model.errors import DeviceLostError
from streamrt._model.program import Outcome, Program
from streamrt._support.threads import compilers
from streamrt.backends.cuda import trial
from streamrt.backends.cuda.graphs import Executable
from streamrt.backends.protocol import ProgramRefusedError

if TYPE_CHECKING:
    from streamrt.backends.cuda.processor import CudaProcessor
    from streamrt.backends.cuda.queue import CudaQueue

SLICE = 0.01
"""Seconds after which a run leaves its graph, at the start of the next round.

A module load waits for running work while it holds the driver's lock. Without a gap, an endless
loop would freeze every thread that calls CUDA, including the one that was about to stop it.
"""

LONGEST_SLICE = 16 * SLICE
"""How far slices grow while the host is too slow to have the next one queued in time.

Beside a busy Python thread, each of the dozen driver calls around a launch can lose the GIL for
5 ms, so one slice of the usual length would not bridge them.
"""

_SHRINK = 15 / 16
_MOST_QUICK_UPDATES = 32
_serials = itertools.count(1)


class Run:
    """One run. Its steps follow each other, each on whichever thread the last one woke.

    Most runs are short, and take one launch. One that has used up a slice will likely use up the
    next, so from then on a second launch waits behind the one that is running.
    """

    def __init__(
        self,
        processor: "CudaProcessor",
        queue: "CudaQueue",
        program: Program,
        done: Callable[[Outcome | Exception], object],
    ) -> None:
        self._processor = processor
        self._queue = queue
        self._flow = processor.graphs.flow(program)
        self._done = done
        self._serial = next(_serials)
        self._executable: Executable | None = None
        self._stopped = False
        self._launches = 0
        self._in_flight: deque[int] = deque()  # the tickets of launches
        self._slice = SLICE

    def stop(self) -> None:
        """Set the stop flag with a plain store."""
        self._stopped = True
        # The word names the run, so a store that lands after the executable moved on stops nobody.
        executable = self._executable
        if executable and not self._processor.context.family.forked:  # A child lacks the mapping.
            executable.orders.stop = self._serial

    def start(self) -> None:
        """Launch now if that takes only a few quick calls, and otherwise from a helper thread."""
        family = self._processor.context.family
        if family.lost or family.forked:
            raise family.refusal()
        self._processor.runs.add(self)
        executable = self._executable = self._processor.graphs.take(self._flow)
        if executable and len(executable.stale(self._flow)) <= _MOST_QUICK_UPDATES:
            self._launch()
        else:
            compilers.submit(self._prepare)

    def _prepare(self) -> None:
        try:
            trial.require(self._processor)
            # While this waited for a thread, another run may have finished with its executable.
            executable = self._executable or self._processor.graphs.take(self._flow)
            self._executable = executable = executable or Executable(self._processor, self._flow)
            with self._processor.context.current():
                executable.bind(self._flow, executable.stale(self._flow))
        except Exception as error:
            self._fail(error)
        else:
            self._launch()

    def _launch(self) -> None:
        wanted = 2 if self._launches and not self._stopped else 1
        try:
            self._processor.context.attempt(self._submit, wanted)
        except Exception as error:
            if not self._in_flight:  # Otherwise the launch is tried again once that has landed.
                self._fail(error)
                return
        if self._in_flight:
            self._watch(self._slice if wanted > 1 else 0.0)
        else:
            self._queue.when_ready(self._launch)

    def _submit(self, wanted: int) -> int:
        """Launch until so many launches are in flight, or the queue is full."""
        executable, flow = self._executable, self._flow
        assert executable is not None
        if not self._launches:
            executable.bind(flow, executable.stale(flow))
            executable.table[:] = flow.table(self._serial)
            executable.orders.nanoseconds = int(self._slice * 1e9)
        if self._stopped:
            self.stop()
        while len(self._in_flight) < wanted:
            if not (ticket := self._queue.launch_graph(executable.handle)):
                break
            self._in_flight.append(ticket)
            if self._launches > 1:  # The second launch is late by design.
                self._pace(executable)
            self._launches += 1
        return len(self._in_flight)

    def _pace(self, executable: Executable) -> None:
        """Lengthen slices if the device was idle before the latest launch, or else shorten them."""
        idled = self._flow.launches_over(executable.table) >= self._launches
        self._slice = max(min(self._slice * (2 if idled else _SHRINK), LONGEST_SLICE), SLICE)
        executable.orders.nanoseconds = int(self._slice * 1e9)

    def _watch(self, delay: float) -> None:
        self._processor.poller.watch(self._queue, self._in_flight[0], self._landed, delay)

    def _landed(self) -> None:
        executable, family = self._executable, self._processor.context.family
        assert executable is not None
        self._in_flight.popleft()
        if family.lost:
            self._finish(family.refusal())
        elif self._flow.goes_on(executable.table):
            self._launch()
        elif self._in_flight:
            self._watch(0.0)  # The last launch uses the table, even if it has nothing left to do.
        else:
            outcome, self._executable = self._flow.outcome(executable.table), None
            self._processor.graphs.give_back(executable)
            self._finish(outcome)

    def _fail(self, error: Exception) -> None:
        if executable := self._executable:
            self._executable = None
            compilers.submit(executable.destroy)
        if isinstance(error, DeviceLostError):
            # The poller tells of the loss before it calls anyone back.
            self._queue.when_ready(lambda: self._finish(error))
        elif self._launches:
            self._finish(error)
        else:
            refusal = ProgramRefusedError(f"the driver does not run this graph: {error}")
            refusal.__cause__ = error
            self._finish(refusal)

    def _finish(self, result: Outcome | Exception) -> None:
        self._processor.runs.discard(self)
        self._done(result)
