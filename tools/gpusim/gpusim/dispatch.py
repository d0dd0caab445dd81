"""Where calls from libcuda.so.1 arrive."""

import atexit
import ctypes
import importlib
import os
import pkgutil
import traceback
from collections import Counter
from collections.abc import Callable

import gpusim
from gpusim import api, captures, record
from gpusim.errors import CudaError, Status
from gpusim.lock import lock
from gpusim.machine import process, thread
from gpusim.marshal import Call, decoder
from gpusim.options import options
from gpusim.versions import REVISED

CALLS: dict[str, Call] = {
    name: function
    for module in pkgutil.iter_modules(api.__path__, "gpusim.api.")
    for name, function in vars(importlib.import_module(module.name)).items()
    if name.startswith("cu") and name[2].isupper()
}
BEFORE_INIT = {"cuInit", "cuDriverGetVersion", "cuGetErrorName", "cuGetErrorString"}

_exiting = False


def bind(symbol: str, version: int) -> Callable[[bytes], int]:
    """Make the handler of one entry point. It takes the packed arguments and gives a CUresult."""
    name = symbol.removesuffix("_v2")
    revised = name in REVISED and (symbol != name or version >= REVISED[name])
    function = CALLS.get(f"{name}_v2" if revised else name, _missing)
    decode = decoder(function)
    needs_init = name not in BEFORE_INIT

    def handler(words: bytes) -> int:
        with lock:
            try:
                record.call(name)
                if needs_init and not process.initialised:
                    raise CudaError(Status.NOT_INITIALIZED)
                if thread.in_host_function:
                    raise CudaError(Status.NOT_PERMITTED, "a host function may not call CUDA")
                if name in captures.UNSAFE:
                    captures.check_unsafe_call()
                function(*decode(words))
            except CudaError as error:
                if error.reason:
                    record.violation(f"{name}: {Status(error.status).name}: {error.reason}")
                return error.status
            except Exception:
                record.violation(f"{name}: the simulator itself failed:\n{traceback.format_exc()}")
                return Status.UNKNOWN
            finally:
                if _exiting:
                    _report()
        return Status.SUCCESS

    return handler


def _missing() -> None:
    raise CudaError(Status.NOT_SUPPORTED, "not simulated; add it to tools/gpusim/gpusim/api")


def _report() -> None:
    """Leave the report with the library. Exit handlers that run after ours can still change it."""
    global _exiting
    _exiting = True
    lines = []
    if options.report_leaks and not process.forked:
        lines += [f"leaked {count} {kind}" for kind, count in gpusim.live_handles().items()]
        lines += [
            f"leaked {each.size} bytes of {each.kind} memory at {each.address:#x}"
            for each in gpusim.live_allocations()
        ]
    if options.report_blocking:
        lines += [
            f"{each.call} on an event loop, {count} time(s): {each.reason}\n{each.stack}"
            for each, count in Counter(record.blocking).items()
        ]
    text = "".join(f"gpusim: {line}\n" for line in lines)
    ctypes.PyDLL(options.library).gpusim_complain_at_exit(text.encode())


def _after_fork() -> None:
    lock.after_fork()
    record.blocking.clear()
    process.forked = process.forked or process.initialised
    process.initialised = False


os.register_at_fork(after_in_child=_after_fork)
if options.report_leaks or options.report_blocking:
    atexit.register(_report)
