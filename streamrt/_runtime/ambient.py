"""The current device, streams and capture, which belong to the task and not to the thread.

They are an immutable chain in one context variable. Entering a guard adds a link, and leaving
takes that link out, so a guard object holds no state and any number of tasks can share one.
"""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, final

from streamrt._model.errors import CaptureError
from streamrt._runtime import device as devices
from streamrt._runtime.device import Device, DeviceLike
from streamrt._runtime.line import Line
from streamrt._runtime.submit import Recorder

if TYPE_CHECKING:
    from streamrt._runtime.stream import Stream


@dataclass(frozen=True, slots=True)
class Ambient:
    """What is current, and the link that made it so."""

    device: Device | None = None
    streams: "dict[Device, Stream]" = field(default_factory=dict)
    recorder: Recorder | None = None
    outer: "Ambient | None" = None
    owner: object = None
    change: "Device | Stream | Recorder | None" = None


_ambient: ContextVar[Ambient] = ContextVar("streamrt", default=Ambient())  # noqa: B039


def enter(owner: object, change: "Device | Stream | Recorder") -> None:
    """Make a device, a stream or a capture current."""
    from streamrt._runtime.stream import Stream

    outer = _ambient.get()
    device, streams, recorder = outer.device, outer.streams, outer.recorder
    if isinstance(change, Device):
        device = change
    elif isinstance(change, Stream):
        device, streams = change.device, {**streams, change.device: change}
    else:
        recorder = change
    _ambient.set(Ambient(device, streams, recorder, outer, owner, change))


def leave(owner: object) -> None:
    """Undo this task's latest `enter` by an owner, if it made one.

    It has made none when, for one, it is closing an async generator that another task started.
    """
    link, inner = _ambient.get(), []
    while link.outer is not None and link.owner is not owner:
        inner.append(link)
        link = link.outer
    if link.outer is not None:
        _ambient.set(link.outer)
        for kept in reversed(inner):
            assert kept.change is not None
            enter(kept.owner, kept.change)


def chosen_device() -> Device | None:
    """Return the device that a block has made current, if one has."""
    return _ambient.get().device


def current_device() -> Device:
    """Return this task's device, where new tensors and streams go unless told otherwise."""
    return chosen_device() or devices.device()


def resolve_device(device: DeviceLike | None) -> Device:
    """Return the device named, or the current one, opened."""
    return (current_device() if device is None else devices.device(device))._open()


def current_stream(device: DeviceLike | None = None) -> "Stream":
    """Return this task's stream on a device: the one it chose if still open, else the default."""
    device = resolve_device(device)
    stream = _ambient.get().streams.get(device)
    return device.default_stream if stream is None or stream._line.closed else stream


def target_for(device: Device, stream: "Stream | None") -> Line | Recorder:
    """Return where a command for an open device goes: this task's capture, or a stream's line."""
    ambient = _ambient.get()
    if ambient.recorder is not None and ambient.recorder.accepts():
        if stream is not None:
            raise CaptureError("stream= cannot be used inside capture(); pass it to launch()")
        return ambient.recorder
    if stream is None:
        stream = ambient.streams.get(device)
        return device._default_line if stream is None or stream._line.closed else stream._line
    line = line_of(stream)
    if line.device is not device:
        raise ValueError(
            f"stream {line.name!r} is on {line.device}, but this work is on {device}; "
            "use a stream of that device, or move the tensors with .to()"
        )
    return line


def line_of(stream: "Stream | None") -> Line:
    """Return the line of an open stream, or of the current one."""
    line = getattr(current_stream() if stream is None else stream, "_line", None)
    if not isinstance(line, Line):
        raise TypeError(f"expected a streamrt.Stream, not {type(stream).__name__}")
    if line.closed:
        raise ValueError(f"stream {line.name!r} is closed; make a new Stream")
    return line


def recorder() -> Recorder | None:
    """Return the capture that this task has open."""
    found = _ambient.get().recorder
    return found if found is not None and found.accepts() else None


def refuse_in_capture(what: str) -> None:
    """Raise if this task has a capture open."""
    found = _ambient.get().recorder
    if found is not None and found.accepts():
        raise CaptureError(
            f"{what} cannot be used inside capture(), where nothing runs yet; "
            "move it before or after the block"
        )


@final
class DeviceGuard:
    """Makes a device current in a `with` block. With None, it does nothing."""

    def __init__(self, device: DeviceLike | None) -> None:
        self._device = None if device is None else devices.device(device)

    def __enter__(self) -> Device | None:
        if self._device is not None:
            enter(self, self._device)
        return self._device

    def __exit__(self, *exc_info: object) -> None:
        leave(self)


@final
class StreamGuard:
    """Makes a stream and its device current in a `with` block. With None, it does nothing."""

    def __init__(self, stream: "Stream | None") -> None:
        if stream is not None:
            line_of(stream)
        self._stream = stream

    def __enter__(self) -> "Stream | None":
        if self._stream is not None:
            line_of(self._stream)
            enter(self, self._stream)
        return self._stream

    def __exit__(self, *exc_info: object) -> None:
        leave(self)
