"""Bounded pools of helper threads."""

import os
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

from streamrt._support import log

_IDLE = 2.0
"""Seconds without work after which a thread ends."""


class Workers:
    """Threads that come and go with demand, up to a limit, and run functions in the order given.

    ThreadPoolExecutor would not do: the interpreter joins its threads at exit, so one stuck
    function would hang the program, and a finaliser cannot safely submit to it.
    """

    def __init__(self, name: str, limit: int) -> None:
        self._name = name
        self._limit = limit
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._work: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._lock = threading.RLock()
        self._threads = 0
        self._unfinished = 0

    @property
    def crowded(self) -> bool:
        """Whether a function is waiting for a thread."""
        return self._unfinished > self._limit

    def submit(self, function: Callable[[], object]) -> None:
        """Run `function` soon. It is safe to call this from a finaliser."""
        with self._lock:
            self._unfinished += 1
            grow = self._threads < min(self._unfinished, self._limit)
            self._threads += grow
        self._work.put(function)
        if grow:
            self._grow()

    def _grow(self) -> None:
        try:
            threading.Thread(target=self._serve, name=f"streamrt-{self._name}", daemon=True).start()
        except RuntimeError:  # A thread that never started must not keep its place for ever.
            with self._lock:
                self._threads -= 1
                if not self._threads:
                    raise

    def _serve(self) -> None:
        while True:
            try:
                self._run(self._work.get(timeout=_IDLE))
            except Empty:
                with self._lock:
                    if self._threads > self._unfinished:
                        self._threads -= 1
                        return

    def _run(self, function: Callable[[], object]) -> None:
        try:
            function()
        except Exception as error:
            log.warning("a helper thread raised", pool=self._name, exc_info=error)
        with self._lock:
            self._unfinished -= 1


compilers = Workers("compile", 4)
"""Compiles, module loads and graph builds, which may wait for a busy device."""

chores = Workers("chore", 4)
"""Host copies, pinned allocations and frees."""
