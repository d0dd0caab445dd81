"""Streams: ordered queues of work on one device."""

import itertools
import operator
import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import ClassVar, NoReturn, Protocol, Self, cast, final, get_args

from streamrt._model.errors import OverloadError
from streamrt._model.site import Site, caller
from streamrt._runtime import ambient, janitor, waiting
from streamrt._runtime.call import Call
from streamrt._runtime.device import Device, DeviceLike
from streamrt._runtime.event import Event
from streamrt._runtime.line import Line, Ordering, Stamp
from streamrt._runtime.scopes import Scope
from streamrt._runtime.signals import lock
from streamrt._runtime.submit import send
from streamrt._runtime.tensor import Tensor
from streamrt.backends.protocol import WrappedQueue

MAX_STREAMS = 65_536
"""How many streams one device may have that are open or still have work."""

_numbers = itertools.count(1)
_dropped: deque[Line] = deque()


def _close_dropped() -> None:
    """The janitor may lag, so whoever makes a stream does this too."""
    with lock:
        while _dropped:
            _dropped.popleft().close()


class _Interop(Protocol):
    """What streamrt._interop, a layer above, does for a stream."""

    def wrap(self, foreign: object, name: str, mode: Ordering) -> Line: ...

    def external(
        self,
        stream: "Stream",
        tensors: Sequence[Tensor],
        reads: Sequence[Tensor] | None,
        site: Site,
    ) -> AbstractAsyncContextManager["Stream"]: ...

    def handle(self, line: Line) -> int: ...

    def refuse_stream_wait(self, line: Line) -> None: ...


def _check_options(name: str | None, ordering: Ordering) -> None:
    if ordering not in get_args(Ordering):
        raise ValueError(f"ordering must be one of {get_args(Ordering)}, not {ordering!r}")
    if not isinstance(name, str | None):
        raise TypeError(f"name must be a string, not {type(name).__name__}")


