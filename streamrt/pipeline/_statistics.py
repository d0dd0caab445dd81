"""Where a pipeline's time went."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter

import numpy as np

SAMPLES = 1024
"""How many of the latest durations the percentiles cover."""

_STUCK_SECONDS = 0.1
_STUCK_RATIO = 10
"""A call is stuck after that long, once it has also taken so many times the usual slowest call."""


@dataclass(frozen=True)
class Latency:
    """Percentiles of the latest durations, in seconds. All are 0 until there is one."""

    p50: float
    p90: float
    p99: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Latency":
        """Summarise some durations."""
        return cls(*map(float, np.percentile(samples or [0.0], [50, 90, 99])))


@dataclass(frozen=True)
class StageStatistics:
    """One stage. `busy`, `starved` and `blocked` are seconds of its average worker or replica.

    They add up to the time elapsed. A stage is blocked while it is idle only because the pipeline
    has no room for more items, and starved while it is idle for any other reason. `latency` is
    that of one call, and `routes` says how data has come in, by origin and destination. `running`
    is how long the oldest unfinished call has taken so far.
    """

    name: str
    replicas: int
    completed: int
    failed: int
    queued: int
    restarts: int
    busy: float
    starved: float
    blocked: float
    latency: Latency
    routes: Mapping[tuple[str, str], str]
    running: float


@dataclass(frozen=True)
class Statistics:
    """A snapshot of a pipeline, which prints as a table. `latency` is from end to end."""

    stages: tuple[StageStatistics, ...]
    elapsed: float
    in_flight: int
    completed: int
    latency: Latency

    @property
    def bottleneck(self) -> str | None:
        """The name of a stage that is stuck in a call, or else of the busiest, if any is."""
        slowest = max(self.stages, key=lambda stage: stage.running)
        usual = max(stage.latency.p99 for stage in self.stages)
        if slowest.running > max(_STUCK_SECONDS, _STUCK_RATIO * usual):
            return slowest.name
        busiest = max(self.stages, key=lambda stage: stage.busy)
        return busiest.name if busiest.busy else None

    def __str__(self) -> str:
        width = max(len("stage"), *(len(stage.name) for stage in self.stages))
        titles = "replicas", "items", "failed", "busy", "starved", "blocked", "p50 ms", "p99 ms"
        lines = [f"{'stage':<{width}}{''.join(f'{title:>9}' for title in titles)}  route"]
        for stage in self.stages:
            times = stage.busy, stage.starved, stage.blocked
            cells = [
                *(f"{number:>9}" for number in (stage.replicas, stage.completed, stage.failed)),
                *(f"{time / (self.elapsed or 1):>9.0%}" for time in times),
                *(f"{time * 1e3:>9.2f}" for time in (stage.latency.p50, stage.latency.p99)),
            ]
            routes = ", ".join(sorted(set(stage.routes.values()))) or "-"
            lines.append(f"{stage.name:<{width}}{''.join(cells)}  {routes}")
        lines.append(
            f"{self.completed} items in {self.elapsed:.2f} s; bottleneck: {self.bottleneck}"
        )
        return "\n".join(lines)


class Meter:
    """The running totals of one stage. Use it under the flow's lock."""

    def __init__(self) -> None:
        self.replicas = self.completed = self.failed = self.restarts = 0
        self.routes: dict[tuple[str, str], str] = {}
        self.idle = 0
        """How many replicas have no item. Call `tick` before changing it or `held`."""
        self.held = False
        """Whether more items would come if only the pipeline had room."""
        self._busy = self._blocked = self._since = 0.0
        self._calls: deque[float] = deque(maxlen=SAMPLES)

    def tick(self) -> None:
        """Account for the time since the last change."""
        now = perf_counter()
        if self.held:
            self._blocked += (now - self._since) * self.idle
        self._since = now

    def note_call(self, seconds: float, completed: int) -> None:
        """Count one call of the stage's function."""
        self._busy += seconds
        self._calls.append(seconds)
        self.completed += completed

    def read(self, name: str, queued: int, elapsed: float, running: list[float]) -> StageStatistics:
        """Return the totals so far, given the seconds that each unfinished call has taken."""
        self.tick()
        busy = min((self._busy + sum(running)) / self.replicas, elapsed)
        blocked = min(self._blocked / self.replicas, elapsed - busy)
        return StageStatistics(
            name=name,
            replicas=self.replicas,
            completed=self.completed,
            failed=self.failed,
            queued=queued,
            restarts=self.restarts,
            busy=busy,
            starved=elapsed - busy - blocked,
            blocked=blocked,
            latency=Latency.of(self._calls),
            routes=dict(self.routes),
            running=max(running, default=0.0),
        )
