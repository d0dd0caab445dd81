"""Runs commands one after another inside a time budget, whatever becomes of each."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

GRACE = 4.0
"""Seconds between Ctrl-C, on which pytest reports what it has, and the kill."""


@dataclass(frozen=True)
class Step:
    """`share` is the most of the budget that it may take while other steps are waiting.

    A step with `skip`, the reason, does not run. None runs after an `essential` one has failed.
    """

    name: str
    command: Sequence[str | Path]
    share: float = 1
    skip: str = ""
    markdown: bool = False
    essential: bool = False


@dataclass(frozen=True)
class Result:
    step: Step
    verdict: Literal["passed", "failed", "timed out", "skipped", "unfinished"]
    seconds: float
    output: str
    errors: str = ""

    @property
    def bad(self) -> bool:
        return self.verdict in {"failed", "timed out"}


def run_all(
    steps: Sequence[Step], seconds: float, folder: Path, env: Mapping[str, str]
) -> Iterator[Result]:
    """Earlier steps have first claim on the time. What does not fit is left for another run."""
    deadline = time.monotonic() + seconds
    first = next((step for step in steps if not step.essential), None)
    for at, step in enumerate(steps):
        left = deadline - time.monotonic()
        allowed = step.share * seconds
        if step.skip:
            yield Result(step, "skipped", 0, step.skip)
        elif left < allowed / 2 and not step.essential and step is not first:
            yield Result(step, "unfinished", 0, "too little time was left to start it")
        else:
            last = all(later.skip for later in steps[at + 1 :])
            result = _run(step, left if last else min(left, allowed), folder, env)
            # Only a step that could have more time in another run is worth running again.
            cut_short = left < allowed and not step.essential and step is not first
            if result.verdict == "timed out" and cut_short:
                result = replace(result, verdict="unfinished")
            yield result
            if result.bad and step.essential:
                return


def _run(step: Step, limit: float, folder: Path, env: Mapping[str, str]) -> Result:
    start = time.monotonic()
    # Files, because a pipe stays open for as long as any descendant lives.
    with (
        tempfile.TemporaryFile("w+", errors="replace") as output,
        tempfile.TemporaryFile("w+", errors="replace") as errors,
    ):
        try:
            process = subprocess.Popen(
                step.command,
                cwd=folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                process_group=0,
            )
        except OSError as error:
            return Result(step, "failed", 0, str(error))
        grace = min(GRACE, limit / 4)
        try:
            verdict = "failed" if process.wait(limit - grace) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "timed out"
            _signal(process, signal.SIGINT, grace / 2)
        finally:
            _signal(process, signal.SIGKILL, grace / 2)
        output.seek(0)
        errors.seek(0)
        return Result(step, verdict, time.monotonic() - start, output.read(), errors.read())


def _signal(process: subprocess.Popen[bytes], number: int, patience: float) -> None:
    # A process that is stuck inside a driver may outlive even a kill.
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, number)
        process.wait(patience)
