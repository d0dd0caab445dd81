"""The helper threads that are inside the program's own functions, which the exit has to end.

The exiting interpreter kills a thread that asks for the GIL. Inside a C++ library, such as
PyTorch, that aborts the process.
"""

import ctypes
import os
import threading
from collections.abc import Callable
from typing import TypeVar

from streamrt._support.threads import wait_while

T = TypeVar("T")

_GRACE = 1.0

_raise_in = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.py_object)(
    ("PyThreadState_SetAsyncExc", ctypes.pythonapi)
)


class _UserCode:
    """Put `with` around a function of the program's, on a helper thread."""

    def __init__(self) -> None:
        self._threads: set[int] = set()
        os.register_at_fork(after_in_child=self._threads.clear)

    def __enter__(self) -> None:
        self._threads.add(threading.get_ident())

    def __exit__(self, *exc_info: object) -> None:
        self._threads.discard(threading.get_ident())

    def run(self, function: Callable[[], T]) -> T:
        """Call such a function."""
        with self:
            return function()

    def end(self) -> None:
        """Raise SystemExit in the functions that are running, and give them a moment to leave."""
        for thread in self._threads.copy():
            _raise_in(thread, SystemExit)
        wait_while(lambda: self._threads, _GRACE)


user_code = _UserCode()
