"""Two small adapters that park a task natively, one for trio and one for asyncio.

A common layer would not do: anyio has no hook for an aborted wait, and asyncio's own
cancellation pierces its shields. Neither library is imported until a task of its own calls in.
"""

import sys
import threading
from collections.abc import Awaitable
from contextlib import suppress
from functools import cache
from typing import Protocol

import sniffio

from streamrt._runtime.signals import Signal


class Adapter(Protocol):
    """What the runtime needs of an event loop."""

    def checkpoint(self) -> Awaitable[None]:
        """Let other tasks run, and raise if this one is cancelled."""

    async def raise_if_cancelled(self) -> None:
        """The first half of a checkpoint, for before an action."""

    def pause(self) -> Awaitable[None]:
        """The second half, for after it."""

    async def park(self, signal: Signal) -> None:
        """Sleep until a signal fires or the task is cancelled."""


class _Trio:
    def __init__(self) -> None:
        from trio import RunFinishedError, lowlevel

        self._lowlevel = lowlevel
        self._finished = RunFinishedError
        self.checkpoint = lowlevel.checkpoint
        self.raise_if_cancelled = lowlevel.checkpoint_if_cancelled
        self.pause = lowlevel.cancel_shielded_checkpoint

    async def park(self, signal: Signal) -> None:
        lot, token = self._lowlevel.ParkingLot(), self._lowlevel.current_trio_token()

        def wake() -> None:
            with suppress(self._finished):
                token.run_sync_soon(lot.unpark_all)

        signal.subscribe(wake)
        try:
            await lot.park()
        finally:
            signal.unsubscribe(wake)


class _Asyncio:
    def __init__(self) -> None:
        import asyncio

        self._asyncio = asyncio

    def checkpoint(self) -> Awaitable[None]:
        return self._asyncio.sleep(0)

    pause = checkpoint

    async def raise_if_cancelled(self) -> None:
        """Do nothing: asyncio delivers a cancellation only where a task yields."""

    async def park(self, signal: Signal) -> None:
        loop = self._asyncio.get_running_loop()
        future = loop.create_future()

        def resolve() -> None:
            if not future.done():
                future.set_result(None)

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(resolve)

        signal.subscribe(wake)
        try:
            await future
        finally:
            signal.unsubscribe(wake)


@cache
def _adapter(library: str) -> Adapter:
    if library not in {"trio", "asyncio"}:
        raise RuntimeError(f"streamrt runs on trio and asyncio, not on {library}")
    return _Trio() if library == "trio" else _Asyncio()


def running() -> Adapter:
    """Return the adapter for the loop that is running this task."""
    return _adapter(sniffio.current_async_library())


def current_task() -> object:
    """Return the running task, or the thread if there is none."""
    try:
        library = sniffio.current_async_library()
    except sniffio.AsyncLibraryNotFoundError:
        return threading.current_thread()
    module = sys.modules[library]
    return module.lowlevel.current_task() if library == "trio" else module.current_task()
