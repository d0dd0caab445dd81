"""What went wrong with a run or with its recording, whatever a tool goes on to look for."""

from dataclasses import dataclass
from typing import Literal

from streamrt.trace._reading.loaded import mention
from streamrt.trace._reading.reader import Reader
from streamrt.trace._reading.text import counted


@dataclass(frozen=True)
class Problem:
    """A reason why a trace is not clean. `what` may have several lines."""

    kind: Literal["lost", "failed", "crashed", "interrupted", "dropped", "cut", "uncompared"]
    what: str


def problems(reader: Reader) -> list[Problem]:
    """Return the problems of a trace that has been read to its end, causes before effects.

    Failures that the program received are none, nor is work that it cancelled or did not await.
    """
    found = [Problem("lost", error) for error in reader.lost.values()]
    if (end := reader.end) is None:
        what = "The recording has no end: the process was killed or still runs, or the file is cut."
        if not reader.commands_read:
            what += " It holds no command."
        return [*found, Problem("cut", what)]
    for number in end.unheard:
        error = reader.errors.get(number, "The size cap has dropped its message.")
        found.append(Problem("failed", f"#{number} failed, and nobody awaited it:\n  {error}"))
    if end.error:
        found.append(Problem("crashed", f"The program ended with {end.error}"))
    awaited = reader.last_awaited
    if end.interrupted and (awaited in reader.unfinished or reader.was_cut_short(awaited)):
        what = f"Ctrl-C or a cancel came while the program waited for #{awaited}, which may hang."
        found.append(Problem("interrupted", what))
    if calls := [reader.unfinished[each] for each in end.dropped if each in reader.unfinished]:
        what = f"The exit dropped {counted(len(calls), 'call')}, from {mention(reader, calls[0])}."
        found.append(Problem("dropped", what))
    return found
