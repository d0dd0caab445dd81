"""A bounded set of streams, lent to one request at a time."""

import itertools
import operator
import weakref
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import NoReturn, final

from streamrt._model.errors import OverloadError
from streamrt._runtime import ambient, janitor, loops, waiting
from streamrt._runtime import device as devices
from streamrt._runtime.device import Device, DeviceLike
from streamrt._runtime.line import Line
from streamrt._runtime.signals import Signal, lock
from streamrt._runtime.stream import Stream
from streamrt.backends.protocol import Queue

_numbers = itertools.count(1)


@final
class StreamPool:
    """Lends at most `size` streams at once, first come first served.

    With `max_waiting` tasks already in the queue, `acquire` raises OverloadError.
    """

    def __init__(
        self, size: int, device: DeviceLike | None = None, max_waiting: int | None = None
    ) -> None:
        self._size = self._available = operator.index(size)
        if size < 1:
            raise ValueError(f"size must be 1 or more, not {size}")
        if max_waiting is not None and operator.index(max_waiting) < 0:
            raise ValueError(f"max_waiting must be None, or 0 or more, not {max_waiting}")
        self._max_waiting = max_waiting
        self._device = ambient.current_device() if device is None else devices.device(device)
        self._waiters: dict[Signal, None] = {}
        self._idle: list[Queue] = []
        weakref.finalize(self, janitor.later, partial(_destroy, self._device, self._idle))

    @property
    def device(self) -> Device:
        """The device of the streams."""
        return self._device

    @property
    def size(self) -> int:
        """The number of streams."""
        return self._size

    @property
    def available(self) -> int:
        """How many streams are neither lent nor finishing a borrower's work."""
        return self._available

    @property
    def waiting(self) -> int:
        """How many tasks are waiting for a stream."""
        return len(self._waiters)

    @asynccontextmanager
    async def acquire(self) -> AsyncIterator[Stream]:
        """Wait for a stream, and own it as `async with Stream()` does.

        It goes back to the pool once its work has ended, however the block was left.
        """
        ambient.refuse_in_capture("acquire()")
        await loops.running().raise_if_cancelled()
        turn = self._join()
        try:
            await waiting.park(turn)
            if not self._device._opened:
                await self._device.prepare()
            stream = self._lend()
        except BaseException:
            with lock:
                if turn.fired:
                    self._pass_on()
                else:
                    del self._waiters[turn]
            raise
        async with stream:
            yield stream

    def _join(self) -> Signal:
        """Return a signal that fires when a place is ours."""
        turn = Signal()
        with lock:
            self._device._check()
            if self._available:
                self._available -= 1
                turn.fire()
            elif self._max_waiting is not None and len(self._waiters) >= self._max_waiting:
                raise OverloadError(
                    f"all {self._size} streams of the pool are busy and {len(self._waiters)} "
                    "tasks are waiting; try again later, or raise size or max_waiting"
                )
            else:
                self._waiters[turn] = None
        return turn

    def _pass_on(self) -> None:
        if self._waiters:
            turn = next(iter(self._waiters))
            del self._waiters[turn]
            turn.fire()
        else:
            self._available += 1

    def _lend(self) -> Stream:
        # Only the device's queue is reused. Each borrower gets a line of its own, so neither its
        # failures nor the tasks that it left behind can reach the next one.
        with lock:
            device = self._device
            device._check()
            queue = self._idle.pop() if self._idle else device._processor.create_queue(0)
            line = Line(device, queue, f"pooled-{next(_numbers)}", "auto")
            line.lender = self._take_back
        return Stream._adopt(line)

    def _take_back(self, queue: Queue) -> None:
        self._idle.append(queue)
        self._pass_on()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a pool cannot be copied or pickled; share it, or make another StreamPool")

    def __repr__(self) -> str:
        return (
            f"<streamrt.StreamPool on {self._device}: {self._available} of {self._size} "
            f"available, {len(self._waiters)} waiting>"
        )


def _destroy(device: Device, queues: list[Queue]) -> None:
    with lock:
        while queues:
            device._destroy_queue(queues.pop())
