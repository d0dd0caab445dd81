"""Commands made of other commands."""

from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar

from streamrt._model.site import Site
from streamrt._runtime.call import Call
from streamrt._runtime.command import Command
from streamrt._runtime.device import Device
from streamrt._runtime.failure import Failure
from streamrt._runtime.job import Job, breathe
from streamrt._runtime.regions import Region

_BETWEEN_BREATHS = 8


class Compound(Command):
    """Reads and writes all that its members may. They mark what is spoiled, each for itself."""

    stops_whole: ClassVar[bool] = False
    """Whether it can stop early and still leave a result."""

    def __init__(
        self, name: str, site: Site, members: Sequence[Command], reads: Sequence[Region] = ()
    ) -> None:
        super().__init__(
            name,
            site,
            list(dict.fromkeys([*reads, *(region for each in members for region in each.reads)])),
            list(dict.fromkeys(region for each in members for region in each.writes)),
        )
        self.members = members


class Series(Compound):
    """A net on a stream. Its commands succeed and fail one by one, as if enqueued one by one."""

    def __init__(
        self, site: Site, members: Sequence[Command], optimised: Callable[[], Sequence[Command]]
    ) -> None:
        super().__init__("net", site, members)
        self._optimised = optimised

    async def attempt(self, job: Job) -> Failure | None:
        """Attempt each command, and return the first failure."""
        return await attempt_all(job, self._optimised(), keep_going=True)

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
