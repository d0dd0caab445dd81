"""Keeping exported GPU memory for the work that its consumer has enqueued.

Each wait has a list of its own that holds the lease, so the lease ends with the last of them.
"""

from contextlib import suppress
from functools import partial
from typing import cast

from streamrt._interop.backend import processor_of
from streamrt._model.errors import StreamrtError
from streamrt._runtime import janitor
from streamrt._runtime.leases import Lease
from streamrt._runtime.line import Stamp
from streamrt._runtime.memory import when_finished
from streamrt._runtime.signals import lock
from streamrt.backends.protocol import SharedQueue, Watch

OUR_STREAM = 0
"""Stands for a stream that takes foreign work only inside blocks. DLPack has no use for 0."""

_foreign_work: set[Stamp] = set()


def note_foreign_work(stamp: Stamp) -> None:
    """Note, until it has finished, a command in which another library has the use of a line."""
    if stamp.line.device.type == "cuda":
        _foreign_work.add(stamp)
        stamp.line.finished(stamp).subscribe(partial(_foreign_work.remove, stamp))


def keep(lease: Lease, consumer: int) -> None:
    """Hold a lease for the work so far on a consumer's stream, and for foreign work on ours.

    An array can be handed on to any task, whose blocks then use it without listing it.
    """
    device = lease.allocation.device
    with lock:
        if device._lost:
            return
        for stamp in [each for each in _foreign_work if each.line.device is device]:
            _keep_for(stamp, [lease])
    if consumer != OUR_STREAM:
        processor_of(device).after_consumer(consumer, [lease].clear)


def _keep_for(stamp: Stamp, kept: list[Lease]) -> None:
    line = stamp.line
    with lock:
        if stamp.ticket is not None or line.device._lost:
            when_finished([stamp], kept.clear)
            return
        # The block is still open, and may stay so for the life of the program.
        try:
            watch = processor_of(line.device).watch_stream(cast("SharedQueue", line.queue).handle())
        except (ValueError, StreamrtError):  # such as while the stream is capturing a graph
            janitor.later(partial(_keep_for, stamp, kept))
        else:
            watch.start(partial(_conclude, watch, stamp, kept))


def _conclude(watch: Watch, stamp: Stamp, kept: list[Lease]) -> None:
    with suppress(StreamrtError):
        if watch.result():
            kept.clear()
    if kept:
        janitor.later(partial(_keep_for, stamp, kept))
