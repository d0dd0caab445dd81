"""The current device, streams and capture, which belong to the task and not to the thread."""

import sys
from typing import TYPE_CHECKING, final

from streamrt._model.errors import CaptureError
from streamrt._runtime import device as devices
from streamrt._runtime.device import Device, DeviceLike
from streamrt._runtime.line import Line
from streamrt._runtime.scopes import Entries, Scope, current
from streamrt._runtime.submit import Recorder

if TYPE_CHECKING:
    from streamrt._runtime.stream import Stream


def chosen_device() -> Device | None:
    """Return the device that a block has made current, if one has."""
    return current().device


def current_device() -> Device:
    """Return this task's device, where new tensors and streams go unless told otherwise."""
    return chosen_device() or devices.device()


def resolve_device(device: DeviceLike | None) -> Device:
    """Return the device named, or the current one, opened."""
    return (current_device() if device is None else devices.device(device))._open()


def current_stream(device: DeviceLike | None = None) -> "Stream":
    """Return this task's stream on a device: the one it chose if still open, else the default."""
    device = resolve_device(device)
    stream = current().streams.get(device)
    return device.default_stream if stream is None or stream._line.closed else stream


def target_for(device: Device, stream: "Stream | None") -> Line | Recorder:
    """Return where a command for an open device goes: this task's capture, or a stream's line."""
    ambient = current()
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
    found = current().recorder
    return found if found is not None and found.accepts() else None


def refuse_in_capture(what: str) -> None:
    """Raise if this task has a capture open."""
    found = current().recorder
    if found is not None and found.accepts():
        raise CaptureError(
            f"{what} cannot be used inside capture(), where nothing runs yet; "
            "move it before or after the block"
        )


class _Guard:
    def __init__(self) -> None:
        self._entries = Entries()

    def __exit__(self, kind: type[BaseException] | None = None, *details: object) -> None:
        self._entries.end(sys._getframe(1), kind)


@final
class DeviceGuard(_Guard):
    """Makes a device current in a `with` block. With None, it does nothing."""

    def __init__(self, device: DeviceLike | None) -> None:
        super().__init__()
        self._device = None if device is None else devices.device(device)

    def __enter__(self) -> Device | None:
        if self._device is not None:
            self._entries.add(Scope(self._device), sys._getframe(1))
        return self._device


@final
class StreamGuard(_Guard):
    """Makes a stream and its device current in a `with` block. With None, it does nothing."""

    def __init__(self, stream: "Stream | None") -> None:
        super().__init__()
        if stream is not None:
            line_of(stream)
        self._stream = stream

    def __enter__(self) -> "Stream | None":
        if self._stream is not None:
            device = line_of(self._stream).device
            self._entries.add(Scope(device, self._stream), sys._getframe(1))
        return self._stream
