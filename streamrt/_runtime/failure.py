"""Why commands failed, and seeing that somebody hears of each failure."""

import inspect
import os
import threading
import traceback
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING
from weakref import WeakSet

import numpy as np

from streamrt._model.errors import DeviceLostError, StreamError, StreamrtError, summary
from streamrt._model.site import Site, describe
from streamrt._runtime import janitor
from streamrt._runtime.signals import lock
from streamrt._support import log

if TYPE_CHECKING:
    from streamrt._runtime.line import Line

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

_unreported: "WeakSet[Failure]" = WeakSet()
_unlogged: deque[tuple[str, BaseException | None]] = deque()
_logging = threading.Lock()
_exiting = False


class Failure:
    """Why one command did not write its outputs. All that it spoils in turn shares this object."""

    def __init__(
        self, name: str, site: Site, what: str, cause: BaseException | None = None
    ) -> None:
        self._name = name
        self._site = site
        self._what = what
        self.cause = cause
        self.received = False
        self.keepers: WeakSet[Line] = WeakSet()
        """The lines that have it ready for `drain` to raise."""
        self.origin = 0
        """The position of the enqueue in which it arose, once a stream has met it."""
        if cause is not None:
            _let_go(cause)
            _unreported.add(self)

    @classmethod
    def raised(cls, name: str, site: Site, cause: BaseException) -> "Failure":
        """Return the failure of a command that raised."""
        return cls(name, site, f"failed: {summary(cause)}", cause)

    def __str__(self) -> str:
        return f"{self._name} at {describe(self._site)} {self._what}"

    def excuse(self) -> None:
        """Note that the program knows of the failure, so that no stream need keep it."""
        with lock:
            self.received = True
            while self.keepers:
                self.keepers.pop().failures.pop(self, None)

    def receive(self) -> StreamrtError:
        """Return the exception for a waiter to raise."""
        self.excuse()
        kind = DeviceLostError if isinstance(self.cause, DeviceLostError) else StreamError
        error = kind(str(self))
        error.__cause__ = self.cause
        return error

    def report(self) -> None:
        """Have the failure logged if nobody has received it, though not in this finaliser."""
        # Abandoned work, which has no cause, is no news, and a lost device was logged already.
        if not (self.received or _exiting or isinstance(self.cause, DeviceLostError | None)):
            self.received = True
            _unlogged.append((str(self), self.cause))
            janitor.later(_log_unreceived)

    __del__ = report


def _let_go(error: BaseException) -> None:
    """Take from an exception what would keep the failed command's tensors alive.

    It could be for ever: spoiled memory refers to its failure, and the collector cannot see
    through a NumPy array to the lease that closes the cycle.
    """
    todo, seen = [error], set()
    while todo:
        error = todo.pop()
        seen.add(id(error))
        for frame, _ in traceback.walk_tb(error.__traceback__):
            # Clearing a suspended generator would close it, and a running frame refuses.
            if not frame.f_code.co_flags & _RESUMABLE:
                with suppress(RuntimeError):
                    frame.clear()
        if isinstance(error, AttributeError):
            error.obj = None
        if any(isinstance(value, np.ndarray) for value in (*error.args, *vars(error).values())):
            with suppress(AttributeError):  # a frozen dataclass
                error.args = tuple(map(_detached, error.args))
            vars(error).update({key: _detached(value) for key, value in vars(error).items()})
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        linked = (error.__cause__, error.__context__, *members)
        todo += [each for each in linked if each is not None and id(each) not in seen]


def _detached(value: object) -> object:
    return value.copy() if isinstance(value, np.ndarray) and value.base is not None else value


def _log_unreceived() -> None:
    with _logging:
        while _unlogged:
            failure, cause = _unlogged.popleft()
            log.warning("nobody awaited a failed command", failure=failure, exc_info=cause)


def report_for_the_last_time() -> None:
    """Log what nobody has received. Later failures come of the interpreter's exit itself."""
    global _exiting
    for failure in list(_unreported):
        failure.report()
    _log_unreceived()
    _exiting = True


def _forget_in_child() -> None:
    """Leave the parent's failures for the parent to report."""
    _logging._at_fork_reinit()  # type: ignore[attr-defined]
    _unlogged.clear()
    for failure in _unreported:
        failure.received = True


os.register_at_fork(after_in_child=_forget_in_child)


class FailedError(Exception):
    """Carries a failure that is already described out of a command's `perform`."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure
