"""The public face of a pipeline: its lifetime, and the two ways to put items in."""

import itertools
from collections.abc import AsyncIterable, Iterable
from typing import Any, Self, final

import anyio
from anyio.abc import TaskGroup

from streamrt.pipeline._device import Replica
from streamrt.pipeline._errors import PipelineClosedError
from streamrt.pipeline._flow import Flow
from streamrt.pipeline._host import HostWorker
from streamrt.pipeline._item import Item
from streamrt.pipeline._remote import RemoteWorker
from streamrt.pipeline._results import Results
from streamrt.pipeline._stage import Stage, count
from streamrt.pipeline._statistics import Statistics


@final
class Pipeline:
    """Stages that each item passes through in turn, all working at once on different items.

    At most `max_in_flight` items are inside. By default that is enough to keep every worker and
    replica supplied, and 32 at least. `map` gives results in the order of its source, or with
    `ordered=False` as they finish.

    `async with` sets the stages up. A normal exit waits for the items inside; an exception or a
    cancel drops them.
    """

    def __init__(
        self, *stages: Stage, max_in_flight: int | None = None, ordered: bool = True
    ) -> None:
        if not stages:
            raise ValueError("an empty pipeline does nothing; give Pipeline at least one Stage")
        for position, stage in enumerate(stages):
            if not isinstance(stage, Stage):
                raise TypeError(
                    f"argument {position} is {stage!r}, not a Stage; write Stage(fn, on=...)"
                )
        if max_in_flight is None:
            max_in_flight = max(32, sum(map(_appetite, stages)))
        self._stages = stages
        self._capacity = count("max_in_flight", max_in_flight)
        self._ordered = bool(ordered)
        self._flow: Flow | None = None
        self._tasks: TaskGroup | None = None
        self._numbers = itertools.count()

    async def __aenter__(self) -> Self:
        if self._tasks:
            raise ValueError("this pipeline is already running; share it, and enter it only once")
        self._flow = flow = Flow(self._stages, self._capacity)
        self._numbers = itertools.count()
        _hire(flow)
        self._tasks = tasks = await anyio.create_task_group().__aenter__()
        try:
            for station in flow.stations:
                if station.stage.max_wait:
                    tasks.start_soon(station.keep_time)
            for worker in flow.workers:
                worker.start(tasks)
            await flow.wait_started()
        except BaseException:
            await self._shut_down(flow, tasks)
            raise
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        flow, tasks = self._flow, self._tasks
        assert flow is not None
        assert tasks is not None
        try:
            if kind is None:
                await flow.drain()
        finally:
            await self._shut_down(flow, tasks)

    async def _shut_down(self, flow: Flow, tasks: TaskGroup) -> None:
        # All that matters happens before the first await, since asyncio can cancel through shields.
        self._tasks = None
        flow.abort()
        tasks.cancel_scope.shield = True
        tasks.cancel_scope.cancel()
        # The group is not shown the block's exception, which it would wrap in an ExceptionGroup.
        await tasks.__aexit__(None, None, None)
        with anyio.CancelScope(shield=True):
            for worker in flow.workers:
                await worker.stopped()

    def _running(self) -> tuple[Flow, TaskGroup]:
        if not (self._flow and self._tasks) or self._flow.closing:
            raise PipelineClosedError(
                "the pipeline is not running; use it inside `async with pipe`"
            )
        if not self._flow.loop.is_here():
            raise ValueError("a pipeline belongs to the event loop that entered it")
        return self._flow, self._tasks

    async def submit(self, item: Any) -> Any:
        """Pass one item through, waiting for room if need be, and return its finished result.

        If a stage fails on it, this raises StageError. A cancel drops this item alone.
        """
        return await self._submit(item, next(self._numbers))

    async def _submit(self, value: Any, number: int) -> Any:
        flow, _ = self._running()
        await anyio.lowlevel.checkpoint_if_cancelled()
        delivered = flow.loop.flag()
        item = Item(number, value, lambda _: delivered.set())
        flow.admit(item)
        try:
            await delivered.wait()
        except BaseException:
            flow.cancel(item)
            raise
        return item.outcome()

    def map(
        self, source: Iterable[Any] | AsyncIterable[Any], *, return_exceptions: bool = False
    ) -> Results:
        """Pass all the items of a source through, pulling only while there is room.

        Use it as `async with pipe.map(source) as results`. An item's StageError is raised in the
        place of its result, or yielded with `return_exceptions`. Leaving the block drops the rest.
        """
        return Results(*self._running(), source, self._ordered, return_exceptions)

    def statistics(self) -> Statistics:
        """Return where the time has gone in this run, or in the last."""
        if self._flow is None:
            raise PipelineClosedError("the pipeline has not run yet; enter it with `async with`")
        return self._flow.statistics()

    def __repr__(self) -> str:
        return f"<streamrt.Pipeline {' -> '.join(stage.name for stage in self._stages)}>"


def _appetite(stage: Stage) -> int:
    """Return how many items give each of a stage's workers one batch to run and one to follow."""
    return 2 * stage.replicas * (stage.batch or 1)


def _hire(flow: Flow) -> None:
    """Give every station its workers."""
    after_actors = False
    for station in flow.stations:
        stage = station.stage
        if stage.cluster:
            for _ in range(stage.cluster.replicas):
                RemoteWorker(station, stage.cluster, after_actors)
        elif stage.devices:
            for device in stage.devices:
                Replica(station, device)
        else:
            for _ in range(stage.workers):
                HostWorker(station)
        after_actors = stage.cluster is not None
