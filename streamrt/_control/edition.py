"""The nets of a launch, as they may be fused given what the program could see when it enqueued.

That moment is the one that counts. A tensor dropped later may still have readers in the backlog.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

from streamrt._runtime.command import Command
from streamrt._runtime.signals import offload
from streamrt._support.threads import compilers

if TYPE_CHECKING:
    from streamrt._control.lowering import Lowered
    from streamrt._control.net import Net

T = TypeVar("T")

_FEW_COMMANDS = 32


class Edition:
    """Fused commands and device programs, each worked out when a job first needs it."""

    def __init__(self, versions: "dict[Net, int]") -> None:
        self.versions = versions
        self.lowered: dict[object, Lowered] = {}
        self._large = sum(map(len, versions)) > _FEW_COMMANDS
        self._commands: dict[Net, Sequence[Command]] = {}

    @classmethod
    def current(cls, nets: "Iterable[Net]", last: "Edition | None") -> "Edition":
        """Return the edition for a launch made now, which is the last one if nothing changed."""
        versions = {net: net._version() for net in nets}
        return last if last and last.versions == versions else cls(versions)

    async def commands(self) -> "dict[Net, Sequence[Command]]":
        """From a backlog job, return each net's fused commands."""
        if not self._commands:
            self._commands = await self.work_out(
                lambda: {net: net._fused(version) for net, version in self.versions.items()}
            )
        return self._commands

    async def work_out(self, function: Callable[[], T]) -> T:
        """From a backlog job, make a pass over the commands, off the loop if they are many."""
        return await offload(compilers, function) if self._large else function()
