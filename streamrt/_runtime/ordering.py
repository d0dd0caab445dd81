"""Happens-before between commands, and the hazards that it leaves open.

Each line keeps the waits made on it as edges to other lines' stamps. Searching them takes the
place of vector clocks, whose every merge would cost as much as there are streams. Only a strict
stream ever searches: an automatic one just adds its wait, which is free if already implied.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from streamrt._model.atlas import Atlas
from streamrt._model.errors import RaceError
from streamrt._model.site import describe
from streamrt._runtime import tap
from streamrt._runtime.regions import Allocation, Region
from streamrt._runtime.stains import spoiler

if TYPE_CHECKING:
    from streamrt._runtime.command import Command
    from streamrt._runtime.line import Line, Stamp

# A program that never awaits would make the history grow for ever. Past these sizes, the oldest
# finished entries go: a strict stream may then miss a race with them, which can no longer do harm.
_MAX_EDGES = 4096
_MAX_DEPTH = 1024
_MAX_ACCESSES = 64
_MAX_VIEWS = 16384

_MANY_NEIGHBOURS = 16
_MAX_PREFIXES = 4096


def observe(line: "Line", position: int, by_program: bool = True) -> None:
    """Note that the program has seen a line reach a position, and so all that this waited for."""
    if tap.observer:
        tap.observer.observed(line, position, by_program)
    if not line.edges:
        line.observed = max(line.observed, position)
        return
    todo = [(line, position)]
    while todo:
        line, position = todo.pop()
        if position > line.observed:
            line.observed = position
            edges = line.edges
            while edges and edges[0][0] <= position:
                source = edges.popleft()[1]
                todo.append((source.line, source.position))


def add_edge(stamp: "Stamp", source: "Stamp") -> None:
    """Note that a command waits for another."""
    line = stamp.line
    if _plainly_ordered(line, source):
        return
    if len(line.after) >= _MAX_EDGES:
        line.after.clear()
    line.after[source.line] = source.position
    line.edges.append((stamp.position, source))
    if source.line.born < line.born:
        line.depth = max(line.depth, source.line.depth + 1)
    while len(line.edges) > _MAX_EDGES and line.edges[0][1].done():
        oldest = line.edges.popleft()[1]
        observe(oldest.line, oldest.position, by_program=False)


def retire(line: "Line") -> None:
    """Drop what a closed and finished line no longer needs."""
    line.after.clear()
    if line.depth > _MAX_DEPTH:  # each line of a chain would keep the one before it
        line.depth = 0
        for _, source in list(line.edges):
            observe(source.line, source.position, by_program=False)
        line.edges.clear()


def writers(region: Region) -> list["Stamp"]:
    """Return, for each line, the last command that wrote any of a region."""
    if region is region.allocation.whole and region.allocation.atlas is None:
        return list(region.writes.values())
    latest: dict[Line, Stamp] = {}
    for neighbour in region.neighbours():
        for stamp in neighbour.writes.values():
            _keep_latest(latest, stamp)
    return list(latest.values())


def users(region: Region) -> list["Stamp"]:
    """Return, for each line, the last command that touched any of a region."""
    latest: dict[Line, Stamp] = {}
    for stamp in _conflicts(region.neighbours(), writing=True):
        _keep_latest(latest, stamp)
    return list(latest.values())


def missing_waits(line: "Line", command: "Command") -> list["Stamp"]:
    """Return what a command must wait for, by its line's mode, or raise RaceError."""
    if line.ordering == "manual":
        return []
    latest: dict[Line, Stamp] = {}
    for region, writing in _accesses(command):
        if (region.may_write if writing else region.may_read) is line:
            continue
        for stamp in _conflicts(_rivals(line, region, writing), writing):
            if _plainly_ordered(line, stamp):
                continue
            # A download whose wait was cancelled is not the program's to order.
            if line.ordering == "auto" or stamp.line.internal:
                _keep_latest(latest, stamp)
            elif not _reaches(line, stamp):
                raise RaceError(_race_message(line, command, region, writing, stamp))
    return list(latest.values())


