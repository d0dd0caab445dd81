"""A command in a backlog, run as a coroutine that no event loop owns.

Jobs await signals, and whichever thread fires one carries the job on. So a stream makes progress
whether or not the task that fed it is still alive, and a waiting job holds no thread.
"""

import time
from collections import deque
from collections.abc import Coroutine, Generator, Sequence
from functools import partial
from types import coroutine
from typing import TYPE_CHECKING, Any

from streamrt._model.errors import OutOfMemoryError
from streamrt._model.layout import Layout
from streamrt._model.site import caller
from streamrt._runtime import ordering
from streamrt._runtime.command import Command
from streamrt._runtime.failure import FailedError, Failure
from streamrt._runtime.interrupts import repeatable
from streamrt._runtime.lane import Lane
from streamrt._runtime.leases import Lease
from streamrt._runtime.line import Stamp
from streamrt._runtime.regions import Region
from streamrt._runtime.signals import Signal, first_of, lock, offload
from streamrt._runtime.stains import spoil
from streamrt._support.threads import Workers, chores

if TYPE_CHECKING:
    from streamrt._runtime.device import Device
    from streamrt._runtime.tap import Watch

_SPENT = Command("spent", caller())


class Interrupted(Command):
    """Stands in the order for work that Ctrl-C may or may not have prevented."""

    async def attempt(self, job: "Job") -> None:
        """Take a ticket that covers whatever was submitted."""
        await job.line.submit(job.line.queue.record)


