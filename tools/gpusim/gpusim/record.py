"""What the simulator saw the client do."""

import os
import sys
import traceback
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from gpusim.options import options


class BlockingCall(NamedTuple):
    call: str
    reason: str
    stack: str


calls: Counter[str] = Counter()
kernels: Counter[str] = Counter()
violations: list[str] = []
blocking: list[BlockingCall] = []


def _cover(kind: str, name: str) -> None:
    # One short append for each name: processes can share the file, and a killed one loses nothing.
    if options.coverage:
        with Path(options.coverage).open("a") as file:
            file.write(f"{kind} {name}\n")


def call(name: str) -> None:
    if name not in calls:
        _cover("call", name)
    calls[name] += 1


def kernel(name: str) -> None:
    if name not in kernels:
        _cover("kernel", name)
    kernels[name] += 1


def violation(message: str) -> None:
    violations.append(message)
    os.write(2, f"gpusim: {message}\n".encode())


def _on_event_loop() -> bool:
    probes = (("asyncio", "_get_running_loop"), ("trio.lowlevel", "in_trio_run"))
    return any(getattr(sys.modules.get(module), name, bool)() for module, name in probes)


def may_block(reason: str) -> None:
    """Note a call that can stall on hardware, whether or not it has to wait this time."""
    if not _on_event_loop():
        return
    frames = [(f.f_code, line) for f, line in traceback.walk_stack(sys._getframe())]
    name = next(code.co_name for code, _ in frames if code.co_name.startswith("cu"))
    ours = str(Path(__file__).parent) + os.sep
    callers = [
        f"{code.co_filename}:{line} in {code.co_name}"
        for code, line in frames
        if not code.co_filename.startswith(ours)
    ]
    blocking.append(BlockingCall(name, reason, "\n".join(callers[:8])))
