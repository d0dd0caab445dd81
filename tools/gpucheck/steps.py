"""Runs commands one after another inside a time budget, whatever becomes of each."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

GRACE = 4.0
"""Seconds between Ctrl-C, on which pytest reports what it has, and the kill."""


@dataclass(frozen=True)
class Step:
    """`share` is its part of the budget. A step with `skip`, the reason, does not run."""

    name: str
    command: Sequence[str | Path]
    share: float
    skip: str = ""
    markdown: bool = False


@dataclass(frozen=True)
class Result:
    step: Step
    verdict: Literal["passed", "failed", "timed out", "skipped"]
    seconds: float
    output: str
    errors: str = ""

    @property
    def bad(self) -> bool:
        return self.verdict in {"failed", "timed out"}


def run_all(
    steps: Sequence[Step], seconds: float, folder: Path, env: Mapping[str, str]
) -> Iterator[Result]:
    """A step may use its own share and what earlier steps left over, never a later step's."""
    deadline = time.monotonic() + seconds
    shares = [0 if step.skip else step.share for step in steps]
    for at, step in enumerate(steps):
        if step.skip:
            yield Result(step, "skipped", 0, step.skip)
        else:
            reserved = seconds * sum(shares[at + 1 :]) / sum(shares)
            yield _run(step, deadline - reserved - time.monotonic(), folder, env)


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
