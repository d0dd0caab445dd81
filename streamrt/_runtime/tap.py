"""Where a recorder listens to the runtime. With nobody listening, a hook is one comparison.

All calls are made under the runtime's lock, except those for waits. None may raise.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from streamrt._model.site import Site

if TYPE_CHECKING:
    from streamrt._runtime.failure import Failure
    from streamrt._runtime.job import Job
    from streamrt._runtime.line import Line, Stamp
    from streamrt._runtime.plan import Plan
    from streamrt._runtime.regions import Allocation, Region


class Watch(Protocol):
    """An observer's hold on one job."""

    async def attempt(self, job: "Job") -> "Failure | None":
        """Attempt the job's command, whose waits have been submitted."""

    def wrote(self, regions: Sequence["Region"]) -> None:
        """Note that regions were really written, which a loop's or a net's need not be."""

    def made(self, regions: Sequence["Region"]) -> None:
        """Note results that were not known at the enqueue, such as those of `torch.call`."""

    def looped(self, rounds: int, outermost: bool, stopped: bool = False) -> None:
        """Note more rounds of the job's own loop, or of one inside it."""


class Observer(Protocol):
    """Hears of all that streams are given, and of all that the host learns about them."""

    def launching(self, line: "Line") -> bool:
        """Get ready for a launch that needs no job, or return False to ask for one."""

    def launched(
        self,
        stamp: "Stamp",
        plan: "Plan | None",
        reads: Sequence["Region"],
        writes: Sequence["Region"],
    ) -> None:
        """Note that launch. With no plan, it is an upload that left the device nothing to do."""

    def enqueued(self, job: "Job", asked: int) -> Watch:
        """Note a job. The program asked for the first `asked` of its waits."""

    def reading(self, region: "Region", site: Site) -> bool:
        """Note that the host copies a finished region, or return False to ask for a download."""

    def observed(self, line: "Line", position: int, by_program: bool) -> None:
        """Note that the program, or only the runtime, knows a line to have reached a position."""

    def waiting(self, stamp: "Stamp | None") -> int:
        """Note that the host waits for a command or an unrecorded event, and number the wait."""

    def woken(self, wait: int) -> None:
        """Note the end of a wait."""

    def received(self, failure: "Failure") -> None:
        """Note that the program knows of a failure."""

    def returned(self, allocation: "Allocation") -> None:
        """Note the end of a lease that is not the last, such as that of an exported array."""

    def freed(self, whole: "Region") -> None:
        """Note that an allocation's last lease has ended."""


observer: Observer | None = None


class Waiting:
    """Marks a `with` block as a wait on the host."""

    __slots__ = ("_number", "_observer")

    def __init__(self, stamp: "Stamp | None") -> None:
        self._observer = observer
        self._number = observer.waiting(stamp) if observer else 0

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exc_info: object) -> None:
        if self._observer:
            self._observer.woken(self._number)
