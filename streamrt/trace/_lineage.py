"""Which commands the data of some others came from."""

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence

from streamrt._model.atlas import Atlas
from streamrt.trace._coverage import Coverage
from streamrt.trace._work import View, Work


class _Write(View):
    """A region and its writer. A loop or a branch may not have been `sure` to write it."""

    __slots__ = ("command", "sure")

    def __init__(self, view: View, command: int, sure: bool) -> None:
        super().__init__(view.allocation, view.address, view.layout)
        self.command = command
        self.sure = sure


class Lineage:
    """Takes commands in order, and keeps a few integers for each."""

    def __init__(self) -> None:
        self._writes: defaultdict[int, Atlas[_Write]] = defaultdict(Atlas)
        self._ids, self._ends, self._sources = array("q"), array("q"), array("q")

    def writers(self, view: View) -> list[int]:
        """Return the commands whose results a region holds now."""
        atlas = self._writes.get(view.allocation)
        writes = atlas.overlapping(view) if atlas else []
        if len(writes) < 2:
            return [write.command for write in writes]
        found, hidden = [], Coverage()
        for write in sorted(writes, key=lambda write: -write.command):
            showing, wanted = hidden.gaps(write), hidden.gaps(view)
            if wanted is None:
                break
            if showing and showing & wanted:
                found.append(write.command)
            if write.sure:
                hidden.add(write)
        return found

    def add(self, command: int, work: Work[View], went_round: bool, also: Iterable[int]) -> None:
        """Append a command, which needs the writers of its inputs and `also` some others."""
        needs, sure = work.flow
        if went_round and work.kind == "while":
            members: Sequence[Work[View]] = [each for net in work.nets for each in net]
            sure = Work(work.op, "net", work.site, (), (), nets=[members]).flow[1]
        self._sources.extend({*also, *(each for view in needs for each in self.writers(view))})
        self._ids.append(command)
        self._ends.append(len(self._sources))
        if work.nets:
            for view in work.writes:
                self._writes[view.allocation].add(_Write(view, command, False))
        for view in sure:
            self.wrote(command, view)

    def wrote(self, command: int, view: View) -> None:
        """Note that a command has written all of a region."""
        atlas = self._writes[view.allocation]
        for old in atlas.overlapping(view):
            if view.covers(old):
                atlas.remove(old)
        atlas.add(_Write(view, command, True))

    def free(self, allocation: int) -> None:
        """Forget an allocation."""
        self._writes.pop(allocation, None)

    def closure(self, commands: Iterable[int]) -> set[int]:
        """Return commands and all that they need."""
        todo, found = list(commands), set[int]()
        while todo:
            command = todo.pop()
            place = bisect_left(self._ids, command)
            if command not in found and self._ids[place : place + 1].tolist() == [command]:
                found.add(command)
                todo += self._sources[self._ends[place - 1] if place else 0 : self._ends[place]]
        return found
