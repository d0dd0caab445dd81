"""Happens-before between the commands of a trace, built as they are read.

Vector clocks would cost as much as there are streams at every wait, and a server makes a stream
for each request. So only the waits are kept. Most questions are answered by one of them or by a
short search; for the rest, the one column of the clocks that is asked about is worked out.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from typing import TypeAlias

_SHORT_SEARCH = 32
_MAX_COLUMNS = 256

_Stairs: TypeAlias = tuple[list[int], list[int]]
"""Commands of one stream, and the latest command of another that each follows. Both rise."""


def _climb(stairs: dict[int, _Stairs], stream: int, command: int, source: int) -> bool:
    """Add a step, unless an earlier one is as high."""
    if (found := stairs.get(stream)) is None:
        stairs[stream] = [command], [source]
    elif found[1][-1] < source:
        found[0].append(command)
        found[1].append(source)
    else:
        return False
    return True


def _height(stairs: _Stairs | None, command: int) -> int:
    if stairs is None:
        return 0
    step = bisect_right(stairs[0], command)
    return stairs[1][step - 1] if step else 0


class HostClock:
    """For each stream, the last command that the host knows to have finished."""

    def __init__(self, order: "HappensBefore") -> None:
        self.reached: dict[int, int] = {}
        self._order = order
        self._followed: dict[int, int] = {}

    def advance(self, command: int) -> None:
        """Take in a command, and all that it waited for."""
        order = self._order
        todo = [(order.stream_of(command), command)]
        while todo:
            stream, command = todo.pop()
            if command <= self.reached.get(stream, 0):
                continue
            self.reached[stream] = command
            if edges := order.incoming.get(stream):
                index = self._followed.get(stream, 0)
                while index < len(edges) and order.waiter[edges[index]] <= command:
                    todo.append((order.source_stream[edges[index]], order.source[edges[index]]))
                    index += 1
                self._followed[stream] = index


class HappensBefore:
    """The order of the commands so far. Ids rise, and stream 0 stands for none."""

    def __init__(self) -> None:
        self.waiter, self.waiter_stream = array("q"), array("q")
        self.source, self.source_stream = array("q"), array("q")
        self.incoming: defaultdict[int, array[int]] = defaultdict(lambda: array("q"))
        """For each stream, the indices of its waits in the four arrays above."""
        self.seen = HostClock(self)
        self._ids, self._streams = array("q"), array("q")
        self._direct: defaultdict[int, dict[int, _Stairs]] = defaultdict(dict)
        self._last_awaited: dict[int, int] = {}
        self._columns: dict[int, tuple[int, int, dict[int, _Stairs]]] = {}

    def stream_of(self, command: int) -> int:
        """Return the stream of a command, or 0 if it is not in the trace."""
        index = bisect_left(self._ids, command)
        found = index < len(self._ids) and self._ids[index] == command
        return self._streams[index] if found else 0

    def add(self, command: int, stream: int, waits: tuple[int, ...]) -> None:
        """Append a command."""
        for source in waits:
            other = self.stream_of(source)
            if other and other != stream and _climb(self._direct[other], stream, command, source):
                self.incoming[stream].append(len(self.waiter))
                self.waiter.append(command)
                self.waiter_stream.append(stream)
                self.source.append(source)
                self.source_stream.append(other)
                self._last_awaited[other] = max(source, self._last_awaited.get(other, 0))
        self._ids.append(command)
        self._streams.append(stream)

    def precedes(self, earlier: int, home: int, stream: int) -> bool:
        """Whether a command of stream `home` happens before the latest command of `stream`."""
        if home == stream or earlier <= self.seen.reached.get(home, 0):
            return True
        if earlier > self._last_awaited.get(home, 0):
            return False
        direct = self._direct[home]
        if (stairs := direct.get(stream)) and stairs[1][-1] >= earlier:
            return True
        if home not in self._columns and self._search(earlier, direct, stream):
            return True
        stairs = self._column(home, earlier).get(stream)
        return stairs is not None and stairs[1][-1] >= earlier

    def _search(self, earlier: int, direct: dict[int, _Stairs], stream: int) -> bool:
        """Look a little way back along the waits. False means only that it gave up."""
        found = [(stream, self._ids[-1])]
        for stream, upto in found:
            edges = self.incoming.get(stream, ())
            end = bisect_right(edges, upto, key=self.waiter.__getitem__)
            for edge in reversed(edges[max(end - _SHORT_SEARCH // 4, 0) : end]):
                other, source = self.source_stream[edge], self.source[edge]
                if _height(direct.get(other), source) >= earlier:
                    return True
                if source > earlier and len(found) < _SHORT_SEARCH:
                    found.append((other, source))
        return False

    def _column(self, home: int, earlier: int) -> dict[int, _Stairs]:
        """Return how far each stream follows `home`, which is right from `earlier` on."""
        since, cursor, column = self._columns.pop(home, (earlier + 1, 0, {}))
        if earlier < since:
            # Going back twice as far as is needed keeps the sum of all restarts linear.
            since = earlier if not cursor else 2 * earlier - self._ids[-1]
            cursor, column = bisect_left(self.waiter, since), {}
        for edge in range(cursor, len(self.waiter)):
            other, source = self.source_stream[edge], self.source[edge]
            if height := source if other == home else _height(column.get(other), source):
                _climb(column, self.waiter_stream[edge], self.waiter[edge], height)
        if len(self._columns) >= _MAX_COLUMNS:
            del self._columns[next(iter(self._columns))]
        self._columns[home] = since, len(self.waiter), column
        return column
