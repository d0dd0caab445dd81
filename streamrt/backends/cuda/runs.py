"""A program on its way: get an executable, and launch it until the program has ended."""

import itertools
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

_MOST_QUICK_UPDATES = 32
_serials = itertools.count(1)


class Run:
    """One run. Its steps follow each other, each on whichever thread the last one woke."""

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
        self._launched = False

    def stop(self) -> None:
        """Set the stop flag with a plain store."""
        self._stopped = True
        # The word names the run, so a store that lands after the executable moved on stops nobody.
        executable = self._executable
        if executable and not self._processor.context.family.forked:  # A child lacks the mapping.
            executable.stop_word.value = self._serial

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
        try:
            ticket = self._processor.context.attempt(self._submit)
        except Exception as error:
            self._fail(error)
            return
        if ticket:
            # Most runs are short, but one that has used up a slice will likely use up the next.
            delay, self._launched = SLICE if self._launched else 0.0, True
            self._processor.poller.watch(self._queue, ticket, self._landed, delay)
        else:
            self._queue.when_ready(self._launch)

    def _submit(self) -> int:
        executable, flow = self._executable, self._flow
        assert executable is not None
        if not self._launched:
            executable.bind(flow, executable.stale(flow))
            executable.table[:] = flow.table(self._serial, int(SLICE * 1e9))
        if self._stopped:
            self.stop()
        return self._queue.launch_graph(executable.handle)

    def _landed(self) -> None:
        assert self._executable is not None
        family = self._processor.context.family
        if family.lost:
            self._finish(family.refusal())
        elif outcome := self._flow.outcome(self._executable.table):
            executable, self._executable = self._executable, None
            self._processor.graphs.give_back(executable)
            self._finish(outcome)
        else:
            self._launch()

    def _fail(self, error: Exception) -> None:
        if executable := self._executable:
            self._executable = None
            compilers.submit(executable.destroy)
        if isinstance(error, DeviceLostError):
            # The poller tells of the loss before it calls anyone back.
            self._queue.when_ready(lambda: self._finish(error))
        elif self._launched:
            self._finish(error)
        else:
            refusal = ProgramRefusedError(f"the driver does not run this graph: {error}")
            refusal.__cause__ = error
            self._finish(refusal)

    def _finish(self, result: Outcome | Exception) -> None:
        self._processor.runs.discard(self)
        self._done(result)
