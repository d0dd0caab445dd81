"""A trace in figures: who was busy when, what set the total time, and what never finished."""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate

from streamrt.trace._drawing.timeline import Span, Timeline, Track
from streamrt.trace._format.paths import PathLike
from streamrt.trace._reading.loaded import Failed, Mention
from streamrt.trace._reading.problems import Problem, problems
from streamrt.trace._reading.reader import Progress


@dataclass(frozen=True)
class StreamUse:
    """A stream's seconds of work. `load` is its busy share of equal slices of the whole time."""

    name: str
    device: str
    commands: int
    busy: float
    load: list[float]
    stuck_from: float | None


@dataclass(frozen=True)
class Leg:
    """A command on the critical path. `rounds` is that of a loop."""

    command: Mention
    start: float
    end: float
    rounds: int | None


@dataclass(frozen=True)
class Stuck:
    """A command that never finished. If it waits for nothing, it is the one that was running."""

    command: Mention
    waits_for: list[Mention]


@dataclass(frozen=True)
class HostWait:
    """A task or thread that was still waiting when the trace ended."""

    task: str
    source: str
    waits_for: Mention


@dataclass(frozen=True)
class Summary:
    """What `show` found. `busy` is the seconds with any stream at work, `overlap` with several.

    `closed` is false if the recording was killed or cut, and `capped` true if its start is gone.
    """

    commands: int
    seconds: float
    busy: float
    overlap: float
    waits: int
    added_waits: int
    streams: list[StreamUse]
    critical_path: list[Leg]
    failed: list[Failed]
    unfinished: list[Stuck]
    host_waits: list[HostWait]
    lost: dict[str, str]
    values: bool
    closed: bool
    capped: bool
    problems: list[Problem]


def show(path: PathLike, *, slices: int = 60, progress: Progress | None = None) -> Summary:
    """Return the timeline of each stream, the critical path, and the state of any hang."""
    if slices < 1:
        raise ValueError(f"slices must be 1 or more, not {slices}")
    timeline = Timeline(path, progress)
    trace = timeline.trace
    commands, done = trace.commands, trace.done
    busy, overlap = _busy([span for span in timeline.spans.values() if span.works and span.done])
    return Summary(
        commands=len(commands),
        seconds=timeline.end,
        busy=busy,
        overlap=overlap,
        waits=sum(len(each.waits) + len(each.added) for each in commands.values()),
        added_waits=sum(len(each.added) for each in commands.values()),
        streams=[_use(track, timeline.end, slices) for track in timeline.tracks],
        critical_path=_critical_path(timeline),
        failed=[Failed(trace.mention(n), each.error) for n, each in done.items() if each.error],
        unfinished=[
            Stuck(trace.mention(n), [trace.mention(m) for m in trace.before(each) if m not in done])
            for n, each in commands.items()
            if n not in done
        ],
        host_waits=[
            HostWait(trace.contexts[w.context].task, str(trace.sites[w.site]), trace.mention(w.on))
            for number, w in trace.waits.items()
            if w.on in commands and (number not in trace.wakes or w.on not in done)
        ],
        lost=trace.lost,
        values=trace.values,
        closed=trace.closed,
        capped=trace.capped,
        problems=problems(trace),
    )


def _busy(spans: list[Span]) -> tuple[float, float]:
    busy = overlap = 0.0
    any_until = two_until = 0.0
    for span in sorted(spans, key=lambda span: span.start):
        shared = min(span.end, any_until)
        overlap += max(shared - max(span.start, two_until), 0)
        busy += max(span.end - max(span.start, any_until), 0)
        any_until, two_until = max(any_until, span.end), max(two_until, shared)
    return busy, overlap


def _use(track: Track, seconds: float, slices: int) -> StreamUse:
    load, busy, width = [0.0] * slices, 0.0, max(seconds, 1e-9) / slices
    for span in track.spans:
        if span.works and span.done:
            busy += span.end - span.start
            for at in range(int(span.start / width), min(int(span.end / width) + 1, slices)):
                inside = min(span.end, (at + 1) * width) - max(span.start, at * width)
                load[at] = min(load[at] + max(inside, 0) / width, 1.0)
    stuck = next((span.start for span in track.spans if not span.done), None)
    return StreamUse(track.name, track.device, len(track.spans), busy, load, stuck)


def _critical_path(timeline: Timeline) -> list[Leg]:
    """Walk back from the last command to end, always to the source that ended last.

    What the host had seen finish before an enqueue counts as a source of it.
    """
    trace, spans = timeline.trace, timeline.spans

    def ending(number: int) -> tuple[float, int]:
        return spans[number].end, number

    syncs = [pair for pair in trace.syncs if pair[0] in trace.done]
    enqueued = [last for _, last in syncs]
    seen = list(accumulate((ending(on) for on, _ in syncs), max))
    path, sources = [], list(trace.done)
    while sources:
        span = spans[max(sources, key=ending)]
        command = span.command
        if span.done and span.works:
            path.append(Leg(trace.mention(command.id), span.start, span.end, span.done.rounds))
        sources = [source for source in trace.before(command) if source in trace.done]
        if count := bisect_left(enqueued, command.id):
            sources.append(seen[count - 1][1])
    return path[::-1]
