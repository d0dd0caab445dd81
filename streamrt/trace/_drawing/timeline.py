"""Where a trace's commands lie in time, for the terminal and for the exports."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from streamrt.trace._format import records as rec
from streamrt.trace._format.paths import PathLike
from streamrt.trace._reading.loaded import LoadedTrace
from streamrt.trace._reading.reader import Progress

_MARKS = {"record", "block"}


@dataclass(slots=True)
class Span:
    """A command's time. One that never finished lasts to the end, whether it ran or waited."""

    command: rec.Command
    done: rec.Done | None
    start: float
    end: float
    track: "Track"

    @property
    def works(self) -> bool:
        """Whether it keeps its stream busy, as a record or a block does not."""
        return self.command.kind not in _MARKS and self.end > self.start


@dataclass(eq=False)
class Track:
    """A stream, or transfers that follow one another. Its spans are in order and apart."""

    name: str
    device: str
    spans: list[Span] = field(default_factory=list)


class Timeline:
    """Times count from the first enqueue."""

    def __init__(self, path: PathLike, progress: Progress | None = None) -> None:
        trace = self.trace = LoadedTrace(path, progress, regions=False)
        commands = trace.commands.values()
        fresh = (each.timestamp for each in commands if not each.restated)
        self.origin = min(fresh, default=min((each.timestamp for each in commands), default=0.0))
        moments = (
            *(done.end for done in trace.done.values()),
            *(each.timestamp for each in commands),
            *(wait.timestamp for wait in trace.waits.values()),
            *trace.wakes.values(),
        )
        self.end = max(max(moments, default=0.0) - self.origin, 0.0)
        if len(trace.done) < len(commands):  # a hang lasted for as long as the recording did
            self.end = max(self.end, trace.latest - self.origin)
        self.spans: dict[int, Span] = {}
        self.tracks: list[Track] = []
        self._place(commands)

    def _place(self, commands: Iterable[rec.Command]) -> None:
        trace = self.trace
        tracks: dict[int, Track] = {}
        for command in commands:
            stream = trace.streams[command.stream]
            if (track := tracks.get(stream.id)) is None:
                track = tracks[stream.id] = Track(stream.name, stream.device)
            done = trace.done.get(command.id)
            # Two devices' clocks agree only roughly, and no command starts before its sources end.
            # A cancelled download is the exception: it gives up its waits.
            gave_up = stream.internal and done and done.error
            sources = [] if gave_up else [self.spans[each] for each in trace.before(command)]
            finished = (source for source in sources if source.done)
            ready = max((source.end for source in (*finished, *track.spans[-1:])), default=0.0)
            start = max(ready, (done.start if done else command.timestamp) - self.origin)
            end = max(start, done.end - self.origin if done else self.end)
            span = self.spans[command.id] = Span(command, done, start, end, track)
            track.spans.append(span)
        self.tracks = [track for at, track in tracks.items() if not trace.streams[at].internal]
        self.tracks += _packed(track for at, track in tracks.items() if trace.streams[at].internal)
        self.tracks.sort(key=lambda track: (len(track.device), track.device))

    def arrows(self) -> Iterator[tuple[Span, Span, bool]]:
        """Yield each wait between streams: its source, its waiter, and whether it was added."""
        for span in self.spans.values():
            for sources, added in (span.command.waits, False), (span.command.added, True):
                for source in filter(None, map(self.spans.get, sources)):
                    if source.track is not span.track and source.end <= span.start:
                        yield source, span, added

    def host_waits(self) -> Iterator[tuple[rec.Wait, float, float]]:
        """Yield each wait on the host, with its start and end."""
        for number, wait in self.trace.waits.items():
            start = max(wait.timestamp - self.origin, 0.0)
            woke = self.trace.wakes.get(number)
            yield wait, start, max(start, self.end if woke is None else woke - self.origin)


def _packed(transfers: Iterable[Track]) -> list[Track]:
    """Put the runtime's one-command streams on as few tracks as keep them apart."""
    tracks: list[Track] = []
    free: dict[tuple[str, str], list[tuple[float, int]]] = {}
    for transfer in sorted(transfers, key=lambda track: track.spans[0].start):
        heap = free.setdefault((transfer.name, transfer.device), [])
        if heap and heap[0][0] <= transfer.spans[0].start:
            place = heapq.heappop(heap)[1]
        else:
            place = len(tracks)
            tracks.append(Track(transfer.name, transfer.device))
        for span in transfer.spans:
            span.track = tracks[place]
        tracks[place].spans += transfer.spans
        heapq.heappush(heap, (transfer.spans[-1].end, place))
    return tracks
