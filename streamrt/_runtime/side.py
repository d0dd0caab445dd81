"""The queues on which a device does work that belongs to none of the program's streams.

They are few, because a GPU's streams share a small number of hardware queues, and a stream that
waits holds up the others on its own.
"""

from collections import Counter
from typing import TYPE_CHECKING

from streamrt._runtime.line import Line
from streamrt.backends.protocol import Queue

if TYPE_CHECKING:
    from streamrt._runtime.device import Device

_EAGER_DOWNLOADS = 2
"""Downloads that may wait for their data on the device, which saves a trip to the host."""

_IMPORTS = 4


class _Group:
    """Up to `size` queues, each of which may carry several lines."""

    def __init__(self, device: "Device", use: str, size: int) -> None:
        self._device = device
        self._name = f"{device} {use}"
        self._size = size
        self._lines: Counter[Queue] = Counter()

    def has_room(self) -> bool:
        """Whether the next line gets a queue to itself."""
        return len(self._lines) < self._size or not all(self._lines.values())

    def line(self) -> Line:
        """Return a new line on the least used queue."""
        lines = self._lines
        if len(lines) < self._size and all(lines.values()):
            lines[self._device._processor.create_queue(0)] = 0
        line = Line(self._device, min(lines, key=lines.__getitem__), self._name, "auto", True)
        lines[line.queue] += 1
        line.lender = self._take_back
        return line

    def _take_back(self, queue: Queue) -> None:
        self._lines[queue] -= 1


class SideQueues:
    """Makes the internal lines of a device, each for one command. Use it under the lock."""

    def __init__(self, device: "Device") -> None:
        self._uploads = _Group(device, "transfer", 1)
        self._downloads = _Group(device, "transfer", 1)
        self._eager_downloads = _Group(device, "transfer", _EAGER_DOWNLOADS)
        self._imports = _Group(device, "import", _IMPORTS)

    def for_upload(self) -> Line:
        """Return a line for an upload into new memory, which has nothing to wait for."""
        return self._uploads.line()

    def for_download(self) -> Line:
        """Return a line that waits for nothing but its own data."""
        if self._eager_downloads.has_room():
            return self._eager_downloads.line()
        line = self._downloads.line()
        line.waits_on_host = True
        return line

    def for_import(self) -> Line:
        """Return a line whose queue another library will make wait for its work."""
        return self._imports.line()
