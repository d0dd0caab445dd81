"""What a check reports."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from streamrt.trace._reading.loaded import Mention
from streamrt.trace._reading.problems import Problem

Access: TypeAlias = Literal["reads", "writes"]


@dataclass
class Race:
    """Two source lines that touch the same memory in no order, and the first commands to do so.

    `count` is how many commands from the second line race with one from the first.
    """

    first: Mention
    first_access: Access
    second: Mention
    second_access: Access
    memory: str
    fix: str
    count: int = 1


@dataclass
class UnrecordedWait:
    """A wait for an event that had not been recorded. `stream` is None for a wait on the host."""

    source: str
    stream: str | None
    task: str
    count: int = 1


@dataclass(frozen=True)
class CheckReport:
    """What `check` found. It is `complete` unless it stopped listing at 10,000 races.

    `closed` is false if the recording was killed or cut, and `capped` true if its start is gone.
    A `sliced` trace has no races with other requests.
    """

    commands: int
    races: list[Race]
    unrecorded: list[UnrecordedWait]
    unfinished: int
    closed: bool
    capped: bool
    complete: bool
    sliced: bool
    problems: list[Problem]

    @property
    def clean(self) -> bool:
        """Whether there is no finding."""
        return not (self.races or self.unrecorded or self.problems)
