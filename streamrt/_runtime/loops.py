"""Two small adapters that park a task natively, one for trio and one for asyncio.

A common layer would not do: anyio has no hook for an aborted wait, and asyncio's own
cancellation pierces its shields. Neither library is imported until a task of its own calls in.
"""

import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache
from time import perf_counter
from typing import Protocol

import sniffio

from streamrt._runtime import interrupts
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
        for function in interrupts.marked:
            lowlevel.enable_ki_protection(function)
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
def _adapter(library: str | None) -> Adapter:
    if library not in {"trio", "asyncio"}:
        raise RuntimeError("streamrt's awaits need a running trio or asyncio event loop")
    return _Trio() if library == "trio" else _Asyncio()


def _library() -> str | None:
    """Return the library whose loop is running on this thread.

    Sniffio's own search is slower, and believes a context variable that threads inherit.
    """
    library = sniffio.thread_local.name
    if library is None and (asyncio := sys.modules.get("asyncio")) and asyncio._get_running_loop():
        return "asyncio"
    return library


def running() -> Adapter:
    """Return the adapter for the loop that is running this task."""
    return _adapter(_library())


def interrupt_check() -> Callable[[], None]:
    """Return a function that raises if Ctrl-C has come since, for a wait that blocks the loop.

    Under `asyncio.run`, Ctrl-C raises nothing: it cancels the main task, which is not listening.
    """
    if _library() != "asyncio":
        return lambda: None
    import asyncio

    cancels = {task: task.cancelling() for task in asyncio.all_tasks()}

    def check() -> None:
        for task, before in cancels.items():
            if task.cancelling() > before:
                raise asyncio.CancelledError if task is current_task() else KeyboardInterrupt

    return check


def current_task() -> object:
    """Return the running task, or the thread if there is none."""
    match _library():
        case "trio":
            return sys.modules["trio"].lowlevel.current_task()
        case "asyncio" if task := sys.modules["asyncio"].current_task():
            return task
        case _:
            return threading.current_thread()
