"""The one Python thread that runs callbacks for the workers, which never take the GIL."""

import itertools
import os
import threading

from streamrt._support import log
from streamrt.backends.cpu import _native
from streamrt.backends.protocol import Callback

_STOP = 0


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
        self._thread.start()

    def add(self, queue: _native.Queue, ticket: int, callback: Callback) -> None:
        """Call back when a ticket completes, which is now if it has."""
        token = next(self._tokens)
        self._waiting[token] = callback
        if not queue.watch(ticket, self._mailbox, token):
            self._waiting.pop(token)()

    def shutdown(self) -> None:
        """End the thread, without waiting long for a callback that is stuck."""
        if self._thread.is_alive():
            self._mailbox.post(_STOP)
            if self._thread is not threading.current_thread():
                self._thread.join(1)

    def _serve(self, doorbell: int) -> None:
        with open(doorbell, "rb", buffering=0) as pipe:
            while pipe.read(64):
                for token in self._mailbox.take():
                    if token == _STOP:
                        return
                    self._call(token)

    def _call(self, token: int) -> None:
        try:
            self._waiting.pop(token)()
        except BaseException as error:  # Every other waiter depends on this thread.
            log.warning("a completion callback raised", exc_info=error)
