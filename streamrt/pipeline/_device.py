"""Device stages: tasks that enqueue a batch's copies and work, and hand it on before it has run.

A replica has two lanes, each a copy stream and a compute stream that hold one batch at a time.
That is the double buffer: one lane copies in while the other computes. It also settles blame,
because whatever fails on a lane's streams belongs to the one batch that is there.
"""

import inspect
import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import anyio
from anyio.abc import TaskGroup

from streamrt._model.errors import StreamError
from streamrt._ops.elementwise import copy
from streamrt._ops.uploads import upload
from streamrt._runtime.ambient import StreamGuard
from streamrt._runtime.device import Device
from streamrt._runtime.event import Event
from streamrt._runtime.stream import Stream
from streamrt._runtime.tensor import Tensor
from streamrt.pipeline._item import Item
from streamrt.pipeline._launches import Launches
from streamrt.pipeline._loop import Bell, Flag, within
from streamrt.pipeline._stage import split_batch
from streamrt.pipeline._station import Station, Worker
from streamrt.pipeline._tree import Tree

_FAULTS = (Exception, SystemExit)
"""What fails an item and not the pipeline. A library's `sys.exit` must not end a server."""


@dataclass
class _Turn:
    """How far a batch has come. The next batch on the replica takes each step after this one."""

    enqueued: Flag
    concluded: Flag


@dataclass
class _Job:
    """One batch in a lane."""

    items: list[Item]
    copies: Stream
    compute: Stream
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    outputs: dict[Item, Tree] = field(default_factory=dict)
    failures: dict[Item, BaseException] = field(default_factory=dict)
    span: tuple[Event, Event] | None = None

    def live(self) -> list[Item]:
        return [item for item in self.items if not (item.over or item in self.failures)]

    def interrupt(self) -> None:
        if all(item.over for item in self.items):
            self.scope.cancel()

    @contextmanager
    def blaming(self, *items: Item) -> Iterator[None]:
        """Keep what a block raises as the failure of some items, unless they have one."""
        try:
            yield
        except (*_FAULTS, anyio.get_cancelled_exc_class()) as error:
            # On asyncio, a function that awaits a cancelled future raises as if it were cancelled.
            if not isinstance(error, _FAULTS) and _cancelled():
                raise
            # From Python 3.12 this frame keeps contextlib's, which holds the error: a cycle.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            for item in items:
                self.failures.setdefault(item, error)


