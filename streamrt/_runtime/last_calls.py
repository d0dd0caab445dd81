"""Letting the calls that are enqueued finish as the program exits, and naming those that do not."""

import sys
import time
from collections.abc import Iterable, Iterator
from math import inf

from streamrt._runtime.callers import running_calls
from streamrt._runtime.job import Job
from streamrt._runtime.line import Line, Stamp
from streamrt._runtime.signals import lock
from streamrt._support import log

PATIENCE = 10.0
"""Seconds that the exit waits for calls, in all."""

_GLANCE = 0.25
"""Seconds for which a loop or a gate in front of a call may turn out to be nearly over."""

_MOST_NAMED = 20

_waited = 0.0


def finish(lines: Iterable[Line]) -> None:
    """Wait for the calls that can finish, unless Ctrl-C ended the program. `lines` is read anew."""
    global _waited
    if _was_interrupted():
        return
    began, before = time.monotonic(), _waited
    while _waited < PATIENCE:
        seconds = _waited - before
        with lock:
            if not any(seconds < _GLANCE or not held for _, held in _calls(lines)):
                return
        time.sleep(min(0.002 + seconds / 20, 0.05))
        _waited = before + time.monotonic() - began


def _was_interrupted() -> bool:
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(KeyboardInterrupt) is not None
    return isinstance(error, KeyboardInterrupt)


def _calls(lines: Iterable[Line]) -> Iterator[tuple[Job, bool]]:
    """Yield each unfinished call, and whether something stands before it that may never end."""
    running = {call.job for call in running_calls()}
    held_from: dict[Line, float] = {}
    jobs = [job for line in lines for job in line.backlog]
    for job in sorted(jobs, key=lambda job: job.stamp.position):
        held = (
            job.line in held_from
            or job.command.endless
            or any(held_from.get(wait.line, inf) <= wait.position for wait in job.waits)
        )
        if held:
            held_from.setdefault(job.line, job.stamp.position)
        if job.command.has_call and (job in running or not job.abandoned):
            yield job, held


def unfinished(lines: Iterable[Line]) -> list[Stamp]:
    """Return the calls that have not finished, oldest first."""
    with lock:
        return [job.stamp for job, _ in _calls(lines)]


def report(lines: Iterable[Line]) -> None:
    """Name the calls that are about to be dropped."""
    if dropped := unfinished(lines):
        log.warning(
            "the program exits with calls that have not finished",
            count=len(dropped),
            calls=[str(stamp) for stamp in dropped[:_MOST_NAMED]],
        )
