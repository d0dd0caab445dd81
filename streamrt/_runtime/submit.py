"""The one way in: every command goes to a capture, or is ordered and then queued."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from streamrt._model.errors import OverloadError, StreamrtError
from streamrt._model.layout import Layout
from streamrt._model.site import Site
from streamrt._runtime import ordering, tap
from streamrt._runtime.command import Arrival, Command, Launch
from streamrt._runtime.device import Device
from streamrt._runtime.interrupts import protected
from streamrt._runtime.job import Interrupted, Job
from streamrt._runtime.leases import Lease
from streamrt._runtime.line import Line, Stamp
from streamrt._runtime.ordering import claim
from streamrt._runtime.plan import Plan
from streamrt._runtime.regions import Region
from streamrt._runtime.signals import lock

MAX_BACKLOG = 100_000
"""How many commands of one stream may wait for their turn to be submitted."""

_acquire, _release = lock.acquire, lock.release


class Recorder(Protocol):
    """A capture, which takes commands in place of a line."""

    def accepts(self) -> bool:
        """Whether the capture is open and the caller is the task that opened it."""

    def record(self, command: Command) -> None:
        """Add a command."""

    def allocate(self, device: Device, layout: Layout) -> tuple[Region, Lease]:
        """Return memory for an output of the next command."""


def allocate(target: Line | Recorder, device: Device, layout: Layout) -> tuple[Region, Lease]:
    """Return memory that the next command sent to `target` writes in full."""
    if isinstance(target, Line):
        return device._pool.allocate(layout, target)
    return target.allocate(device, layout)


@protected
def launch(
    target: Line | Recorder,
    plan: Plan,
    words: Sequence[int],
    reads: Sequence[Region],
    writes: Sequence[Region],
    site: Site,
) -> None:
    """Send a kernel. When nothing is in its way, it goes to the device with no job made for it."""
    if type(target) is Line and plan.kernel is not None:
        try:
            _acquire()  # a `with` block costs twice as much
            clear = target.direct
            for region in reads:
                if region.may_read is not target:
                    clear = clear and claim(target, region, False)
            for region in writes:
                if region.may_write is not target:
                    clear = clear and claim(target, region, True)
            if observer := tap.observer:
                clear = clear and observer.launching(target)
            if clear and (ticket := target.queue.launch(plan.kernel, words)):
                target.ticket = ticket
                stamp = target.stamp(plan.name, site, ticket)
                for region in reads:
                    region.reads[target] = stamp
                for region in writes:
                    region.writes[target] = stamp
                if observer:
                    observer.launched(stamp, plan, reads, writes)
                return
        except KeyboardInterrupt:
            # The kernel may be running, so its memory needs a place in the history.
            with suppress(StreamrtError, ValueError):
                send(target, Interrupted(plan.name, site, reads, writes))
            raise
        finally:
            try:  # noqa: SIM105
                _release()
            except RuntimeError:  # Ctrl-C came while we were waiting for the lock
                pass
    send(target, Launch(plan, words, reads, writes, site))


@protected
def arrive(line: Line, region: Region, site: Site) -> None:
    """Send an upload whose bytes are in a new tensor already. Like a launch, it may need no job."""
    with lock:
        observer = tap.observer
        clear = line.direct and claim(line, region, True)
        if clear and (not observer or observer.launching(line)):
            stamp = region.writes[line] = line.stamp("upload", site, line.ticket)
            if observer:
                observer.launched(stamp, None, (), (region,))
        else:
            enqueue(line, Arrival("upload", site, writes=[region]))


def send(target: Line | Recorder, command: Command) -> Job | None:
    """Enqueue a command, or record it."""
    if isinstance(target, Line):
        return enqueue(target, command)
    target.record(command)
    return None


@protected
def enqueue(line: Line, command: Command, after: Sequence[Stamp] = ()) -> Job:
    """Order a command and put it in a line's backlog. If this raises, nothing has changed."""
    with lock:
        line.device._check()
        if line.closed:
            raise ValueError(f"stream {line.name!r} is closed; make a new Stream")
        if len(line.backlog) >= MAX_BACKLOG:
            raise OverloadError(
                f"stream {line.name!r} has {MAX_BACKLOG:,} commands waiting; let the device catch "
                "up with `await stream.throttle(max_pending)` as you enqueue"
            )
        waits = [*after, *ordering.missing_waits(line, command)]
        position = line.position
        try:
            return _admit(
                line, line.stamp(command.name, command.site, None), command, waits, len(after)
            )
        except KeyboardInterrupt:
            # Once a command has its number, others may wait for it, so it has to go through.
            if (
                line.pending
                and line.pending[-1].position > position
                and line.pending[-1].ticket is None
            ):
                _admit(line, line.pending[-1], command, waits, len(after))
            raise


def _admit(line: Line, stamp: Stamp, command: Command, waits: Sequence[Stamp], asked: int) -> Job:
    """Enter a numbered command in the history and the backlog. Doing it again does no harm."""
    backlog = line.backlog
    line.direct = False
    for source in waits:
        ordering.add_edge(stamp, source)
    ordering.commit(stamp, command)
    if not backlog or backlog[-1].stamp is not stamp:
        job = Job(stamp, command, waits)
        if observer := tap.observer:
            job.watch = observer.enqueued(job, asked)
        backlog.append(job)
    job = backlog[-1]
    if backlog[0] is job:
        job.wake()
    return job
