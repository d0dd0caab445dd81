"""The state behind a stream: its queue, its unfinished commands and who is waiting for them."""

import itertools
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Literal, TypeAlias

from streamrt._model.site import Site, describe
from streamrt._runtime import janitor
from streamrt._runtime.failure import Failure
from streamrt._runtime.interrupts import protected
from streamrt._runtime.lane import Lane
from streamrt._runtime.ordering import retire
from streamrt._runtime.signals import FIRED, Signal, lock
from streamrt.backends.protocol import Queue

if TYPE_CHECKING:
    from streamrt._runtime.device import Device
    from streamrt._runtime.job import Job

Ordering: TypeAlias = Literal["auto", "strict", "manual"]

MAX_FAILURES = 1024
"""How many failures a stream keeps for `drain` to raise. Older ones are logged."""

_TRIM_EVERY = 128
_positions = itertools.count(1)


class Stamp:
    """What history remembers of a command. It holds no memory alive.

    `position` rises with each enqueue, across all lines. `ticket` is None until the command has
    *settled*: it has gone to the device's queue or failed, and either way its fate is known.
    """

    __slots__ = ("line", "name", "position", "site", "ticket", "time")

    line: "Line"
    position: int
    ticket: int | None
    name: str
    site: Site
    time: float

    def done(self) -> bool:
        """Whether the command is known to have finished. Makes no driver call."""
        return self.ticket is not None and self.ticket <= self.line.queue.completed()

    def poll(self) -> bool:
        """Whether the command has finished, asking the device if need be."""
        return self.done() or (self.ticket is not None and self.line.queue.poll(self.ticket))

    def __str__(self) -> str:
        return f"{self.name} at {describe(self.site)} on stream {self.line.name!r}"


class Line(Lane):
    """A lane with an order of commands. `Stream` is its public face. Use it under the lock.

    An `internal` line carries one transfer or import, apart from the program's streams.
    """

    def __init__(
        self, device: "Device", queue: Queue, name: str, ordering: Ordering, internal: bool = False
    ) -> None:
        super().__init__(device, queue)
        self.name = name
        self.ordering = ordering
        self.internal = internal
        self.waits_on_host = False
        """Set if a wait on the queue would hold up other lines that share it."""
        self.closed = False
        self.direct = True
        """Whether a launch may go straight to the queue: the line is open and has no backlog."""
        self.backlog: deque[Job] = deque()
        self.pending: list[Stamp] = []
        self.position = 0
        """That of the last command enqueued."""
        self.failures: dict[Failure, int] = {}
        """Each failure that a command here met, with the position of the first to meet it."""
        self.screen: Callable[[Line, str, Site], None] | None = None
        """Sees each command's name and site before anything changes, and raises to refuse it."""
        self.lender: Callable[[Queue], None] | None = None
        """Takes the queue back once the line is closed and its work has ended."""

        # These belong to ordering.py.
        self.born = next(_positions)
        self.depth = 0
        self.observed = 0
        self.edges: deque[tuple[int, Stamp]] = deque()
        self.after: dict[Line, int] = {}

        self._settling: dict[Stamp, Signal] = {}
        self._finishing: dict[Stamp, Signal] = {}
        self._trim_at = 0
        device._lines.add(self)

    def stamp(self, name: str, site: Site, ticket: int | None) -> Stamp:
        """Number a new command."""
        if self.screen:
            self.screen(self, name, site)
        stamp = Stamp()
        stamp.line = self
        stamp.position = self.position = next(_positions)
        stamp.ticket = ticket
        stamp.name = name
        stamp.site = site
        stamp.time = time.monotonic()
        self.pending.append(stamp)
        if len(self.pending) > self._trim_at:
            self._tidy()
        return stamp

    def unfinished(self) -> list[Stamp]:
        """Return the commands not known to have finished, oldest first."""
        pending = self.pending
        if pending and pending[-1].done():
            pending.clear()
        elif pending and pending[0].done():
            del pending[: bisect_left(pending, True, key=lambda stamp: not stamp.done())]
        return pending

    def _tidy(self) -> None:
        if not self._trim_at and not self.internal:
            janitor.later(self._follow_up)
        self._trim_at = len(self.unfinished()) + _TRIM_EVERY

    def _follow_up(self) -> None:
        """Have the device report on work that nobody awaits, so that `status` tells the truth."""
        with lock:
            self._trim_at = 0
            if self.unfinished() and not self.device._lost:
                self.reached(self.ticket)

    def settle(self, stamp: Stamp) -> None:
        """Note that a command from the backlog has been dealt with."""
        stamp.ticket = self.ticket
        if not self._trim_at:
            self._tidy()
        if signal := self._settling.get(stamp):
            signal.fire()
            del self._settling[stamp]

    def settled(self, stamp: Stamp) -> Signal:
        """Return a signal for when a command has settled, or the device is lost."""
        if stamp.ticket is not None or self.device._lost:
            return FIRED
        return self._settling.setdefault(stamp, Signal())

    @protected
    def finished(self, stamp: Stamp) -> Signal:
        """Return a signal for when a command has finished, or the device is lost."""
        if self.device._lost or stamp.done():
            return FIRED
        signal = self._finishing.get(stamp)
        if signal is None:
            signal = Signal()
            self.settled(stamp).subscribe(partial(self._relay, stamp, signal))
            self._finishing[stamp] = signal
            signal.subscribe(partial(self._finishing.pop, stamp))
        return signal

    def _relay(self, stamp: Stamp, signal: Signal) -> None:
        self.reached(stamp.ticket or 0).subscribe(signal.fire)

    def note_failure(self, stamp: Stamp, failure: Failure) -> None:
        """Keep a failure for the next wait on this line to raise."""
        failure.origin = failure.origin or stamp.position
        if not failure.received:
            self.failures.setdefault(failure, stamp.position)
            failure.keepers.add(self)
        if len(self.failures) > MAX_FAILURES:
            del self.failures[next(iter(self.failures))]

    def raise_failure(self, position: int) -> None:
        """Raise the first failure up to a position that nobody has received."""
        while self.failures:
            failure, first = next(iter(self.failures.items()))
            if first > position:
                return
            del self.failures[failure]
            if not failure.received:
                raise failure.receive()

    @protected
    def abandon(self, only_loops: bool = False) -> None:
        """Stop the loops, and drop what has not started."""
        for job in list(self.backlog):
            if job.command.endless or not only_loops:
                job.abandon()

    def lose(self) -> None:
        """Wake every waiter, to find that the device is lost."""
        self.direct = False
        self.abandon()
        for signal in [*self._settling.values(), *self._finishing.values()]:
            signal.fire()

    @protected
    def close(self) -> None:
        """Take no more commands, and give the queue up once the rest have finished."""
        with lock:
            if not self.closed:
                self.closed, self.direct = True, False
                last = self.unfinished()[-1:]
                (self.finished(last[0]) if last else FIRED).subscribe(self._retire)

    def _retire(self) -> None:
        self.pending.clear()
        retire(self)
        self.device._lines.discard(self)
        if lender := self.lender:
            self.lender = None  # a tensor's history may keep this line for long
            lender(self.queue)
        else:
            self.device._destroy_queue(self.queue)
