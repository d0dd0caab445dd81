"""Events: points in a stream that other streams and tasks can wait for."""

from typing import TYPE_CHECKING, Self, final

from streamrt._model.site import Site, caller
from streamrt._runtime import tap, waiting
from streamrt._runtime.ambient import line_of, refuse_in_capture
from streamrt._runtime.command import Command
from streamrt._runtime.job import Job
from streamrt._runtime.line import Stamp
from streamrt._runtime.submit import enqueue
from streamrt.backends.protocol import Timestamp

if TYPE_CHECKING:
    from streamrt._runtime.stream import Stream


class Record(Command):
    """Marks a point of a stream, and reads the device's clock there if `timing`."""

    droppable = False

    def __init__(self, site: Site, timing: bool) -> None:
        super().__init__("record", site)
        self.timing = timing
        self.timestamp: Timestamp | None = None

    async def perform(self, job: Job) -> None:
        """Submit the mark."""
        line = job.line
        if self.timing:
            self.timestamp = timestamp = await line.accepted(line.queue.timestamp)
            line.ticket = timestamp.ticket
        else:
            await line.submit(line.queue.record)


class Block(Command):
    """Carries the wait for an event, which was never recorded if `source` is None."""

    droppable = False

    def __init__(self, site: Site, source: Stamp | None) -> None:
        super().__init__("block", site)
        self.source = source


@final
class Event:
    """A point in a stream, as in the CUDA driver API.

    An event that was never recorded counts as complete. Recording again moves the point; blocks
    and waits that came before keep the old one. The first record fixes the event's device.
    """

    def __init__(self, timing: bool = False) -> None:
        self._timing = bool(timing)
        self._stamp: Stamp | None = None
        self._record: Record | None = None
        self._call: Job | None = None
        """The call that the event stands for, until it is recorded elsewhere."""
        self._unusable: str | None = None

    @classmethod
    def _after(cls, job: Job | None) -> "Event":
        """Return an event for the end of a job. There is no job inside a capture."""
        event = cls()
        if job is None:
            event._unusable = "belongs to a captured call; wait for the net's launch instead"
        else:
            event._stamp, event._call = job.stamp, job
        return event

    def _point(self) -> Stamp | None:
        refuse_in_capture("an event")
        if self._unusable:
            raise ValueError(f"this event {self._unusable}")
        return self._stamp

    def _awaited_point(self) -> Stamp | None:
        stamp = self._point()
        if stamp is None and (observer := tap.observer):
            observer.woken(observer.waiting(None))
        return stamp

    def record(self, stream: "Stream | None" = None) -> Self:
        """Move the event to the end of what a stream holds now, and return the event."""
        before, line = self._point(), line_of(stream)
        if before and before.line.device is not line.device:
            raise ValueError(
                f"this event belongs to {before.line.device} and cannot be recorded on "
                f"{line.device}; use one event for each device"
            )
        record = Record(caller(), self._timing)
        self._stamp, self._record, self._call = enqueue(line, record).stamp, record, None
        return self

    def block(self, stream: "Stream | None" = None) -> None:
        """Make what a stream is given from now on wait for the event. The host does not wait."""
        source = self._point()
        enqueue(line_of(stream), Block(caller(), source), [source] if source else [])

    def query(self) -> bool:
        """Return whether all the work before the event has finished."""
        stamp = self._point()
        return stamp is None or waiting.query(stamp.line, stamp.position, stamp)

    async def wait(self) -> None:
        """Wait for the event, and raise its stream's first earlier failure that nobody received.

        The event of a call raises that call's failure instead, every time, and no other.
        """
        stamp, call = self._awaited_point(), self._call
        await waiting.finished([stamp] if stamp else [])
        if stamp:
            _conclude(stamp, call)

    def synchronize(self) -> None:
        """Like `wait`, but block the thread. For code with no event loop."""
        stamp, call = self._awaited_point(), self._call
        if stamp:
            waiting.block_until_finished(stamp)
            _conclude(stamp, call)

    def elapsed(self, since: "Event") -> float:
        """Return the seconds of device time from `since` to this event."""
        if not isinstance(since, Event):
            raise TypeError(f"since must be an Event, not {type(since).__name__}")
        (end, here), (start, there) = self._reading(), since._reading()
        if here.line.device is not there.line.device:
            raise ValueError("the two events are on different devices, whose clocks do not agree")
        return end.since(start)

    def _reading(self) -> tuple[Timestamp, Stamp]:
        stamp = self._point()
        if not self._timing:
            raise ValueError("elapsed() needs events made with Event(timing=True)")
        if stamp is None or self._record is None:
            raise ValueError("elapsed() needs events that were recorded; call record() first")
        if not self.query() or self._record.timestamp is None:
            raise ValueError("elapsed() needs completed events; `await event.wait()` first")
        return self._record.timestamp, stamp

    def destroy(self) -> None:
        """Release the event. Blocks and waits already made still hold. Repeating it is harmless."""
        self._unusable = "was destroyed; make a new Event"
        self._stamp = self._record = self._call = None

    def __repr__(self) -> str:
        stamp = self._stamp
        state = f"on stream {stamp.line.name!r}" if stamp else "not recorded"
        return f"<streamrt.Event {'unusable' if self._unusable else state}>"


def _conclude(stamp: Stamp, call: Job | None) -> None:
    if call is None:
        waiting.conclude(stamp.line, stamp.position)
    elif failure := waiting.outcome(call):
        raise failure.receive()
