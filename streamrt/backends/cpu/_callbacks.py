"""The one Python thread that runs callbacks for the workers, which never take the GIL."""

import itertools
import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from streamrt._model.errors import OutOfMemoryError
from streamrt._support import log
from streamrt.backends.cpu import _native
from streamrt.backends.protocol import Callback

T = TypeVar("T")

_STOP = 0
_PAUSE_FOR_MEMORY = 0.01


def insist(function: Callable[[], T]) -> T:
    """Call until there is memory enough. Giving up would leave waiters hanging."""
    while True:
        try:
            return function()
        except (MemoryError, OutOfMemoryError):
            time.sleep(_PAUSE_FOR_MEMORY)


class Callbacks:
    """Callbacks by token. Workers post tokens to a mailbox, and the thread sleeps on its pipe."""

    def __init__(self) -> None:
        doorbell, ringer = os.pipe()
        self._mailbox = _native.Mailbox(ringer)
        self._tokens = itertools.count(_STOP + 1)
        self._waiting: dict[int, Callback] = {}
        self._thread = threading.Thread(
            target=self._serve, args=(doorbell,), name="streamrt-cpu-callbacks", daemon=True
        )
        try:
            self._thread.start()
        except RuntimeError:
            os.close(doorbell)
            raise

    def add(self, queue: _native.Queue, ticket: int, callback: Callback) -> int:
        """Call back when a ticket completes, which is now if it has. Return a token."""
        token = next(self._tokens)
        self._waiting[token] = callback
        try:
            watching = queue.watch(ticket, self._mailbox, token)
        except Exception:
            self.withdraw(token)
            raise
        if not watching:
            self._waiting.pop(token)()
        return token

    def withdraw(self, token: int) -> None:
        """Forget a callback whose ticket has not completed."""
        del self._waiting[token]

    def shutdown(self) -> None:
        """End the thread, without waiting long for a callback that is stuck."""
        if self._thread.is_alive():
            self._mailbox.post(_STOP)
            if self._thread is not threading.current_thread():
                self._thread.join(1)

    def _serve(self, doorbell: int) -> None:
        rings = bytearray(64)
        with open(doorbell, "rb", buffering=0) as pipe:
            while pipe.readinto(rings):
                for token in insist(self._mailbox.take):
                    if token == _STOP:
                        return
                    self._call(token)

    def _call(self, token: int) -> None:
        try:
            if callback := self._waiting.pop(token, None):
                callback()
        except BaseException as error:  # Every other waiter depends on this thread.
            log.warning("a completion callback raised", exc_info=error)
