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
        self._users = 0  # Entries that hold the lock or wait for it.
        self._threshold = 0
        self.contenders = 0

    def __enter__(self) -> None:
        # Collection stops before the lock is taken, and resumes after it is given up.
        self._users += 1
        if threshold := gc.get_threshold()[0]:
            self._threshold = threshold
            gc.set_threshold(0)
        if not self._lock.acquire(blocking=False):
            self.contenders += 1
            try:
                self._lock.acquire()
            finally:
                self.contenders -= 1
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        self._lock.release()
        self._users -= 1
        self._resume_collection()

    def _resume_collection(self) -> None:
        if not gc.get_threshold()[0] and not self._users:
            threshold, self._threshold = self._threshold, 0
            gc.set_threshold(threshold)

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
        """The threads that held or wanted the lock do not exist in the child."""
        self._lock, self._depth, self._users, self.contenders = threading.RLock(), 0, 0, 0
        self._resume_collection()


lock = DriverLock()