def claim(line: "Line", region: Region, writing: bool) -> bool:
    """Let a line use a region without checks from now on, if nothing stands in the way."""
    if spoiler(region) or _untidy(region.allocation):
        return False
    neighbours = _rivals(line, region, writing)
    conflicts = () if line.ordering == "manual" else _conflicts(neighbours, writing)
    if not all(_plainly_ordered(line, stamp) for stamp in conflicts):
        return False
    _grant(line, region, writing, neighbours)
    return True


def commit(stamp: "Stamp", command: "Command") -> None:
    """Enter a command, whose waits have been added, in the history of its regions."""
    line = stamp.line
    for region, writing in _accesses(command):
        if (region.may_write if writing else region.may_read) is not line:
            if _untidy(region.allocation):
                _forget_old_views(region.allocation)
            neighbours = _rivals(line, region, writing)
            if writing:
                _supersede(line, region, neighbours)
            _grant(line, region, writing, neighbours)
            if spoiler(region):
                region.may_read = region.may_write = None
        (region.writes if writing else region.reads)[line] = stamp


def _rivals(line: "Line", region: Region, writing: bool) -> list[Region]:
    """Return the regions whose history a line has to look at before it touches a region."""
    atlas = region.allocation.atlas
    if atlas is not None:
        if atlas.claimant is line:
            return []
        if not writing and (prefix := _prefix(line, region)) and (rest := region.beyond(prefix)):
            return atlas.overlapping(rest)
    return region.neighbours()


def _prefix(line: "Line", region: Region) -> Region | None:
    """Return a view with the same origin that a line has read, and that nobody has written since.

    A reader of a growing prefix, as of a cache that another stream appends to, then looks only at
    what has been added.
    """
    prefixes = region.allocation.prefixes
    found = prefixes and prefixes.get((line.born, region.address, region.layout.strides))
    return found[0] if found and found[0].version == found[1] else None


def _note_prefix(line: "Line", region: Region, crowded: bool) -> None:
    """Let a read take the place of that of its prefix: whoever waits for that waits for this."""
    allocation, prefix = region.allocation, _prefix(line, region)
    grown = prefix is not None and region.beyond(prefix) is not None
    if prefix and grown and line in prefix.reads:
        region.reads.setdefault(line, prefix.reads[line])  # until the command has its own stamp
        del prefix.reads[line]
        if not (prefix.reads or prefix.writes):
            prefix.delist()
        elif prefix.may_read is line:
            prefix.may_read = prefix.may_write = None
    if grown or crowded:
        if allocation.prefixes is None or len(allocation.prefixes) >= _MAX_PREFIXES:
            allocation.prefixes = {}
        key = line.born, region.address, region.layout.strides
        allocation.prefixes[key] = region, region.version


def _accesses(command: "Command") -> Iterator[tuple[Region, bool]]:
    yield from ((region, False) for region in command.reads)
    yield from ((region, True) for region in command.writes)


def _conflicts(neighbours: Sequence[Region], writing: bool) -> Iterator["Stamp"]:
    for neighbour in neighbours:
        yield from neighbour.writes.values()
        if writing:
            yield from neighbour.reads.values()


def _keep_latest(latest: dict["Line", "Stamp"], stamp: "Stamp") -> None:
    if latest.setdefault(stamp.line, stamp).position < stamp.position:
        latest[stamp.line] = stamp


def _plainly_ordered(line: "Line", stamp: "Stamp") -> bool:
    source = stamp.line
    return (
        source is line
        or stamp.position <= source.observed
        or stamp.position <= line.after.get(source, 0)
    )


def _reaches(line: "Line", target: "Stamp") -> bool:
    """Whether a chain of waits leads from the end of a line back to `target`."""
    searched: dict[Line, float] = {}
    todo: list[tuple[Line, float]] = [(line, float("inf"))]
    while todo:
        current, upper = todo.pop()
        # Positions rise across all lines, so no edge older than the target can lead to it.
        lower = searched.get(current, target.position)
        if current is target.line and upper >= target.position:
            line.after[current] = int(upper)
            return True
        if upper > lower:
            searched[current] = upper
            for position, source in reversed(current.edges):
                if position <= lower:
                    break
                if position <= upper:
                    todo.append((source.line, source.position))
    return False


