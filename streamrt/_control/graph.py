"""The data behind a net: the commands that a capture recorded, and the memory that they keep."""

from collections.abc import Iterable, Sequence
from typing import Any

from streamrt._runtime import leases
from streamrt._runtime.call import Call
from streamrt._runtime.command import Command
from streamrt._runtime.device import Device
from streamrt._runtime.leases import Lease
from streamrt._runtime.regions import Allocation
from streamrt._runtime.signals import lock


class Graph:
    """Commands in the order of their capture. They do not change once it has ended."""

    def __init__(self, unusable: str | None = None) -> None:
        self.commands: list[Command] = []
        self.leases: dict[Allocation, Lease] = {}
        self.temporaries: list[Allocation] = []
        """What the capture allocated, less what has become `unobservable`."""
        self.unobservable: list[Allocation] = []
        """The temporaries that nobody can look at, now or ever. The list only grows."""
        self.unusable = unusable
        """Why the graph cannot be launched, if it cannot."""
        self.cache: dict[object, Any] = {}
        """What others have worked out from the commands, each under a key of its own.

        Such values can lead back to the graph, so a weak mapping elsewhere would never free it.
        """

    def checked_commands(self) -> Sequence[Command]:
        """Return the commands, or raise if the graph cannot be launched."""
        if self.unusable:
            raise ValueError(f"this net {self.unusable}")
        return self.commands

    def version(self) -> int:
        """Bring `unobservable` up to date, and return its length."""
        with lock:
            leases.collect()
            # A single lease is the graph's own.
            self.unobservable += [each for each in self.temporaries if each.leases == 1]
            self.temporaries = [each for each in self.temporaries if each.leases > 1]
            return len(self.unobservable)


def devices_of(commands: Iterable[Command]) -> list[Device]:
    """Return the devices that commands touch, starting with that of the first command."""
    found: dict[Device, None] = {}
    for command in commands:
        if isinstance(command, Call):
            found[command.device] = None
        found.update((region.device, None) for region in (*command.writes, *command.reads))
    return list(found)
