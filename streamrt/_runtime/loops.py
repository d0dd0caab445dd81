"""Two small adapters that use an event loop's own primitives, one for trio and one for asyncio.

A common layer would not do: anyio has no hook for an aborted wait, and asyncio's own
cancellation pierces its shields. Neither library is imported until a task of its own calls in.
"""

import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from contextvars import copy_context
from functools import cache
from signal import SIGINT, raise_signal
from time import perf_counter
from typing import Any, Protocol, TypeAlias

import sniffio

from streamrt._runtime import interrupts
from streamrt._runtime.signals import Signal

_TURN = 200e-6
"""Seconds for which an asyncio task may go on without yielding."""


_AsyncFunction: TypeAlias = Callable[[], Coroutine[Any, Any, None]]
_Scheduler: TypeAlias = Callable[[Callable[[], object]], object]


class Flag(Protocol):
    """A trio or asyncio Event."""

    def set(self) -> None:
        """Wake the waiters, now and from now on."""

    def is_set(self) -> bool:
        """Return whether it was set."""

    async def wait(self) -> object:
        """Wait until it is set."""


class Adapter(Protocol):
    """What streamrt needs of an event loop."""

    def flag(self) -> Flag:
        """Return a new event of the library's own."""

    def full_checkpoint(self) -> Awaitable[None]:
        """Always let other tasks run, and meet a cancellation."""

    def checkpoint(self) -> Awaitable[None] | None:
        """Return what to await, if anything, to let other tasks run and to meet a cancellation."""

    async def raise_if_cancelled(self) -> None:
        """The first half of a checkpoint, for before an action."""

    def pause(self) -> Awaitable[None]:
        """The second half, for after it."""

    async def park(self, signal: Signal) -> None:
        """Sleep until a signal fires or the task is cancelled."""

    def scheduler(self) -> _Scheduler:
        """Return a function by which any thread has this loop call another.

        It raises RuntimeError once the loop has ended.
        """

    def spawn(self, function: _AsyncFunction, name: str) -> None:
        """Start a task that has no parent, which the loop cancels when it ends."""

    def interrupt_main_task(self) -> None:
        """Pass on a KeyboardInterrupt from a spawned task."""


class _Trio:
    def __init__(self) -> None:
        from trio import Event, RunFinishedError, lowlevel

        self._lowlevel = lowlevel
        self._finished = RunFinishedError
        for function in interrupts.marked:
            lowlevel.enable_ki_protection(function)
        self.flag = Event
        self.checkpoint = self.full_checkpoint = lowlevel.checkpoint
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

    def scheduler(self) -> _Scheduler:
        return self._lowlevel.current_trio_token().run_sync_soon

    def spawn(self, function: _AsyncFunction, name: str) -> None:
        self._lowlevel.spawn_system_task(function, name=name, context=copy_context())

    def interrupt_main_task(self) -> None:
        raise_signal(SIGINT)


class _Asyncio:
    def __init__(self) -> None:
        import asyncio

        self._asyncio = asyncio
        self._turn = (0, 0.0)
        self._spawned: set[object] = set()  # asyncio keeps only weak references to its tasks
        self.flag = asyncio.Event
        self.full_checkpoint = self.pause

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

    def scheduler(self) -> _Scheduler:
        return self._asyncio.get_running_loop().call_soon_threadsafe

    def spawn(self, function: _AsyncFunction, name: str) -> None:
        task = self._asyncio.create_task(function(), name=name)
        self._spawned.add(task)
        task.add_done_callback(self._spawned.discard)

    def interrupt_main_task(self) -> None:
        """Do nothing: asyncio has passed it on itself."""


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


class Loop:
    """The event loop that is running now, which any thread can ask to call a function."""

    def __init__(self) -> None:
        self.adapter = running()
        self.flag = self.adapter.flag
        self.checkpoint = self.adapter.full_checkpoint
        self._schedule = self.adapter.scheduler()
        self._calls: deque[tuple[Callable[..., object], tuple[object, ...]]] = deque()
        self._scheduled = False
        self._thread = threading.get_ident()

    def is_here(self) -> bool:
        """Return whether the caller is on the loop's thread."""
        return threading.get_ident() == self._thread

    def soon(self, function: Callable[..., object], *args: object) -> None:
        """Call a function on the loop, in order. A burst of calls costs one wake-up."""
        self._calls.append((function, args))
        if not self._scheduled:
            self._scheduled = True
            with suppress(RuntimeError):  # a thread has outlived the loop
                self._schedule(self._run_calls)

    def _run_calls(self) -> None:
        self._scheduled = False
        for _ in range(len(self._calls)):
            function, args = self._calls.popleft()
            function(*args)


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
