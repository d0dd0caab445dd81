"""The queue in front of a stage, which forms batches and gives each to the least loaded worker."""

import math
from abc import ABC, abstractmethod
from collections import OrderedDict
from contextvars import Context
from operator import attrgetter
from time import perf_counter
from typing import TYPE_CHECKING

import anyio
from structlog.contextvars import bind_contextvars

from streamrt._model.site import on_behalf_of
from streamrt._runtime.failure import Failure
from streamrt._runtime.stream import Stream
from streamrt._support import log
from streamrt.pipeline._context import labelled, traced_as
from streamrt.pipeline._item import Item
from streamrt.pipeline._loop import Bell
from streamrt.pipeline._stage import Stage
from streamrt.pipeline._state import State
from streamrt.pipeline._statistics import Meter

if TYPE_CHECKING:
    from streamrt.pipeline._flow import Flow

_load = attrgetter("load")


class Worker(ABC):
    """A thread, a replica on a device, or an actor.

    It reports once to `Flow.started`. It passes every item that it is given to `Flow.advance`,
    whatever became of it, and calls `Station.release` once for each batch.
    """

    depth = 1
    """How many batches it can hold at once."""

    def __init__(self, station: "Station") -> None:
        self.station = station
        self.flow = station.flow
        self.stage = station.stage
        self.label = station.name
        """The worker's name in traces."""
        if self.stage.replicas > 1:
            self.label += f".{len(station.workers)}"
        self.load = 0
        self.available = False
        self.call_began = math.inf
        station.workers.append(self)
        station.meter.replicas += 1
        station.meter.idle += 1

    def enter_stage(self) -> None:
        """Put what this task or thread does down to the stage, in logs, errors and traces."""
        bind_contextvars(stage=self.station.name)
        on_behalf_of.set(self.stage._site)

    def context_for(self, items: list[Item]) -> Context:
        """Return the context variables for a call on some items."""
        context = labelled(self.station.name, items, bool(self.stage.batch))
        context.run(on_behalf_of.set, self.stage._site)
        return context

    def busy_since(self) -> float:
        """Return when its unfinished call began to take its time, or infinity."""
        return self.call_began

    def restart_for(self, failure: Failure | None, state: State) -> None:
        """If a failure has spoiled a state, drop the state so that it is set up again."""
        if failure:
            log.warning("a replica's state is spoiled", replica=self.label, why=str(failure))
            state.args = []
            with self.flow.lock:
                self.station.meter.restarts += 1

    def warn_of_failed_restart(self, error: BaseException) -> None:
        """Log the failure of a setup that no item was waiting for. The next batch tries again."""
        log.warning("a replica could not be set up again", replica=self.label, exc_info=error)

    def mark(self, items: list[Item], stream: Stream) -> None:
        """In a call's context, record an event for each item, by which a slice finds the call."""
        for item in items:
            with traced_as(item, bool(self.stage.batch)):
                stream.record()

    @abstractmethod
    def start(self) -> None:
        """Begin to set up."""

    @abstractmethod
    def give(self, batch: list[Item]) -> None:
        """Take a batch without blocking. Any thread may call this."""

    def stop(self) -> None:  # noqa: B027
        """Tell the worker's threads to end."""

    async def stopped(self) -> None:  # noqa: B027
        """Wait for what `stop` began, but never for the user's code."""


class Station:
    """One stage of a running pipeline. Its state is under the flow's lock."""

    def __init__(self, flow: "Flow", stage: Stage, name: str, capacity: int) -> None:
        self.flow = flow
        self.stage = stage
        self.name = name
        self.next: Station | None = None
        self.meter = Meter()
        self.workers: list[Worker] = []
        self.queue: OrderedDict[Item, None] = OrderedDict()
        self.population = 0
        """How many items are here, queued or with a worker."""
        self.flushing = False
        """Whether no more items are coming, so that a short batch has nothing to wait for."""
        self._size = min(stage.batch or 1, capacity)
        self._free: dict[Worker, None] = {}
        self._overdue = 0.0
        """Items that arrived by this time have waited `max_wait`."""
        self._alarm: float | None = None
        self._alarm_set = Bell(flow.loop)

    def put(self, item: Item) -> None:
        """Queue an item."""
        item.arrived = perf_counter()
        self.queue[item] = None
        self.population += 1
        if self._free:
            self.dispatch()

    def put_back(self, items: list[Item]) -> None:
        """Return items that a worker could not finish to their old places in the queue."""
        with self.flow.lock:
            for item in items:
                if item.over:
                    self.flow.advance(item)
                else:
                    self.queue[item] = None
            self.queue = OrderedDict.fromkeys(sorted(self.queue, key=attrgetter("arrived")))
            self.dispatch()

    def dispatch(self) -> None:
        """Give out all the batches that can go now."""
        queue, free = self.queue, self._free
        while queue and free:
            worker = min(free, key=_load) if len(free) > 1 else next(iter(free))
            # While a worker is still busy, a short batch loses nothing by growing.
            if len(queue) < self._size and (worker.load or not self._may_go_short()):
                return
            batch = [queue.popitem(last=False)[0]]
            while queue and len(batch) < self._size:
                batch.append(queue.popitem(last=False)[0])
            if not worker.load:
                self.meter.tick()
                self.meter.idle -= 1
            worker.load += 1
            del free[worker]
            if worker.load < worker.depth:
                free[worker] = None  # at the back, so that equals take turns
            worker.give(batch)

    def _may_go_short(self) -> bool:
        oldest = next(iter(self.queue)).arrived
        if self.flushing or not self.stage.max_wait or oldest <= self._overdue:
            return True
        if self._alarm is None:
            self._alarm = oldest
            self.flow.loop.soon(self._alarm_set.ring)
        return False

    async def keep_time(self) -> None:
        """Send short batches off once their oldest item has waited `max_wait`."""
        while True:
            while (oldest := self._alarm) is None:
                await self._alarm_set.wait()
            await anyio.sleep(max(0, oldest + self.stage.max_wait - perf_counter()))
            with self.flow.lock:
                self._overdue, self._alarm = oldest, None
                self.dispatch()

    def release(self, worker: Worker, seconds: float | None = None, completed: int = 0) -> None:
        """Note that a worker is through with a batch. `seconds` is None if it made no call."""
        with self.flow.lock:
            if seconds is not None:
                self.meter.note_call(seconds, completed)
            worker.load -= 1
            if not worker.load:
                self.meter.tick()
                self.meter.idle += 1
            if worker.available:
                self._free[worker] = None
                self.dispatch()
            if self.flow.resting:
                self.flow.loop.soon(self.flow.changed.ring)

    def offer(self, worker: Worker) -> None:
        """Start giving batches to a worker."""
        with self.flow.lock:
            worker.available = True
            if worker.load < worker.depth:
                self._free[worker] = None
                self.dispatch()

    def withdraw(self, worker: Worker) -> None:
        """Stop giving batches to a worker."""
        with self.flow.lock:
            worker.available = False
            self._free.pop(worker, None)

    def note_route(self, origin: str, destination: str, route: str) -> None:
        """Record how data came to this stage."""
        with self.flow.lock:
            self.meter.routes[origin, destination] = route
