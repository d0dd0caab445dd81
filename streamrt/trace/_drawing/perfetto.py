"""A timeline as Chrome trace events, which Perfetto and chrome://tracing open."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import msgspec

from streamrt.trace._drawing.timeline import Span, Timeline
from streamrt.trace._reading.problems import problems

_HOST = 1


def write(timeline: Timeline, file: BinaryIO) -> None:
    """Write a process for each device with a track for each stream, and one for the host."""
    file.write(b'{"displayTimeUnit":"ns","traceEvents":[\n')
    for count, event in enumerate(_events(timeline)):
        file.write(b",\n" * bool(count) + msgspec.json.encode(event))
    file.write(b"\n]}\n")


def _micro(seconds: float) -> float:
    return round(seconds * 1e6, 3)


def _interval(start: float, end: float) -> dict[str, Any]:
    # A nanosecond short, so that no rounding makes a slice overlap the next.
    return {"ph": "X", "ts": _micro(start), "dur": _micro(max(end - start - 2e-9, 0))}


def _label(kind: str, place: dict[str, int], name: str) -> dict[str, Any]:
    return {"ph": "M", "name": f"{kind}_name", **place, "args": {"name": name}}


def _events(timeline: Timeline) -> Iterator[dict[str, Any]]:
    trace = timeline.trace
    # Viewers take a thread whose id is that of its process for the main one, so ids are distinct.
    devices = dict.fromkeys(track.device for track in timeline.tracks)
    processes = {device: number for number, device in enumerate(devices, _HOST + 1)}
    first = _HOST + len(processes) + 1
    places = {
        track: {"pid": processes[track.device], "tid": number}
        for number, track in enumerate(timeline.tracks, first)
    }
    for device, number in processes.items():
        yield _label("process", {"pid": number}, device)
    for track, place in places.items():
        yield _label("thread", place, track.name)
        for span in track.spans:
            yield {**_slice(timeline, span), **place}

    for number, (source, waiter, added) in enumerate(timeline.arrows(), 1):
        flow = {"name": "added wait" if added else "wait", "cat": "wait", "id": number}
        yield {**flow, "ph": "s", "ts": _micro(source.start), **places[source.track]}
        yield {**flow, "ph": "f", "bp": "e", "ts": _micro(waiter.start), **places[waiter.track]}

    for problem in problems(trace):  # each is a line across all the tracks
        mark = {"name": problem.what.partition("\n")[0], "cat": "problem", "ph": "i", "s": "g"}
        yield {**mark, "ts": _micro(timeline.end), "args": {"what": problem.what}}

    tasks: dict[str, dict[str, int]] = {}
    for wait, start, end in timeline.host_waits():
        context = trace.contexts[wait.context]
        if not tasks:
            yield _label("process", {"pid": _HOST}, "host")
        if context.task not in tasks:
            tasks[context.task] = {"pid": _HOST, "tid": first + len(places) + len(tasks)}
            yield _label("thread", tasks[context.task], context.task)
        args = {"for": wait.on, "source": str(trace.sites[wait.site]), "context": context.fields}
        event = {"name": "wait", "cat": "host", "args": args}
        yield {**event, **_interval(start, end), **tasks[context.task]}


def _slice(timeline: Timeline, span: Span) -> dict[str, Any]:
    command, done = span.command, span.done
    mention = timeline.trace.mention(command.id)
    args = {
        "id": command.id,
        "source": mention.source,
        "task": mention.task,
        "context": mention.context or None,
        "rounds": done and done.rounds,
        "error": done and done.error,
    }
    state = " (unfinished)" if done is None else " (failed)" if done.error else ""
    return {
        "name": command.op + state,
        "cat": command.kind,
        "args": {key: value for key, value in args.items() if value is not None},
        **_interval(span.start, span.end),
    }