@final
class Stream:
    """Commands on one stream run in order; commands on different streams may overlap.

    `ordering` says what happens when a command here touches memory that another stream uses and
    nothing orders the two: "auto" adds the wait, "strict" raises RaceError, and "manual" does
    nothing. As in CUDA, a lower `priority` is more urgent.

    `async with` makes the stream and its device current, and at the end drains and closes it.
    Leaving by an exception does not wait: it stops the stream's loops and drops unstarted work.
    """

    _interop: ClassVar[_Interop]
    _line: Line
    _wrapped = False
    _scope: Scope | None = None

    def __init__(
        self,
        device: DeviceLike | None = None,
        *,
        name: str | None = None,
        priority: int = 0,
        ordering: Ordering = "auto",
    ) -> None:
        _check_options(name, ordering)
        self._priority = operator.index(priority)
        device = ambient.resolve_device(device)
        _close_dropped()
        if len(device._lines) >= MAX_STREAMS:
            raise OverloadError(
                f"{device} already has {MAX_STREAMS:,} streams; close some, or share a StreamPool"
            )
        queue = device._processor.create_queue(max(-(1 << 15), min(self._priority, 1 << 15)))
        with lock:
            self._line = Line(device, queue, name or f"stream-{next(_numbers)}", ordering)

    @classmethod
    def _adopt(cls, line: Line) -> "Stream":
        stream = cls.__new__(cls)
        stream._line, stream._priority = line, 0
        return stream

    @classmethod
    def wrap(
        cls, foreign: object, *, name: str | None = None, ordering: Ordering = "auto"
    ) -> "Stream":
        """Return a stream that runs on a PyTorch, CuPy or cuda.core stream, and never destroys it.

        Its waits and events take in the owner's work too. Ours may be submitted late, so foreign
        work that has to follow it belongs inside `external()`.
        """
        if isinstance(foreign, Stream):
            return foreign
        _check_options(name, ordering)
        stream = cls._adopt(
            cls._interop.wrap(foreign, name or f"wrapped-{next(_numbers)}", ordering)
        )
        stream._wrapped = True
        return stream

    @property
    def device(self) -> Device:
        """The device that runs the stream's work."""
        return self._line.device

    @property
    def name(self) -> str:
        """The name that errors and traces use."""
        return self._line.name

    @property
    def priority(self) -> int:
        """The priority asked for."""
        return self._priority

    @property
    def ordering(self) -> Ordering:
        """The ordering mode."""
        return self._line.ordering

    @property
    def closed(self) -> bool:
        """Whether the stream has stopped taking work."""
        return self._line.closed

    def record(self) -> Event:
        """Return a new event at the end of what the stream holds now."""
        return Event().record(self)

    def call(self, fn: Callable[..., object], *args: object) -> Event:
        """Run `fn(*args)` in stream order on a helper thread, and return an event for its end.

        Tensor arguments arrive as NumPy arrays, and count as read and written unless they are
        `readonly()`. Waiting for the event raises if this call failed or was skipped.
        """
        line = ambient.line_of(self)
        return Event._after(send(ambient.recorder() or line, Call(line.device, fn, args, caller())))

    def external(
        self, *tensors: Tensor, reads: Sequence[Tensor] | None = None
    ) -> AbstractAsyncContextManager["Stream"]:
        """Let another library put work on the stream, inside an `async with` block.

        That work follows all that the stream holds now, and may read and write `tensors` and read
        `reads`. With neither given, it may touch all that this task or stream shares by DLPack.
        """
        return self._interop.external(self, tensors, reads, caller())

    def __cuda_stream__(self) -> tuple[int, int]:
        """Return the protocol's version and the driver's handle, from inside `external()`."""
        return 0, self._interop.handle(self._line)

    def _last_to_wait_for(self) -> tuple[int, Stamp | None]:
        self._interop.refuse_stream_wait(self._line)
        if self._wrapped and not self.closed:
            self.record()
        return self._end()

    def _end(self) -> tuple[int, Stamp | None]:
        """Return the last position, and the command there unless it is known to be done."""
        with lock:
            line = self._line
            line.device._check()
            return line.position, line.pending[-1] if line.pending else None

    def query(self) -> bool:
        """Return whether all the work so far has finished."""
        if self._wrapped and not self.closed and not cast("WrappedQueue", self._line.queue).idle():
            self.device._check()
            return False
        return waiting.query(self._line, *self._end())

    async def drain(self) -> None:
        """Wait for all the work so far, and raise its first failure that nobody has received."""
        ambient.refuse_in_capture("drain()")
        position, last = self._last_to_wait_for()
        await waiting.finished([last] if last else [])
        waiting.conclude(self._line, position)

    def synchronize(self) -> None:
        """Like `drain`, but block the thread. For code with no event loop."""
        position, last = self._last_to_wait_for()
        waiting.block_until_finished(last)
        waiting.conclude(self._line, position)

    async def throttle(self, max_pending: int) -> None:
        """Wait until at most `max_pending` of the commands enqueued so far are unfinished."""
        ambient.refuse_in_capture("throttle()")
        if operator.index(max_pending) < 0:
            raise ValueError(f"max_pending must be 0 or more, not {max_pending}")
        self._interop.refuse_stream_wait(self._line)
        with lock:
            self.device._check()
            pending = self._line.unfinished()
            excess = [pending[-max_pending - 1]] if len(pending) > max_pending else []
        await waiting.finished(excess)

    def close(self) -> None:
        """Take no more work. What is enqueued still runs. Repeating it is harmless."""
        self._refuse_default()
        self._line.close()

    def _refuse_default(self) -> None:
        if self._line is self.device._default_line:
            raise ValueError("a default stream never closes; make it current with StreamGuard")

    async def __aenter__(self) -> Self:
        ambient.refuse_in_capture("`async with Stream`")
        ambient.line_of(self)
        self._refuse_default()
        if self._scope:
            raise ValueError(
                f"stream {self.name!r} already has its `async with`; share it with StreamGuard"
            )
        self._scope = Scope(self.device, self)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        scope, line, drained = self._scope, self._line, False
        try:
            if kind is None:
                position, last = self._last_to_wait_for()
                await waiting.finished([*([last] if last else []), *_left_by_generators(scope)])
                drained = True
                waiting.conclude(line, position)
        finally:
            if scope:
                self._scope = None
                scope.end(kind)
            with lock:
                if not drained:
                    # Nothing is wrong with a generator that is closed early, and its consumer may
                    # want what it has yielded.
                    line.abandon(only_loops=kind is GeneratorExit)
                line.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a stream cannot be copied or pickled; share it, or make another Stream")

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        line = getattr(self, "_line", None)
        if line and not line.closed and not exiting():
            _dropped.append(line)
            janitor.later(_close_dropped)

    def __repr__(self) -> str:
        return f"<streamrt.Stream {self.name!r} on {self.device}{', closed' * self.closed}>"


def _left_by_generators(scope: Scope | None) -> list[Stamp]:
    """Return the last work that a block enqueued while a generator's stream was current."""
    if not (scope and scope.inner):
        return []
    with lock:
        finite = [x for x in scope.inner if not any(job.command.endless for job in x.backlog)]
        return [stamp for line in finite for stamp in line.unfinished()[-1:]]
