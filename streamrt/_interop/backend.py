"""The optional part of the back-end protocol, for a device that other libraries can use too."""

from typing import cast

from streamrt._runtime.device import Device
from streamrt._runtime.line import Line
from streamrt.backends.protocol import SharedQueue, Sharing


def processor_of(device: Device) -> Sharing:
    """Return the processor of an open CUDA device."""
    return cast("Sharing", device._processor)


def handle_of(line: Line) -> int | None:
    """Return the driver's handle of a line's stream, or None if it is not on a CUDA device."""
    return cast("SharedQueue", line.queue).handle() if line.device.type == "cuda" else None


async def fence(line: Line) -> None:
    """From a backlog job, make the line's ticket cover all that anyone has put on its queue."""
    if line.device.type == "cuda":
        await line.submit(cast("SharedQueue", line.queue).fence)
    else:
        await line.drain()
