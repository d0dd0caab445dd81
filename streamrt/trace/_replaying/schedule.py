"""Orders in which a trace's commands may run one at a time."""

import heapq
import random
from collections import defaultdict
from collections.abc import Callable, Iterator

from streamrt.trace._format import records as rec
from streamrt.trace._reading.loaded import LoadedTrace

_SWERVE = 0.25


def recorded(trace: LoadedTrace) -> Iterator[rec.Command]:
    """Yield the commands as they started on the devices, which is how any race came out."""

    def start(command: rec.Command) -> float:
        done = trace.done.get(command.id)
        return done.start if done else float("inf")

    return _legal(trace, start)


def shuffled(trace: LoadedTrace, seed: int) -> Iterator[rec.Command]:
    """Yield the commands in the legal order that a seed picks.

    Each stream keeps its urgency for a while. Fair choices would seldom let one run far ahead of
    another, which is what most races need.
    """
    generator = random.Random(seed)
    urgencies: dict[int, float] = {}
    swerve = _SWERVE * generator.random() ** 3

    def urgency(command: rec.Command) -> float:
        if command.stream not in urgencies or generator.random() < swerve:
            urgencies[command.stream] = generator.random()
        return urgencies[command.stream]

    return _legal(trace, urgency)


def _legal(trace: LoadedTrace, rank: Callable[[rec.Command], float]) -> Iterator[rec.Command]:
    """Yield the ready command of the lowest rank, over and over.

    The host's n-th sight of a finished command is node -n. It follows that command and the sight
    before it, and all that was enqueued later follows it.
    """
    lacking: dict[int, int] = {}
    followers: defaultdict[int, list[int]] = defaultdict(list)

    def link(node: int, sources: list[int]) -> None:
        lacking[node] = len(sources)
        for source in sources:
            followers[source].append(node)

    sights = 0
    for number, command in trace.commands.items():
        while sights < len(trace.syncs) and trace.syncs[sights][1] < number:
            link(-sights - 1, [trace.syncs[sights][0], *([-sights] if sights else [])])
            sights += 1
        link(number, [*trace.before(command), *([-sights] if sights else [])])

    ready = [(rank(trace.commands[node]), node) for node, count in lacking.items() if not count]
    heapq.heapify(ready)
    while ready:
        node = heapq.heappop(ready)[1]
        if node > 0:
            yield trace.commands[node]
        for follower in followers.pop(node, ()):
            lacking[follower] -= 1
            if not lacking[follower]:
                key = rank(trace.commands[follower]) if follower > 0 else float("-inf")
                heapq.heappush(ready, (key, follower))
