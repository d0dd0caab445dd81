"""A CUDA stream whose work is numbered by tickets."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from streamrt._model.errors import DeviceLostError
from streamrt._model.program import Outcome, Program
from streamrt.backends.cuda import driver
from streamrt.backends.cuda.contexts import Context
from streamrt.backends.cuda.driver import Handle, call, cu
from streamrt.backends.cuda.events import CudaTimestamp, Events
from streamrt.backends.cuda.memory import MemoryPool, power_of_two
from streamrt.backends.cuda.modules import Kernel
from streamrt.backends.cuda.plans import COUNTERS
from streamrt.backends.cuda.poller import Poller
from streamrt.backends.cuda.runs import CudaRun, Runner
from streamrt.backends.cuda.streams import Streams
from streamrt.backends.protocol import Callback

DEPTH = 256
"""The most unfinished tickets. With an event each, they fill about half of the driver's queue."""

_MARK_EVERY = 64
_LENGTHY_COPY = 256 << 10


@dataclass(frozen=True, slots=True)
class QueueResources:
    """What the queues of one device share."""

    context: Context
    poller: Poller
    streams: Streams
    events: Events
    pool: MemoryPool
    runner: Runner


class _Mark(NamedTuple):
    """An event that completes with a ticket."""

    ticket: int
    event: Handle
    timestamp: CudaTimestamp | None


