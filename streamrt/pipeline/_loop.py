"""The little that a pipeline needs of its event loop, in the loop's own primitives for speed."""

import asyncio
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import suppress
from contextvars import Context
from types import coroutine
from typing import Any, Protocol

import sniffio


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
        if sniffio.current_async_library() == "trio":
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
def within(context: Context, work: Coroutine[Any, Any, None]) -> Generator[Any, Any, None]:
    """Await a coroutine under other context variables, without the cost of a task for it."""
    resume: Callable[[Any], Any] = work.send
    message = None
    while True:
        try:
            request = context.run(resume, message)
        except StopIteration:
            return
        try:
            resume, message = work.send, (yield request)
        except BaseException as error:
            resume, message = work.throw, error