def _supersede(line: "Line", region: Region, neighbours: Sequence[Region]) -> None:
    """Drop the history that a write replaces: whoever waits for the write waits for that too."""
    for neighbour in neighbours:
        if region.covers(neighbour):
            for history in (neighbour.reads, neighbour.writes):
                for stamp in list(history.values()):
                    if line.ordering != "manual" or _plainly_ordered(line, stamp):
                        del history[stamp.line]
            if not (neighbour is region or neighbour.reads or neighbour.writes):
                neighbour.delist()


def _grant(line: "Line", region: Region, writing: bool, neighbours: Sequence[Region]) -> None:
    for neighbour in neighbours:
        if neighbour.may_write is not line:
            neighbour.may_write = None
        if writing:
            neighbour.version += 1
            if neighbour.may_read is not line:
                neighbour.may_read = None
    _thin(region.writes if writing else region.reads)
    region.enlist()
    region.may_read = line
    if writing:
        region.may_write = line
    atlas = region.allocation.atlas
    if atlas is not None and atlas.claimant is not line:
        atlas.claimant = None
        if len(neighbours) >= max(_MANY_NEIGHBOURS, len(atlas) // 4):
            _claim_all(line, atlas)
    if not writing and (region.allocation.prefixes or len(neighbours) >= _MANY_NEIGHBOURS):
        _note_prefix(line, region, crowded=len(neighbours) >= _MANY_NEIGHBOURS)


def _claim_all(line: "Line", atlas: Atlas[Region]) -> None:
    """Spare a line all searches among many overlapping views, if it follows all their history."""
    views = list(atlas)
    if all(_plainly_ordered(line, stamp) for stamp in _conflicts(views, writing=True)):
        for view in views:
            view.version += 1
            if view.may_read is not line:
                view.may_read = view.may_write = None
        atlas.claimant = line


def _thin(history: dict["Line", "Stamp"]) -> None:
    """Look at two old entries for each new one, so that short-lived streams leave no trail."""
    for _ in range(2 if len(history) > 2 else 0):
        stamp = history.pop(next(iter(history)))
        spent = stamp.position <= stamp.line.observed
        if not (spent or (len(history) > _MAX_ACCESSES and stamp.done())):
            history[stamp.line] = stamp
        elif not spent:
            _note_forgotten(stamp)


def _note_forgotten(stamp: "Stamp") -> None:
    """Tell a recording why no wait will be added for a command that the program never awaited."""
    if tap.observer and stamp.position > stamp.line.observed:
        tap.observer.observed(stamp.line, stamp.position, False)


def _untidy(allocation: Allocation) -> bool:
    return allocation.atlas is not None and len(allocation.atlas) >= allocation.tidy_at


def _forget_old_views(allocation: Allocation) -> None:
    """Delist the views whose history is spent, and do so again when their number has doubled."""
    atlas = allocation.atlas or ()
    crowded = len(atlas) > _MAX_VIEWS
    for view in list(atlas):
        stamps = list(_conflicts([view], writing=True))
        if all(s.position <= s.line.observed or (crowded and s.done()) for s in stamps):
            for stamp in stamps:
                _note_forgotten(stamp)
            view.reads.clear()
            view.writes.clear()
            view.delist()
    allocation.tidy_at = 2 * len(atlas) + 64


def _race_message(
    line: "Line", command: "Command", region: Region, writing: bool, other: "Stamp"
) -> str:
    wrote = any(other is near.writes.get(other.line) for near in region.neighbours())
    return (
        f"{command.name} at {describe(command.site)} on stream {line.name!r} "
        f"{'writes' if writing else 'reads'} memory that {other} "
        f"{'writes' if wrote else 'reads'}, and nothing orders the two. Record an event on "
        f"{other.line.name!r} and block {line.name!r} on it, or use ordering='auto'"
    )
