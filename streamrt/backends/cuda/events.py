"""Recycled CUDA events, and the device's clock. All of it runs inside `Context.attempt`."""

from dataclasses import dataclass

from streamrt.backends.cuda.driver import Handle, call, cu

_EPOCH = 1.0
"""The driver gives intervals as float32, which keeps a microsecond for only some seconds."""


@dataclass(slots=True)
class CudaTimestamp:
    """A reading of the device's clock. It is filled in when its ticket is seen to complete."""

    ticket: int
    seconds: float = float("nan")

    def since(self, earlier: object) -> float:
        """Return the seconds after another timestamp of this device. Makes no driver call."""
        assert isinstance(earlier, CudaTimestamp)
        return self.seconds - earlier.seconds


class Events:
    """One context's spare events. There are never more than were once pending together."""

    def __init__(self) -> None:
        self._spare: dict[bool, list[Handle]] = {False: [], True: []}
        self._origin: Handle | None = None
        self._origin_seconds = 0.0

    def record(self, stream: Handle, *, timed: bool) -> Handle:
        """Return an event that completes with the stream's work so far."""
        if spare := self._spare[timed]:
            event = spare.pop()
        else:
            flags = 0 if timed else int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            event = call(cu.cuEventCreate, flags)
        call(cu.cuEventRecord, event, stream)
        return event

    def retire(self, event: Handle, timestamp: CudaTimestamp | None) -> None:
        """Take back a completed event. Streams that were told to wait for it are not affected."""
        if timestamp is None:
            self._spare[False].append(event)
            return
        if self._origin is None:
            self._origin, timestamp.seconds = event, 0.0
            return
        elapsed = call(cu.cuEventElapsedTime, self._origin, event) / 1000
        timestamp.seconds = self._origin_seconds + elapsed
        if abs(elapsed) > _EPOCH:
            event, self._origin, self._origin_seconds = self._origin, event, timestamp.seconds
        self._spare[True].append(event)
