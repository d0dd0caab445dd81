"""How tasks and threads wait for commands."""

from collections.abc import Callable, Sequence
from contextvars import Context, ContextVar
from functools import partial
from time import perf_counter
from typing import TypeVar

from streamrt._model.site import caller, on_behalf_of
from streamrt._runtime import device as devices
from streamrt._runtime import loops, ordering, tap
from streamrt._runtime.ambient import chosen_device, refuse_in_capture
from streamrt._runtime.device import Device, DeviceLike
from streamrt._runtime.failure import Failure
from streamrt._runtime.job import Job
from streamrt._runtime.line import Line, Stamp
from streamrt._runtime.regions import Region
from streamrt._runtime.signals import Errand, Signal, lock
from streamrt._runtime.stains import spoiler
from streamrt._support.threads import Workers, chores

T = TypeVar("T")

_SPIN = 25e-6
"""Seconds to poll before parking. A wake-up through another thread costs several times that."""

running_call: ContextVar[Stamp | None] = ContextVar("streamrt call", default=None)


async def park(signal: Signal) -> None:
    """Wait for a signal from a task. This is always a checkpoint."""
    loop = loops.running()
    await loop.raise_if_cancelled()
    await (loop.pause() if signal.fired else loop.park(signal))


async def in_thread(workers: Workers, function: Callable[[], T]) -> T:
    """Run a function that blocks. If the task is cancelled, it runs on unheeded."""
    refuse_in_capture("await")
    await loops.running().raise_if_cancelled()
    context = Context()  # empty, as a thread's own is, but for the line to name in errors
    context.run(on_behalf_of.set, caller())
    errand = Errand(workers, partial(context.run, function))
    await park(errand)
    return errand.result()


async def opened_device(spec: DeviceLike | None) -> Device:
    """Return the device named, or the current one, opened. Only the first call has to wait."""
    if spec is None:
        spec = chosen_device()
    if devices.needs_back_end(spec):
        spec = await in_thread(chores, partial(devices.device, spec))
    device = devices.device(spec)
    if not device._opened:
        await device.prepare()
    return device


async def finished(stamps: Sequence[Stamp]) -> None:
    """Wait for commands to finish. This is always a checkpoint."""
    loop = loops.running()
    if checkpoint := loop.checkpoint():
        await checkpoint
    for stamp in stamps:
        line = stamp.line
        if not (line.device._lost or stamp.done() or _spin(stamp)):
            with lock:
                signal = line.finished(stamp)
            if not signal.fired:
                with tap.Waiting(stamp):
                    await loop.park(signal)
        line.device._check()


def _spin(stamp: Stamp) -> bool:
    deadline = perf_counter() + _SPIN
    while stamp.ticket is not None and perf_counter() < deadline:
        with lock:
            if stamp.poll():
                return True
    return False


def block_until_finished(stamp: Stamp | None) -> None:
    """Block this thread until a command has finished."""
    refuse_in_capture("synchronize()")
    if stamp is not None:
        call = running_call.get()
        if (
            call
            and call.ticket is None
            and call.line is stamp.line
            and call.position <= stamp.position
        ):
            raise ValueError("a call cannot wait for its own stream, which is waiting for the call")
        with lock:
            signal = stamp.line.finished(stamp)
        if not signal.fired:
            with tap.Waiting(stamp):
                signal.block(loops.interrupt_check())


def conclude(line: Line, position: int) -> None:
    """End a wait for a line to reach a position: that orders later work, and raises failures."""
    with lock:
        line.device._check()
        ordering.observe(line, position)
        line.raise_failure(position)


def query(line: Line, position: int, stamp: Stamp | None) -> bool:
    """Whether a line has reached a position, which `stamp` has unless it is known to be past."""
    with lock:
        line.device._check()
        reached = stamp is None or stamp.poll()
        line.device._check()
        if reached:
            ordering.observe(line, position)
        return reached


async def job_finished(job: Job) -> Failure | None:
    """Wait for one job, and return its own failure."""
    await finished([job.stamp])
    return outcome(job)


def outcome(job: Job) -> Failure | None:
    """End a wait for one job: that orders later work. Return the job's own failure."""
    with lock:
        job.line.device._check()
        ordering.observe(job.line, job.stamp.position)
    return job.failure


async def written(region: Region) -> None:
    """Wait for the writers of a region, and raise if they left it spoiled."""
    refuse_in_capture("await")
    with lock:
        region.device._check()
        stamps = ordering.writers(region)
        failure = spoiler(region) if region.allocation.stains else None
        ready, verdict = True, None
        for stamp in stamps:
            ready = ready and stamp.done()
            if stamp.ticket is None:
                verdict = verdict or _Verdict(region, stamps)
    if not ready:
        try:
            await finished(stamps)
        finally:
            failure = verdict.take() if verdict else failure
    elif checkpoint := loops.running().checkpoint():
        await checkpoint
    with lock:
        for stamp in stamps:
            ordering.observe(stamp.line, stamp.position)
    if failure:
        raise failure.receive()


class _Verdict:
    """What spoils a region at the moment when the last of its writers settles.

    Any later, and commands enqueued after the wait began could change the answer.
    """

    def __init__(self, region: Region, writers: Sequence[Stamp]) -> None:
        self._region = region
        self._failure: Failure | None = None
        self._signals = [stamp.line.settled(stamp) for stamp in writers if stamp.ticket is None]
        for signal in self._signals:
            signal.subscribe(self._judge)

    def _judge(self) -> None:
        self._failure = spoiler(self._region)

    def take(self) -> Failure | None:
        for signal in self._signals:
            signal.unsubscribe(self._judge)
        return self._failure
