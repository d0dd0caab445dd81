"""The `with` blocks that a task is inside, which make a device, a stream or a capture current.

They are an immutable chain in one context variable. Child tasks copy the chain, and an async
generator adds to its consumer's, so whoever ends a block cannot take it out of every chain. The
block is marked as ended instead, and each chain drops it when it is next read.

Nor does a generator have a context of its own: another task may resume it, or another generator
may have run meanwhile. So its blocks are also filed under its frame, and are put back on top of
the chain whenever that frame is on the stack.
"""

import ctypes
import inspect
import sys
import weakref
from collections.abc import Iterator
from contextvars import Context, ContextVar, copy_context
from types import FrameType
from typing import TYPE_CHECKING

from streamrt._model.site import OURS, is_scheduler
from streamrt._runtime.device import Device
from streamrt._runtime.line import Line
from streamrt._runtime.submit import Recorder

if TYPE_CHECKING:
    from streamrt._runtime.stream import Stream

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR

# Python itself has `frame.f_generator` only from 3.14.
_generator_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(
    ("PyFrame_GetGenerator", ctypes.pythonapi)
)

_epoch = object()
"""Replaced whenever a block ends."""

_held: "dict[int, list[Scope]]" = {}
"""The open blocks of each generator that has some, by the `id` of its frame."""


class Scope:
    """One run of a block. Making it enters it."""

    __slots__ = (
        "_around",
        "_holder",
        "device",
        "ended",
        "inner",
        "recorder",
        "stream",
        "within",
    )

    def __init__(
        self,
        device: Device | None = None,
        stream: "Stream | None" = None,
        recorder: Recorder | None = None,
    ) -> None:
        self.device = device
        self.stream = stream
        self.recorder = recorder
        self.ended = False
        self.inner: weakref.WeakSet[Line] | None = None
        """The streams that generators have made current inside it, and have not drained."""
        self._around: list[weakref.WeakSet[Line]] = []
        self._holder: object = None
        outer = current()
        self.within = next(iter(_running_generators()), None) if _held else None
        """The innermost generator with blocks of its own that this one was entered in."""
        if frame := _generator_frame(sys._getframe(1)):
            # A dropped generator may be closed later, by another task. Its consumer goes on now.
            self._holder = weakref.ref(_generator_of(frame), self._mark_ended)
            self.within = id(frame)
            _held.setdefault(self.within, []).append(self)
            if stream is not None:
                self._report(stream._line, outer)
        _chain.set(Chain(outer, self))

    def _report(self, line: Line, outer: "Chain") -> None:
        """Tell the blocks around a generator where the work of its consumer goes meanwhile."""
        for scope in outer.scopes():
            if scope.stream is not None:
                if scope.inner is None:
                    scope.inner = weakref.WeakSet()
                scope.inner.add(line)
                self._around.append(scope.inner)

    def _mark_ended(self, _: object = None) -> None:
        global _epoch
        self.ended, _epoch = True, object()
        if self.within and self in (siblings := _held.get(self.within, [])):
            siblings.remove(self)
            if not siblings:
                del _held[self.within]

    def end(self, kind: type[BaseException] | None) -> None:
        """End the block for every task, given what it was left by."""
        self._mark_ended()
        if self.stream is not None and kind is not GeneratorExit:
            for lines in self._around:
                lines.discard(self.stream._line)
        self._around, self._holder = [], None
        current()  # so that this task lets go of it now


def _running_generators() -> list[int]:
    """Return the generators on the stack that have open blocks, the innermost first."""
    found: list[int] = []
    frame: FrameType | None = sys._getframe(2)
    while frame:
        if id(frame) in _held:
            found.append(id(frame))
        frame = frame.f_back
    return found


def _generator_frame(frame: FrameType | None) -> FrameType | None:
    """Return the generator whose `with` statement is running, unless contextlib drives it."""
    while frame:
        code, below = frame.f_code, frame.f_back
        driven = code.co_flags & _GENERATOR and below and below.f_code.co_filename == OURS[1]
        if not (driven or code.co_filename.startswith(OURS)):
            # Trio's own loop is a generator, which is on the stack of every task.
            return frame if code.co_flags & _GENERATOR and not is_scheduler(frame) else None
        frame = below
    return None