class Replica(Worker):
    """A stage on one device."""

    depth = 2

    def __init__(self, station: Station, device: Device) -> None:
        super().__init__(station)
        self._device = device
        self._inbox: deque[list[Item]] = deque()
        self._arrival = Bell(self.flow.loop)
        self._state: list[Any] = []
        self._last_turn: _Turn | None = None
        self._last_work: Event | None = None
        self._origins: set[Device | None] = set()
        following = station.next
        self._hands_on_early = bool(following and following.stage.devices)
        self._downloads = bool(following and not following.stage.devices)

    def start(self, tasks: TaskGroup) -> None:
        """Start the task that sets the replica up."""
        tasks.start_soon(self._main, tasks, name=f"streamrt stage {self.label}")

    def give(self, batch: list[Item]) -> None:
        """Queue a batch for the next free lane."""
        self._inbox.append(batch)
        if self.flow.loop.is_here():
            self._arrival.ring()
        else:
            self.flow.loop.soon(self._arrival.ring)

    def stop(self) -> None:
        """Let go of the replica's memory."""
        self._state = []
        self._inbox.clear()

    async def _main(self, tasks: TaskGroup) -> None:
        self.enter_stage()
        try:
            await self._device.prepare()
            if self.stage.setup:
                async with Stream(self._device, name=f"{self.label} setup"):
                    state = await _call(self.stage.setup)
                self._state = [state]
            lanes = [
                [
                    Stream(self._device, name=f"{self.label} {use} {x}")
                    for use in ("copy", "compute")
                ]
                for x in "ab"
            ]
        except (*_FAULTS, anyio.get_cancelled_exc_class()) as error:
            self.flow.started(self, error)
            if isinstance(error, _FAULTS):
                return
            raise
        for copies, compute in lanes:
            tasks.start_soon(self._serve, copies, compute, name=f"streamrt stage {self.label}")
        self.flow.started(self)

    async def _serve(self, copies: Stream, compute: Stream) -> None:
        try:
            async with copies, compute:
                while True:
                    while not self._inbox:
                        await self._arrival.wait()
                    job = _Job(self._inbox.popleft(), copies, compute)
                    await within(self.context_for(job.items), self._process(job))
                    del job
        finally:
            self.flow.abort()  # only a cancel ends a lane, and no item may wait for it after that

    async def _process(self, job: _Job) -> None:
        before, turn = self._last_turn, _Turn(self.flow.loop.flag(), self.flow.loop.flag())
        self._last_turn = turn
        verdicts = {item.verdict for item in job.items if item.verdict is not None}
        for item in job.items:
            item.interrupt = job.interrupt

        with job.scope, job.blaming(*job.items):
            inputs = await self._bring_in(job)
            if before:
                await _passed(before.enqueued)
            await self._run(job, inputs)
        inputs = {}
        if before:
            await _passed(before.enqueued)
        turn.enqueued.set()
        gone = self._hand_on(job, turn) if self._hands_on_early else set()

        # An earlier stage's failure follows the data to here. It must be theirs to report.
        for verdict in verdicts:
            await _passed(verdict)
        seconds = await self._finish(job)
        if before:
            await _passed(before.concluded)
        for item in job.failures:
            self.flow.fail(self.station, [item], job.failures[item])
        completed = sum(item not in job.failures for item in job.outputs)
        for item in job.items:
            if item not in gone:
                self.flow.advance(item)
        turn.concluded.set()
        self.station.release(self, seconds, completed)
        job.outputs.clear()
        job.failures.clear()

    async def _bring_in(self, job: _Job) -> dict[Item, Any]:
        """Enqueue the copies that give the stage its own tensors for each item."""
        inputs = {}
        with StreamGuard(job.copies):
            for event in {item.written for item in job.live() if item.written}:
                event.block(job.copies)
            for item in job.live():
                with job.blaming(item):
                    tree = Tree(item.take())
                    tree.leaves = [await self._fetch(leaf) for leaf in tree.leaves]
                    inputs[item] = tree.build()
        job.copies.record().block(job.compute)
        return inputs

    async def _fetch(self, leaf: Any) -> Tensor:
        here, origin = self._device, leaf.device if isinstance(leaf, Tensor) else None
        if origin not in self._origins:
            route = await here.route_from(origin) if origin else "upload"
            self.station.note_route(str(origin or "host"), str(here), route)
            self._origins.add(origin)
        if origin is None:
            return await upload(leaf)
        # The stage may write to its input, while the sender has yet to judge the original.
        return copy(leaf) if origin is here else leaf.to(here)

    async def _run(self, job: _Job, inputs: dict[Item, Any]) -> None:
        """Call the function, and take its results out of any buffers that it will use again."""
        if not (items := job.live()):
            return
        start, end = Event(timing=True), Event(timing=True)
        if self._last_work:
            self._last_work.block(job.compute)  # to the function, the two lanes are one stream
        start.record(job.compute)
        try:
            with StreamGuard(job.compute), Launches(items):
                outputs = await self._apply([inputs.pop(item) for item in items])
                for tree in outputs:
                    await tree.detach_on_loop()
                job.outputs = dict(zip(items, outputs, strict=True))
        finally:
            self._last_work = end.record(job.compute)
            job.span = start, end

    async def _apply(self, values: list[Any]) -> list[Tree]:
        if not self.stage.batch:
            return [Tree(await _call(self.stage.fn, values.pop(), *self._state))]
        size = len(values)
        return list(map(Tree, split_batch(await _call(self.stage.fn, values, *self._state), size)))

    def _hand_on(self, job: _Job, turn: _Turn) -> set[Item]:
        """Pass items to the next device stage, whose streams will do the waiting."""
        going = [item for item in job.live() if item in job.outputs]
        for item in going:
            with job.blaming(item):
                item.value = job.outputs[item].build()
            item.written, item.verdict = self._last_work, turn.concluded
        going = [item for item in going if item not in job.failures]
        for item in going:
            self.flow.advance(item)
        return set(going)

    async def _finish(self, job: _Job) -> float | None:
        """Wait for the batch, find all its failures, and return its time on the device."""
        for item, tree in job.outputs.items():
            with job.blaming(item):
                if self._downloads and not item.over:
                    await self._download(tree)
                else:
                    await tree.wait()
                if not self._hands_on_early:
                    item.value = tree.build()
        # What is left spoiled no result, so nothing says which item of the batch it belongs to.
        for stream in (job.copies, job.compute):
            with job.blaming(*job.items):
                await _drain_fully(stream)
        if job.span:
            with job.blaming(*job.items):
                start, end = job.span
                return end.elapsed(start)
        return None

    async def _download(self, tree: Tree) -> None:
        assert self.station.next is not None
        for tensor in tree.tensors:
            self.station.next.note_route(str(tensor.device), "host", "download")
        await tree.download()


async def _call(function: Callable[..., Any], *args: object) -> Any:
    result = function(*args)
    return await result if inspect.isawaitable(result) else result


async def _passed(flag: Flag) -> None:
    if not flag.is_set():
        await flag.wait()


async def _drain_fully(stream: Stream) -> None:
    """Drain a stream and raise its first failure, leaving none behind for the next batch."""
    try:
        await stream.drain()
    except StreamError:
        while True:
            with suppress(StreamError):
                await stream.drain()
                break
        raise


def _cancelled() -> bool:
    return anyio.current_effective_deadline() == -math.inf
