"""What the trace tests share."""

import io
import json
import subprocess
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from unittest import mock

import pytest
import trio

import streamrt as srt
from streamrt.cli import main as run_command
from tests.support import ROOT

TRACES = ROOT / "traces"


def recorded(log, main, *args, values=True, **options):
    """Record an async function, and return its result."""
    with srt.trace.record(log, values, overwrite=True, **options):
        return trio.run(main, *args)


def lines(log, event=None):
    records = [json.loads(line) for line in log.read_bytes().splitlines()]
    return [record for record in records if event in {None, record["event"]}]


def rewrite(log, change):
    """Let a function edit each record in place, or drop it by returning False."""
    records = [record for record in lines(log) if change(record) is not False]
    log.write_text("".join(json.dumps(record) + "\n" for record in records))


def cli(*args, cwd=ROOT):
    """Run the command in this process, and return its exit code, its output and its errors."""
    with (
        chdir(cwd),
        mock.patch.multiple(sys, argv=["streamrt", *map(str, args)], path=sys.path[:]),
        redirect_stdout(io.StringIO()) as output,
        redirect_stderr(io.StringIO()) as errors,
        pytest.raises(SystemExit) as ending,
    ):
        run_command()
    return ending.value.code, output.getvalue(), errors.getvalue()


def cli_process(*args, cwd):
    command = [sys.executable, "-m", "streamrt", *map(str, args)]
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=120)
    return result.returncode, result.stdout, result.stderr


def here(offset=0):
    """Return how a trace's name for the caller's line ends."""
    frame = sys._getframe(1)
    return f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno + offset}"