class Job:
    """One run of a command on a line."""

    watch: "Watch | None" = None
    """Set while a recording is on."""

    def __init__(self, stamp: Stamp, command: Command, waits: Sequence[Stamp]) -> None:
        self.stamp = stamp
        self.line = stamp.line
        self.command = command
        self.waits = waits
        self.failure: Failure | None = None
        self.result: Any = None
        self.stopping = Signal()
        """Fires when the job's loops should end."""
        self.abandoned = False
        self._over = False
        self._lane: Lane = self.line
        self._temporaries: list[tuple[Region, Lease]] = []
        self._coroutine: Coroutine[Any, None, None] | None = None

    def abandon(self) -> None:
        """Stop the job and count it as failed, unless it is already stopping in good order."""
        if not self.stopping.fired:
            self.abandoned = True
            self.stopping.fire()

    def cancel(self) -> None:
        """Abandon the job for a cancelled task, which needs no telling that it was cut short."""

        def excuse() -> None:
            for failure in list(self.line.failures):  # a net has one for each command
                if failure.cause is None and failure.origin == self.stamp.position:
                    failure.excuse()

        with lock:
            self.abandon()
            self.line.settled(self.stamp).subscribe(excuse)

    def check(self, command: Command) -> None:
        """Raise if the command should not start."""
        if self.abandoned:
            what = (
                "was abandoned: it was stopped, or its stream was left by an exception or a cancel"
            )
            raise FailedError(Failure(command.name, command.site, what))

    async def on(self, device: "Device") -> Lane:
        """Return a lane of a device, where new work follows all that this job has submitted."""
        device._check()
        if self._lane.device is not device:
            previous, self._lane = self._lane, self.line
            await previous.drain()
            if previous is not self.line:
                previous.device._return_queue(previous.queue)
            if device is not self.line.device:
                self._lane = Lane(device, device._borrow_queue())
        return self._lane

    async def temporary(self, device: "Device", layout: Layout) -> Region:
        """Return memory that lasts until the work that this job submits has finished."""
        allocate = partial(device._pool.allocate, layout)
        cached = device._pool.has_cached(layout)
        region, lease = allocate() if cached else await offload(chores, allocate)
        self._temporaries.append((region, lease))
        return region

    def made(self, regions: Sequence[Region]) -> None:
        """Count new memory, which the command came by as it ran, as written by it."""
        ordering.commit(self.stamp, Command(self.command.name, self.command.site, writes=regions))
        if self.watch:
            self.watch.made(regions)

    async def release_temporaries(self) -> None:
        """Give back the temporaries so far, so that a long job does not pile them up."""
        if self._temporaries:
            await self._lane.drain()
            self._temporaries.clear()

    async def _run(self, stand_in: Command | None = None) -> None:
        line = self.line
        try:
            for source in self.waits:
                await self._follow(source)
            if stand_in:
                await stand_in.attempt(self)
            else:
                self.failure = await (self.watch or self.command).attempt(self)
            await self.on(line.device)
        except Exception as error:
            self._fail(error)
        self._over = True

    async def _follow(self, source: Stamp) -> None:
        line, other = self.line, source.line
        on_host = line.waits_on_host or other.device.type != line.device.type
        signal = other.finished(source) if on_host else other.settled(source)
        if line.internal:
            # A cancelled download gives up its place, or timeouts on a stuck stream would pile up.
            await first_of(signal, self.stopping)
            if self.abandoned:
                line.edges.clear()
                return
        await signal
        if on_host or other.device._lost or source.done():
            return
        try:
            await line.submit(line.queue.block, other.queue, source.ticket)
        except (MemoryError, OutOfMemoryError):
            # Later commands count on this wait too, so it cannot fail. Polling takes no memory.
            while not (other.device._lost or source.poll()):
                await breathe()

    def _fail(self, error: BaseException) -> None:
        self.failure = Failure.raised(self.command.name, self.command.site, error)
        spoil(self.command.writes, self.failure)

    def step(self) -> None:
        """Run until the job has to wait or is over. A step too many does no harm."""
        if not self._over and self.line.backlog[0] is self:
            self._coroutine = self._coroutine or self._run()
            try:
                signal = self._coroutine.send(None)
            except StopIteration:
                pass
            except BaseException as error:  # Ctrl-C. Later commands still count on the waits.
                self._fail(error)
                self._coroutine = self._run(Interrupted("interrupted", self.command.site))
                raise
            else:
                if signal is None:
                    _ready.append(self)
                else:
                    signal.subscribe(self.wake)
                return
        if self.line.backlog and self.line.backlog[0] is self:
            self._finish()

    def _finish(self) -> None:
        line, stamp = self.line, self.stamp
        for region, _ in self._temporaries:
            if region.device is line.device:
                region.writes[line] = stamp
        self._temporaries.clear()
        # A handle may keep the job, but must not keep its memory.
        self.command, self.waits, self.watch, self._coroutine = _SPENT, (), None, None
        if self.failure:
            line.note_failure(stamp, self.failure)
        line.settle(stamp)
        if len(line.backlog) > 1:
            _ready.append(line.backlog[1])  # first, since nothing would redo it after a Ctrl-C
        line.backlog.popleft()
        if not line.backlog:
            line.direct = not (line.closed or line.device._lost)

    @repeatable
    def wake(self) -> None:
        """Carry on with this job, the head of its backlog, and with whatever that sets free."""
        _ready.append(self)
        _pump()


@coroutine
def breathe() -> Generator[None, None, None]:
    """From a long job, let other jobs and threads have a turn."""
    yield


_BURST = 32
"""Steps taken in one hold of the lock. The rest is left to the feeder thread."""

_ready: deque[Job] = deque()
_postponed: deque[Job] = deque()
_feeder = Workers("backlog", 1)
_pumping = False
_feeding = False


def _pump() -> None:
    global _pumping
    if _pumping:
        return
    try:
        _pumping = True
        for _ in range(_BURST):
            if not _ready:
                break
            _ready[0].step()  # It stays in line meanwhile, so that after Ctrl-C it is run again.
            _ready.popleft()
        _pumping = False
        if _ready:
            _postpone()
    except BaseException:
        _pumping = False
        _postpone()
        raise


def _postpone() -> None:
    global _feeding
    _postponed.extend(_ready)
    _ready.clear()
    if not _feeding:
        _feeder.submit(_feed)
        _feeding = True


def _feed() -> None:
    global _feeding
    while True:
        with lock:
            if not _postponed:
                _feeding = False
                return
            _postponed.popleft().wake()
        # Python's locks are not fair, so without a real sleep the event loop might never get in.
        time.sleep(1e-6)
