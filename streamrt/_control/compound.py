"""Commands made of other commands."""

import copy
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import TYPE_CHECKING, ClassVar, Self

from streamrt._control.edition import Edition
from streamrt._model.site import Site
from streamrt._runtime.call import Call
from streamrt._runtime.command import Command
from streamrt._runtime.device import Device
from streamrt._runtime.failure import Failure
from streamrt._runtime.job import Job, breathe
from streamrt._runtime.regions import Region

if TYPE_CHECKING:
    from streamrt._control.net import Net

_BETWEEN_BREATHS = 8


class Compound(Command):
    """Reads and writes all that its members may. They mark what is spoiled, each for itself."""

    stops_whole: ClassVar[bool] = False
    """Whether it can stop early and still leave a result."""

    def __init__(
        self, name: str, site: Site, nets: Sequence["Net"], reads: Sequence[Region] = ()
    ) -> None:
        members = [command for net in nets for command in net._recorded()]
        super().__init__(
            name,
            site,
            list(dict.fromkeys([*reads, *(region for each in members for region in each.reads)])),
            list(dict.fromkeys(region for each in members for region in each.writes)),
        )
        self.nets = nets
        self.members = members
        inner = [member for member in members if isinstance(member, Compound)]
        inner_loop = any(each.endless for each in inner)
        self.endless = self.stops_whole or inner_loop
        self.has_call = any(member.has_call for member in members)
        self.stop_may_spoil = inner_loop or not self.stops_whole
        self._all_nets: list[Net] = list(dict.fromkeys(chain(nets, *(x._all_nets for x in inner))))
        self._edition: Edition | None = None

    def issued(self, site: Site) -> Self:
        """Return the command as it is to be enqueued now, from a site."""
        self._edition = Edition.current(self._all_nets, self._edition)
        twin = copy.copy(self)
        twin.site = site
        return twin


def edition_of(job: Job) -> Edition:
    """Return the edition of the command that a job was enqueued for."""
    assert isinstance(job.command, Compound)
    assert job.command._edition is not None
    return job.command._edition


class Series(Compound):
    """A net on a stream. Its commands succeed and fail one by one, as if enqueued one by one."""

    def __init__(self, site: Site, net: "Net") -> None:
        super().__init__("net", site, [net])

    async def attempt(self, job: Job) -> Failure | None:
        """Attempt each command, and return the first failure."""
        commands = await edition_of(job).commands()
        return await attempt_all(job, commands[self.nets[0]], keep_going=True)

    def parts(self) -> Sequence[Command]:
        """Return the net's commands."""
        return self.members


async def attempt_all(job: Job, commands: Sequence[Command], keep_going: bool) -> Failure | None:
    """Attempt commands in order, and return the first failure."""
    first = None
    for count, command in enumerate(commands, 1):
        if failure := await command.attempt(job):
            if not keep_going:
                return failure
            job.line.note_failure(job.stamp, failure)
            first = first or failure
        if count % _BETWEEN_BREATHS == 0:
            await breathe()
    return first


def devices_of(commands: Iterable[Command]) -> list[Device]:
    """Return the devices that commands touch, starting with that of the first command."""
    found: dict[Device, None] = {}
    for command in commands:
        if isinstance(command, Call):
            found[command.device] = None
        found.update((region.device, None) for region in (*command.writes, *command.reads))
    return list(found)
