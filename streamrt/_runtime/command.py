"""Commands: all that a stream does, each with the regions that it reads and writes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from streamrt._model.errors import StreamrtError
from streamrt._model.site import Site
from streamrt._runtime.failure import FailedError, Failure
from streamrt._runtime.plan import Plan
from streamrt._runtime.regions import Region
from streamrt._runtime.stains import cleanse, spoil, spoiler

if TYPE_CHECKING:
    from streamrt._runtime.job import Job


class Command:
    """One step of a stream. The base does nothing but stand in the order."""

    droppable = True
    """Whether abandoning the stream skips it."""
    endless = False
    """Whether it may last until the program ends it, as a loop or a gate may."""
    has_call = False
    """Whether it runs a function of the program's, which the exit should therefore wait for."""

    def __init__(
        self, name: str, site: Site, reads: Sequence[Region] = (), writes: Sequence[Region] = ()
    ) -> None:
        self.name = name
        self.site = site
        self.reads = reads
        self.writes = writes

    async def perform(self, job: "Job") -> None:
        """Submit the work, or do it. This runs under the lock, so it awaits whatever is slow."""

    async def attempt(self, job: "Job") -> Failure | None:
        """Perform the command unless its inputs are spoiled, and mark its outputs to match."""
        failure = spoiler(*self.reads) or await self.guarded(job)
        if failure:
            spoil(self.writes, failure)
        else:
            cleanse(self.writes)
            if job.watch:
                job.watch.wrote(self.writes)
        return failure

    async def guarded(self, job: "Job") -> Failure | None:
        """Perform the command unless it was abandoned, and return how it failed."""
        try:
            if self.droppable:
                job.check(self)
            await self.perform(job)
        except FailedError as error:
            return error.failure
        except StreamrtError as error:  # its message says all, and its frames hold tensors
            return Failure.raised(self.name, self.site, error.with_traceback(None))
        except Exception as error:
            return Failure.raised(self.name, self.site, error)
        return None

    def arguments(self) -> Sequence[object]:
        """Return what the program's function is given, if the command runs one."""
        return ()

    def parts(self) -> Sequence["Command"]:
        """Return what a capture records for this command."""
        return (self,)


class Arrival(Command):
    """Stands in the order for an upload whose bytes are in place already."""

    droppable = False


class Launch(Command):
    """One kernel. `reads` and `writes` are its tensor operands, in the order of their words."""

    def __init__(
        self,
        plan: Plan,
        words: Sequence[int],
        reads: Sequence[Region],
        writes: Sequence[Region],
        site: Site,
    ) -> None:
        super().__init__(plan.name, site, reads, writes)
        self.plan = plan
        self.words = words

    async def perform(self, job: "Job") -> None:
        """Submit the kernel."""
        lane = await job.on(self.plan.device)
        if not (self.plan.kernel or await self.plan.loaded(job.stopping)):
            job.check(self)  # A loop that stops in good order still needs it, to end its round.
        await lane.launch(self.plan, self.words)


class Batch(Command):
    """The launches of one operator that needs several, enqueued whole or not at all."""

    def __init__(self, name: str, site: Site, launches: Sequence[Launch]) -> None:
        writes = dict.fromkeys(region for launch in launches for region in launch.writes)
        reads = dict.fromkeys(region for launch in launches for region in launch.reads)
        super().__init__(name, site, list(reads), list(writes))
        self._launches = launches

    async def perform(self, job: "Job") -> None:
        """Submit the kernels."""
        for launch in self._launches:
            await launch.perform(job)

    def parts(self) -> Sequence[Command]:
        """Return the launches."""
        return self._launches
