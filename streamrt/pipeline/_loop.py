"""The little that a pipeline needs of its event loop, in the loop's own primitives for speed."""

import asyncio
import signal
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import suppress
from contextvars import Context, copy_context
from types import coroutine
from typing import Any, Protocol, TypeVar, cast

import sniffio

T = TypeVar("T")

_spawned: set["asyncio.Task[None]"] = set()
"""asyncio itself keeps only weak references to its tasks."""


class Flag(Protocol):
    """A trio or asyncio Event."""

    def set(self) -> None:
        """Wake the waiters, now and from now on."""

    def is_set(self) -> bool:
        """Return whether it was set."""

    async def wait(self) -> object:
        """Wait until it is set."""


class Loop:
    """The running event loop, which any thread can ask to call a function."""

    flag: Callable[[], Flag]
    checkpoint: Callable[[], Awaitable[None]]
    _schedule: Callable[[Callable[[], None]], object]

    def __init__(self) -> None:
        self._on_trio = sniffio.current_async_library() == "trio"
        if self._on_trio:
            import trio

            self.flag, self.checkpoint = trio.Event, trio.lowlevel.checkpoint
            self._schedule = trio.lowlevel.current_trio_token().run_sync_soon
        else:
            self.flag, self.checkpoint = asyncio.Event, lambda: asyncio.sleep(0)
            self._schedule = asyncio.get_running_loop().call_soon_threadsafe
        self._calls: deque[tuple[Callable[..., object], tuple[object, ...]]] = deque()
        self._scheduled = False
        self._thread = threading.get_ident()

    def is_here(self) -> bool:
        """Return whether the caller is on the loop's thread."""
        return threading.get_ident() == self._thread

    def spawn(self, function: Callable[..., Coroutine[Any, Any, None]], *args: object) -> None:
        """Start a task that has no parent, which the loop cancels when it ends."""
        name = "streamrt pipeline"
        if self._on_trio:
            import trio

            trio.lowlevel.spawn_system_task(function, *args, name=name, context=copy_context())
        else:
            task = asyncio.create_task(function(*args), name=name)
            _spawned.add(task)
            task.add_done_callback(_spawned.discard)

    def interrupt_main_task(self) -> None:
        """Pass on a KeyboardInterrupt from a spawned task. asyncio has done so itself."""
        if self._on_trio:
            signal.raise_signal(signal.SIGINT)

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


class Bell:
    """Wakes the tasks that wait for a condition to change. Use it on the loop."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._flag: Flag | None = None

    def ring(self) -> None:
        """Wake whoever is waiting now."""
        if self._flag is not None:
            self._flag.set()
            self._flag = None

    async def wait(self) -> None:
        """Wait for the next ring."""
        if self._flag is None:
            self._flag = self._loop.flag()
        await self._flag.wait()


@coroutine
def within(context: Context, work: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
    """Await a coroutine under other context variables, without the cost of a task for it."""
    resume: Callable[[Any], Any] = work.send
    message = None
    while True:
        try:
            request = context.run(resume, message)
        except StopIteration as stop:
            return cast("T", stop.value)
        try:
            resume, message = work.send, (yield request)
        except BaseException as error:
            resume, message = work.throw, error
