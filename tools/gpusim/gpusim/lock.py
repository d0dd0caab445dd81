"""The one lock over all simulated state."""

import gc
import threading
from collections.abc import Callable


class DriverLock:
    """Re-entrant, and suspends automatic garbage collection while it is held.

    A real driver runs no Python, so a client's finalisers never start in the middle of it. Here
    they would find the state half changed, or take the client's locks in an impossible order.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._depth = 0
        self._threshold = 0
        self.contenders = 0

    def __enter__(self) -> None:
        if not self._lock.acquire(blocking=False):
            self.contenders += 1
            try:
                self._lock.acquire()
            finally:
                self.contenders -= 1
        if not self._depth:
            self._threshold = gc.get_threshold()[0]
            gc.set_threshold(0)
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth and not gc.get_threshold()[0]:
            gc.set_threshold(self._threshold)
        self._lock.release()

    def released(self, wait: Callable[[], object]) -> None:
        """Let go of the lock altogether for the length of `wait`."""
        depth = self._depth
        for _ in range(depth):
            self.__exit__()
        try:
            wait()
        finally:
            for _ in range(depth):
                self.__enter__()

    def after_fork(self) -> None:
        """The thread that held the lock does not exist in the child."""
        if self._depth:
            gc.set_threshold(self._threshold)
        self._lock, self._depth, self.contenders = threading.RLock(), 0, 0


lock = DriverLock()