class Chain:
    """What is current, and the innermost block of those that make it so."""

    __slots__ = ("_checked", "_outer", "_scope", "device", "recorder", "streams")

    device: Device | None
    streams: "dict[Device, Stream]"
    recorder: Recorder | None

    def __init__(self, outer: "Chain | None" = None, scope: Scope | None = None) -> None:
        self._outer, self._scope = outer, scope
        self._checked: object = None
        if outer and scope:
            stream = scope.stream
            self.device = scope.device or outer.device
            self.streams = {**outer.streams, stream.device: stream} if stream else outer.streams
            self.recorder = scope.recorder or outer.recorder
        else:
            self.device, self.streams, self.recorder = None, {}, None

    def scopes(self) -> Iterator[Scope]:
        """Yield the blocks, the innermost first."""
        link = self
        while link._outer and link._scope:
            yield link._scope
            link = link._outer

    def _resumed_in(self, generators: list[int]) -> "Chain":
        """Return the chain with the blocks of running generators on top, where they belong."""
        top, own = self._scope, _held.get(generators[0])
        if not own or (top and top.within == generators[0] and own[-1] in self.scopes()):
            return self
        scopes = list(self.scopes())[::-1]
        ordered = [scope for scope in scopes if scope.within not in generators]
        for generator in reversed(generators):
            own = _held.get(generator, [])
            ordered += own + [x for x in scopes if x.within == generator and x not in own]
        chain = self
        while chain._outer:
            chain = chain._outer
        for scope in ordered:
            chain = Chain(chain, scope)
        return chain

    def _without_ended(self) -> "Chain":
        inside: list[Scope] = []
        link, base, kept = self, self, 0
        while link._outer and link._scope:
            if link._scope.ended:
                base, kept = link._outer, len(inside)
            else:
                inside.append(link._scope)
            link = link._outer
        for scope in reversed(inside[:kept]):
            base = Chain(base, scope)
        return base


_chain: ContextVar[Chain] = ContextVar("streamrt", default=Chain())  # noqa: B039


def current() -> Chain:
    """Return this task's chain, of blocks that have not ended."""
    chain = _chain.get()
    if chain._checked is not (epoch := _epoch):
        if (pruned := chain._without_ended()) is not chain:
            _chain.set(chain := pruned)
        chain._checked = epoch
    generators = _held and _running_generators()
    if generators and (resumed := chain._resumed_in(generators)) is not chain:
        _chain.set(chain := resumed)
    return chain


def snapshot() -> Context:
    """Return a copy of the context in which what is current now stays so, for a call to run in."""
    context, now, fixed = copy_context(), current(), Chain()
    fixed.device, fixed.streams = now.device, now.streams
    context.run(_chain.set, fixed)
    return context


class Entries:
    """The open blocks of one guard, which any number of tasks may share."""

    def __init__(self) -> None:
        self._frames: dict[Scope, FrameType] = {}
        self._scopes: dict[FrameType, list[Scope]] = {}

    def add(self, scope: Scope, frame: FrameType) -> None:
        """Note a block that a frame has entered."""
        self._frames[scope] = frame
        self._scopes.setdefault(frame, []).append(scope)

    def end(self, frame: FrameType, kind: type[BaseException] | None) -> None:
        """End the block that a frame is leaving.

        A `with` statement leaves from the frame that entered, whichever task runs it. An ExitStack
        does not, and then it is this task's innermost block, or else the only one that there is.
        """
        found = self._scopes.get(frame, ())[-1:]
        found = found or [each for each in current().scopes() if each in self._frames][:1]
        if len(found := found or list(self._frames)) == 1:
            (scope,) = found
            siblings = self._scopes[frame := self._frames.pop(scope)]
            siblings.remove(scope)
            if not siblings:
                del self._scopes[frame]
            scope.end(kind)
