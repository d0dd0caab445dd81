"""Runs contenders in turn within one process, checks that they agree, and reports ratios.

A benchmark module has a function `rows()` that yields a `Race` or a `Figure` for each row.
"""

import gc
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import truediv

import numpy as np
import trio

import streamrt as srt

OURS = "streamrt"

Contender = Callable[[], object]
"""Does the work once and returns its result, or a `Timed` if it has to hold its own stopwatch."""


@dataclass(frozen=True)
class Timed:
    seconds: float
    result: object = None


@dataclass(frozen=True)
class Race:
    """Seconds per unit for each contender. `target` bounds ours over the fastest peer's."""

    name: str
    samples: Mapping[str, list[float]]
    target: float | None

    @property
    def medians(self) -> dict[str, float]:
        return {who: statistics.median(times) for who, times in self.samples.items()}

    @property
    def rival(self) -> str:
        medians = self.medians
        return min((who for who in medians if who != OURS), key=medians.__getitem__)

    @property
    def ratio(self) -> float:
        """The median over turns. Comparing within a turn cancels the machine's drift."""
        return statistics.median(map(truediv, self.samples[OURS], self.samples[self.rival]))

    @property
    def met(self) -> bool | None:
        return None if self.target is None else self.ratio <= self.target

    def __str__(self) -> str:
        target = "" if self.target is None else f" (target {self.target:g}x)"
        lines = [f"{self.name}: {self.ratio:.3g}x {self.rival}{target}"]
        for who, times in self.samples.items():
            low, middle, high = np.percentile(times, [25, 50, 75])
            spread = f"{duration(low)} to {duration(high)}"
            lines.append(f"    {who:<22}{duration(middle):>10}   middle half {spread}")
        return "\n".join(lines)


@dataclass(frozen=True)
class Figure:
    """One measured number that has a bound rather than a peer."""

    name: str
    value: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None

    @property
    def met(self) -> bool | None:
        if self.at_most is not None:
            return self.value <= self.at_most
        return None if self.at_least is None else self.value >= self.at_least

    def __str__(self) -> str:
        bounds = {"at most": self.at_most, "at least": self.at_least}
        target = "".join(f" (target {k} {v:g})" for k, v in bounds.items() if v is not None)
        return f"{self.name}: {self.value:.3g} {self.unit}{target}"


def race(
    name: str,
    contenders: Mapping[str, Contender],
    *,
    target: float | None = None,
    units: int = 1,
    repeats: int = 9,
    agree: Callable[[object, object], object] = np.testing.assert_array_equal,
) -> Race:
    """Time contenders, one of them called OURS, that each do `units` of work in a call.

    A first, untimed call warms each up, and `agree(ours, theirs)` must accept its result.
    """
    results = {who: _once(work).result for who, work in contenders.items()}
    for who, result in results.items():
        if who != OURS:
            agree(results[OURS], result)
    del results, result
    samples: dict[str, list[float]] = {who: [] for who in contenders}
    for _ in range(repeats):
        for who, work in contenders.items():
            gc.collect()  # before each, since it leaves the caches cold for whoever comes next
            time.sleep(0.02)  # lets the last contender's spinning threads go to sleep
            samples[who].append(_once(work).seconds / units)
    return Race(name, samples, target)


def _once(work: Contender) -> Timed:
    start = time.perf_counter()
    result = work()
    return result if isinstance(result, Timed) else Timed(time.perf_counter() - start, result)


def upload(array: np.ndarray) -> srt.Tensor:
    """Return a finished tensor on the current device, from code with no event loop."""
    tensor = trio.run(srt.upload, array)
    srt.current_stream().synchronize()
    return tensor


def download(tensor: srt.Tensor) -> np.ndarray:
    return trio.run(tensor.numpy)


def duration(seconds: float) -> str:
    for unit, scale in ("s", 1), ("ms", 1e-3), ("µs", 1e-6):
        if seconds >= scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds / 1e-9:.3g} ns"