class CudaQueue:
    """An in-order queue, as the protocol describes it.

    Most work gets no event. One is recorded when somebody needs it, and before lengthy work, so
    that a wait for an earlier ticket takes in nothing but a few short commands.

    Private methods that call the driver run inside `Context.attempt`, which also guards the state.
    """

    def __init__(self, resources: QueueResources, priority: int) -> None:
        self._resources = resources
        self._context = resources.context
        self._attempt = resources.context.attempt
        self._priority = priority
        self._stream: Handle | None = None  # made on first use, since making it could block now
        # Ticket 1 stands for no work at all.
        self._submitted = self._marked = self._completed = 1
        self._marks: deque[_Mark] = deque()
        self._review_at = 0  # up to this ticket, short work needs no `_make_room`
        self._obstacle = self  # the queue whose device turned the last `block` away
        self._scratch = self._scratch_size = 0

    # Submitting

    def _take_stream(self) -> None:
        stream = self._resources.streams.take(self._priority)
        if self._stream is None:
            self._stream = stream
        else:  # `handle` takes no lock, so another thread has got here first.
            self._resources.streams.give_back(stream)

    def _make_room(self, lengthy: bool) -> bool:
        """Get ready for one more ticket, or return False if the queue is full."""
        if self._stream is None:
            self._take_stream()
        if lengthy or self._submitted - self._marked >= _MARK_EVERY:
            self._mark()
        if self._submitted - self._completed >= DEPTH:
            self._catch_up_politely(self._submitted)
        self._review_at = min(self._marked + _MARK_EVERY, self._completed + DEPTH)
        return self._submitted - self._completed < DEPTH

    def _submit(self, lengthy: bool, function: Callable[..., Any], arguments: Sequence[Any]) -> int:
        """Make a driver call whose last argument is the stream."""
        if not self._make_room(lengthy):
            return 0
        self._submitted += 1  # First, so that not even Ctrl-C leaves work without a ticket.
        call(function, *arguments, self._stream)
        return self._submitted

    def launch(self, kernel: Any, words: Sequence[int], /) -> int:
        """Submit a kernel."""
        return self._attempt(self._launch, kernel, words)

    def _launch(self, kernel: Kernel, words: Sequence[int]) -> int:
        plan, arguments = kernel.plan, kernel.arguments
        crowded = plan.lengthy or self._submitted >= self._review_at
        if crowded and not self._make_room(plan.lengthy):
            return 0
        if plan.scratch:
            if plan.scratch > self._scratch_size:
                self._grow_scratch(power_of_two(plan.scratch))
            arguments.slots[plan.words] = self._scratch
        arguments.fill(arguments.slots, 0, *words)
        self._submitted += 1
        (status,) = kernel.launch(self._stream, arguments.address, 0)
        if status:
            raise driver.error_for(cu.cuLaunchKernel, status)
        return self._submitted

    def _grow_scratch(self, nbytes: int) -> None:
        mode = driver.allow_calls_during_capture()
        try:
            self._free_scratch()
            pool = self._resources.pool.handle
            self._scratch = int(call(cu.cuMemAllocFromPoolAsync, nbytes, pool, self._stream))
        finally:
            cu.cuThreadExchangeStreamCaptureMode(mode)
        call(cu.cuMemsetD32Async, self._scratch, 0, COUNTERS, self._stream)
        self._scratch_size = nbytes

    def _free_scratch(self) -> None:
        address, self._scratch, self._scratch_size = self._scratch, 0, 0
        if address:
            call(cu.cuMemFreeAsync, address, self._stream)

    def copy(self, target: int, source: int, nbytes: int, origin: Any, /) -> int:
        """Submit a copy of contiguous bytes."""
        lengthy = nbytes > _LENGTHY_COPY
        if origin is None:
            return self._attempt(self._submit, lengthy, cu.cuMemcpyAsync, (target, source, nbytes))
        arguments = (target, self._context.handle, source, origin.context.handle, nbytes)
        return self._attempt(self._submit, lengthy, cu.cuMemcpyPeerAsync, arguments)

    def record(self) -> int:
        """Return a ticket for all work so far."""
        if self._marked == self._submitted and not self._context.family.fault:
            return self._submitted
        return self._attempt(self._mark)

    def _mark(self) -> int:
        if self._marked < self._submitted:
            event = self._resources.events.record(self._stream, timed=False)
            self._marks.append(_Mark(self._submitted, event, None))
            self._marked = self._submitted
        return self._marked

    def handle(self) -> int:
        """Return the stream, for another library to add work to."""
        if self._stream is None:
            with self._context.current():
                self._take_stream()
        return self._resources.streams.expose(self._stream)

    def fence(self) -> int:
        """Submit a ticket that also covers what other libraries have added."""
        return self._attempt(self._fence)

    def _fence(self) -> int:
        if not self._make_room(True):
            return 0
        self._submitted += 1
        return self._mark()

    def timestamp(self) -> CudaTimestamp | None:
        """Submit a reading of the clock."""
        timestamp = CudaTimestamp(0)
        return timestamp if self._attempt(self._stamp, timestamp) else None

    def _stamp(self, timestamp: CudaTimestamp) -> int:
        if not self._make_room(False):
            return 0
        event = self._resources.events.record(self._stream, timed=True)
        timestamp.ticket = self._submitted = self._submitted + 1
        self._marks.append(_Mark(timestamp.ticket, event, timestamp))
        self._marked = timestamp.ticket
        return timestamp.ticket

    def block(self, other: Any, ticket: int, /) -> int:
        """Make later work wait for a ticket of any queue."""
        # Staying inside the other queue's context keeps its event from being recycled meanwhile.
        self._obstacle = other
        submitted: int = other._attempt(self._block, other, ticket)
        return submitted

    def _block(self, other: "CudaQueue", ticket: int) -> int:
        self._obstacle = self
        if other is self or ticket <= other._completed:
            return self._submitted
        if ticket > other._marked:
            other._mark()
        return self._attempt(self._wait_for, other, ticket)

    def _wait_for(self, other: "CudaQueue", ticket: int) -> int:
        if not self._make_room(True):
            return 0
        event = next(mark.event for mark in other._marks if mark.ticket >= ticket)
        self._submitted += 1
        call(cu.cuStreamWaitEvent, self._stream, event, 0)
        return self._submitted

    def run(self, program: Program, done: Callable[[Outcome | Exception], object], /) -> CudaRun:
        """Run a program after the work so far."""
        run = CudaRun(self._resources.runner, self, program, done)
        run.start()
        return run

    def launch_graph(self, graph: Handle) -> int:
        """Submit an executable graph, from inside `Context.attempt`."""
        return self._submit(True, cu.cuGraphLaunch, (graph,))

    # Completion

    def completed(self) -> int:
        """Return a ticket up to which all work is known to be done."""
        return self._submitted if self._context.family.lost else self._completed

    def _catch_up(self, ticket: int) -> int:
        """Retire the events that have completed, as far as a ticket. The result is never 0."""
        if ticket > self._marked:
            self._mark()
        marks = self._marks
        while marks and self._completed < ticket:
            mark = marks[0]
            (status,) = cu.cuEventQuery(mark.event)
            if status == driver.NOT_READY:
                break
            if status:
                raise driver.error_for(cu.cuEventQuery, status)
            try:
                marks.popleft()
                self._resources.events.retire(mark.event, mark.timestamp)
            finally:
                self._completed = mark.ticket  # Even after Ctrl-C: nothing else would tell of it.
        return self._completed

    def _catch_up_politely(self, ticket: int) -> int:
        """Catch up on a thread that is not ours, where a query could break someone's capture."""
        mode = driver.allow_calls_during_capture()
        try:
            return self._catch_up(ticket)
        finally:
            cu.cuThreadExchangeStreamCaptureMode(mode)

    def look(self, ticket: int, /) -> bool:
        """Catch up for the poller, or return False if that might block."""
        return self._context.family.lost or bool(self._attempt(self._catch_up, ticket))

    def poll(self, ticket: int, /) -> bool:
        """Ask the device whether a ticket is done. While asking might block, it is not."""
        if ticket > self._completed:
            with suppress(DeviceLostError):
                self._attempt(self._catch_up_politely, ticket)
        return ticket <= self.completed()

    def notify(self, ticket: int, callback: Callback, /) -> None:
        """Call back once, when `completed` has reached the ticket."""
        if ticket <= self.completed():
            callback()
            return
        if ticket > self._marked or self._context.family.forked:
            with suppress(DeviceLostError):
                self._attempt(self._mark)  # If this is turned away, the poller does it.
        self._resources.poller.watch(self, ticket, callback)

    def when_ready(self, callback: Callback, /) -> None:
        """Call back once the driver takes calls again, and a full queue is half empty."""
        obstacle, self._obstacle = self._obstacle, self
        full = obstacle is self and self._submitted - self._completed >= DEPTH
        ticket = self._submitted - DEPTH // 2 if full else 0
        self._resources.poller.watch(obstacle, ticket, callback)

    def destroy(self) -> None:
        """Release the queue. The poller does it, so that even a finaliser may call this."""
        if self._stream is not None:
            self._resources.poller.watch(self, self._submitted, self._try_release)

    def _try_release(self) -> None:
        if not self._context.family.fault and not self._attempt(self._release):
            self.destroy()

    def _release(self) -> int:
        if self._stream is not None:
            self._free_scratch()
            stream, self._stream = self._stream, None
            self._resources.streams.give_back(stream)
        return self._completed
