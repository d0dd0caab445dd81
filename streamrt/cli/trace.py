"""The commands for traces: record, show, check, replay, slice and export."""

import dataclasses
import importlib.util
import json
import runpy
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import typer

import streamrt
from streamrt.cli.app import refuse_replacing

_QUICK = 0.5
"""Seconds of work that need no progress bar."""

Trace = Annotated[Path, typer.Argument(help="The trace, a .jsonl file.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="The file to write.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a trace that is there.")]

RECORD_SETTINGS = {"allow_interspersed_args": False}
"""Everything after the program's name is the program's."""


@contextmanager
def _working(what: str) -> Iterator[Callable[[float], None]]:
    """Yield a callback for progress, and turn a bad argument into one line and exit code 2."""
    from rich.console import Console
    from rich.progress import Progress

    bar, began = Progress(console=Console(stderr=True), transient=True), time.monotonic()
    task = bar.add_task(what, total=1)
    with ExitStack() as stack:

        def advance(done: float) -> None:
            bar.update(task, completed=done)
            if (
                not bar.live.is_started
                and sys.stderr.isatty()
                and time.monotonic() - began > _QUICK
            ):
                stack.enter_context(bar)

        try:
            yield advance
        except ValueError as error:
            raise streamrt.StreamrtError(str(error)) from None


def _print(report: Any, as_json: bool, lines: Callable[[Any], Iterable[str]]) -> None:
    from streamrt.trace._text import printable

    if not as_json:
        typer.echo("\n".join(map(printable, lines(report))))
        return
    fields = {name: value for name, value in vars(report).items() if name != "tensors"}
    verdict = {"clean": report.clean} if hasattr(report, "clean") else {}
    typer.echo(json.dumps({**verdict, **fields}, default=dataclasses.asdict, indent=2))


def record(
    program: Annotated[list[str], typer.Argument(metavar="SCRIPT [ARGS]...")],
    output: Output,
    values: Annotated[
        bool, typer.Option("--values", help="Keep the data too, for replay.")
    ] = False,
    module: Annotated[bool, typer.Option("-m", help="SCRIPT names a module.")] = False,
    max_bytes: Annotated[int | None, typer.Option(help="The size cap on disk.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Run a Python program unchanged, and record it. The exit code is the program's."""
    from streamrt.trace._recorder import Recorder

    name = program[0]
    sys.argv = program
    sys.path[0] = str(Path.cwd() if module else Path(name).resolve().parent)
    with _working("recording"):
        refuse_replacing(output, _source_of(name, module))
        # It closes at exit, after the program's threads.
        Recorder(output, values, max_bytes, overwrite)
    try:
        if module:
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        elif name.endswith(".py"):
            _run_script(Path(name).absolute())
        else:
            runpy.run_path(name, run_name="__main__")
    except (Exception, KeyboardInterrupt) as error:
        traceback = error.__traceback__
        while traceback and traceback.tb_frame.f_globals.get("__name__") in {__name__, "runpy"}:
            traceback = traceback.tb_next
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)


def _run_script(path: Path) -> None:
    """Unlike runpy, make `__file__` absolute and keep `__main__` for threads, as Python does."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(main))


def _source_of(name: str, module: bool) -> Path | None:
    """Find a program without running any of it, so that a mistyped name costs no earlier trace."""
    if not module:
        if not Path(name).exists():
            raise ValueError(f"there is no script {name}; name a Python file, or a module after -m")
        return Path(name)
    package = name.partition(".")[0]
    if not (spec := package and importlib.util.find_spec(package)):
        raise ValueError(f"there is no module {name}; for a script, leave out -m")
    return Path(spec.origin) if spec.origin else None


def show(trace: Trace, as_json: AsJson = False) -> None:
    """Draw each stream's timeline, the critical path, and what a hang was waiting for."""
    from streamrt.cli import trace_text

    slices = min(max(shutil.get_terminal_size().columns - trace_text.MARGINS, 20), 200)
    with _working("reading") as progress:
        summary = streamrt.trace.show(trace, slices=slices, progress=progress)
    _print(summary, as_json, trace_text.summary)


def check(trace: Trace, as_json: AsJson = False) -> None:
    """Find every race. Exit 0 if there is none, 1 on findings and 2 on an unreadable file."""
    from streamrt.cli import trace_text

    with _working("checking") as progress:
        report = streamrt.trace.check(trace, progress=progress)
    _print(report, as_json, trace_text.checked)
    raise typer.Exit(0 if report.clean else 1)


def replay(
    trace: Trace,
    device: Annotated[str | None, typer.Option(help="A type such as cpu, or one device.")] = None,
    schedules: Annotated[int, typer.Option(min=0, help="Try this many other legal orders.")] = 0,
    seed: Annotated[int | None, typer.Option(help="Repeat the order with this seed.")] = None,
    until: Annotated[int | None, typer.Option(help="Stop after the command of this id.")] = None,
    dump: Annotated[Path | None, typer.Option(help="Save the tensors there, as .npz.")] = None,
    run_kernels: Annotated[
        bool, typer.Option("--run-kernels", help="Run the trace's CUDA source. Trust it first.")
    ] = False,
    max_memory: Annotated[int | None, typer.Option(min=1, help="Bytes for tensors.")] = None,
    max_steps: Annotated[int, typer.Option(min=1, help="Steps in nets and loops.")] = 10_000_000,
    as_json: AsJson = False,
) -> None:
    """Run a trace again, and name the first wrong result and the first NaN. Exits as check does."""
    from streamrt.cli import trace_text

    with _working("replaying") as progress:
        if dump and until is None:
            raise ValueError("--dump needs --until, the id of the command to stop at")
        if dump:
            refuse_replacing(dump, trace)
        report = streamrt.trace.replay(
            trace, device, schedules=schedules, seed=seed, until=until, run_kernels=run_kernels,
            max_memory=max_memory, max_steps=max_steps, progress=progress,
        )  # fmt: skip
        if dump:
            _dump(report, dump)
    _print(report, as_json, trace_text.replayed)
    if dump:
        typer.echo(f"Saved {', '.join(report.tensors) or 'no tensors'} in {dump}.", err=as_json)
    raise typer.Exit(0 if report.clean else 1)


def _dump(report: Any, path: Path) -> None:
    import numpy as np

    from streamrt._model.dtypes import BFLOAT16
    from streamrt._support.files import atomic_write

    if not report.values:
        raise ValueError("the trace has no values to dump; record it again with --values")
    # NumPy's format has no bfloat16, and float32 holds each one exactly.
    arrays = {
        name: array.astype(np.float32) if array.dtype == BFLOAT16 else array
        for name, array in report.tensors.items()
    }
    with atomic_write(path) as file:
        np.savez(file, **arrays)


def slice(  # noqa: A001
    trace: Trace,
    where: Annotated[list[str], typer.Option(metavar="KEY=VALUE", help="A value that was bound.")],
    output: Output,
    overwrite: Overwrite = False,
) -> None:
    """Cut out one request and all that it depended on, as a trace that replays alone."""
    with _working("slicing") as progress:
        wanted = dict(each.split("=", 1) for each in where if "=" in each)
        if len(wanted) < len(where):
            raise ValueError("write --where like request_id=42, and give each key once")
        count = streamrt.trace.slice(trace, output, wanted, overwrite=overwrite, progress=progress)
    typer.echo(f"Wrote {count:,} command{'s' * (count != 1)} to {output}.")


def export(trace: Trace, output: Output) -> None:
    """Write a trace as .json for Perfetto, or as an .svg picture."""
    with _working("exporting") as progress:
        streamrt.trace.export(trace, output, progress=progress)
