"""One compile by NVRTC, in this process or in a child.

NVRTC cannot be interrupted, parses under a lock that all its threads share, and may crash a process
that exits around it. So a source that could take any time goes to a child, which runs this file as
a script. To start quickly, it imports nothing of streamrt.
"""

import contextlib
import ctypes
import importlib
import marshal
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

bindings: Any = importlib.import_module("cuda.bindings.nvrtc")

_PR_SET_PDEATHSIG = 1
_POLL = 0.05
"""Seconds between asking whether a child's work is still wanted."""


class Request(NamedTuple):
    """What to compile. `entry` is the C++ name of a function whose symbol is wanted, or empty."""

    file: bytes
    text: bytes
    headers: dict[bytes, bytes]
    options: list[bytes]
    entry: bytes


class Reply(NamedTuple):
    """The compiler's status and log. The image is empty unless it succeeded."""

    status: str
    log: str
    image: bytes = b""
    symbol: bytes = b""


def call(function: Callable[..., Any], *arguments: object) -> Any:
    """Call NVRTC and return its results. Raise RuntimeError, as the bindings do without it."""
    status, *results = function(*arguments)
    if status:
        raise RuntimeError(f"{function.__name__} failed with {status.name}")
    return results[0] if len(results) == 1 else results


def compile_here(request: Request) -> Reply:
    """Compile on this thread. Blocks."""
    file, text, headers, options, entry = request
    included = len(headers), list(headers.values()), list(headers)
    program = call(bindings.nvrtcCreateProgram, text, file, *included)
    try:
        if entry:
            call(bindings.nvrtcAddNameExpression, program, entry)
        (status,) = bindings.nvrtcCompileProgram(program, len(options), options)
        output = bytearray(call(bindings.nvrtcGetProgramLogSize, program))
        call(bindings.nvrtcGetProgramLog, program, output)
        log = output.decode(errors="replace").rstrip("\0\n")
        if status:
            return Reply(status.name, log)
        image = bytearray(call(bindings.nvrtcGetCUBINSize, program))
        call(bindings.nvrtcGetCUBIN, program, image)
        symbol = call(bindings.nvrtcGetLoweredName, program, entry) if entry else b""
        return Reply(status.name, log, bytes(image), symbol)
    finally:
        bindings.nvrtcDestroyProgram(program)


def compile_apart(request: Request, give_up: Callable[[], bool]) -> Reply:
    """Compile in a child that dies with this thread, or raise ChildProcessError. Blocks.

    Once `give_up` says so, kill the child and raise InterruptedError.
    """
    if give_up():
        raise InterruptedError
    # The reply follows the request in one file. On stdout, a site hook's print could spoil it.
    with tempfile.TemporaryFile() as exchange:
        sent = exchange.write(marshal.dumps(tuple(request)))
        exchange.seek(0)
        with subprocess.Popen(
            [sys.executable or "", "-P", __file__, str(os.getpid()), *_libraries()],
            stdin=exchange,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            env={**os.environ, "PYTHONPATH": _search_path()},
            start_new_session=True,  # A program may handle the terminal's Ctrl-C and go on.
        ) as child:
            try:
                output = _output_of(child, give_up)
            finally:
                child.kill()
        exchange.seek(sent)
        if not child.returncode and (reply := exchange.read()):
            return Reply(*marshal.loads(reply))
    raise ChildProcessError(f"its process ended with status {child.returncode}\n{output}".strip())


def _output_of(child: subprocess.Popen[str], give_up: Callable[[], bool]) -> str:
    while not give_up():
        with contextlib.suppress(subprocess.TimeoutExpired):
            return child.communicate(timeout=_POLL)[0]
    raise InterruptedError


def _libraries() -> list[str]:
    """Return the files of this process's NVRTC. Left to itself, a child could find another."""
    path = importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("nvrtc").abs_path
    # NVRTC 13.0 does not look beside itself for its second half.
    builtins = "libnvrtc-builtins.so.{}.{}".format(*call(bindings.nvrtcVersion))
    return [*map(str, Path(path).parent.glob(builtins)), path]


def _search_path() -> str:
    """Return our path behind the standard library, so that a program's types.py hides nothing."""
    standard = sysconfig.get_path("stdlib")
    paths = standard, f"{standard}/lib-dynload", *map(str, sys.path)
    return os.pathsep.join(filter(os.path.exists, paths))


def _serve(parent: int, libraries: list[str]) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() == parent:  # Otherwise it died before we asked.
        for library in libraries:
            ctypes.CDLL(library)
        with os.fdopen(0, "r+b") as exchange:
            request = Request(*marshal.loads(exchange.read()))
            exchange.write(marshal.dumps(tuple(compile_here(request))))


if __name__ == "__main__":
    _serve(int(sys.argv[1]), sys.argv[2:])
