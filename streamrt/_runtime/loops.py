"""Two small adapters that park a task natively, one for trio and one for asyncio.

A common layer would not do: anyio has no hook for an aborted wait, and asyncio's own
cancellation pierces its shields. Neither library is imported until a task of its own calls in.
"""

import sys
import threading
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from functools import cache
from time import perf_counter
from typing import Any, Protocol

import sniffio

from streamrt._runtime.signals import Signal

_TURN = 200e-6
"""Seconds for which an asyncio task may go on without yielding."""


class Adapter(Protocol):
    """What the runtime needs of an event loop."""

    def checkpoint(self) -> Awaitable[None] | None:
        """Return what to await, if anything, to let other tasks run and to meet a cancellation."""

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
        self._turn = (0, 0.0)

    def checkpoint(self) -> Awaitable[None] | None:
        # On asyncio, awaiting what has finished does not yield. We yield now and then all the
        # same, or a task that only ever finds its work done would starve the loop.
        task = self._asyncio.current_task()
        holder, deadline = self._turn
        if task and id(task) == holder and perf_counter() < deadline and not task.cancelling():
            return None
        self._turn = id(task), perf_counter() + _TURN
        return self.pause()

    def pause(self) -> Awaitable[None]:
        return self._asyncio.sleep(0)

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
    # Trio names itself in sniffio's thread-local, and sniffio's search for asyncio is slow.
    library = sniffio.thread_local.name
    if library is None and (asyncio := sys.modules.get("asyncio")) and asyncio._get_running_loop():
        library = "asyncio"
    return _adapter(library or sniffio.current_async_library())


def interrupt_check() -> Callable[[], None]:
    """Return a function that raises if Ctrl-C has come since, for a wait that blocks the loop.

    Under `asyncio.run`, Ctrl-C raises nothing: it cancels the main task, which is not listening.
    """
    asyncio = sys.modules.get("asyncio")
    tasks: Collection[Any] = asyncio.all_tasks() if asyncio and asyncio._get_running_loop() else ()
    cancels = sum(task.cancelling() for task in tasks)
    running = current_task()

    def check() -> None:
        if asyncio and sum(task.cancelling() for task in tasks) > cancels:
            mine = any(task.cancelling() and task is running for task in tasks)
            raise asyncio.CancelledError if mine else KeyboardInterrupt

    return check


def current_task() -> object:
    """Return the running task, or the thread if there is none."""
    try:
        library = sniffio.current_async_library()
    except sniffio.AsyncLibraryNotFoundError:
        return threading.current_thread()
    module = sys.modules[library]
    return module.lowlevel.current_task() if library == "trio" else module.current_task()
