"""Remote stages, as the driver sees them: two threads for each actor, to send and to collect."""

import math
import threading
from collections.abc import Sequence
from functools import partial
from queue import SimpleQueue
from time import perf_counter
from typing import Any

from structlog.contextvars import get_contextvars

from streamrt._support import log
from streamrt._support.containers import ATOMS
from streamrt.pipeline._arrays import on_host, writable
from streamrt.pipeline._errors import PipelineClosedError
from streamrt.pipeline._flow import Flow
from streamrt.pipeline._host import ThreadedWorker
from streamrt.pipeline._item import Item
from streamrt.pipeline._server import Server
from streamrt.pipeline._stage import Actor, Cluster
from streamrt.pipeline._station import Station

_LAUNCHES = 3
"""How often a replacement may die while it sets up before its replica is given up."""

_POLL = 0.1
"""Seconds between looks at whether the pipeline has ended, while an actor starts."""


class RemoteWorker(ThreadedWorker):
    """A replica in an actor, and the actors that replace it."""

    depth = 2  # the cluster moves the second batch's data while the first runs

    def __init__(self, flow: Flow, station: Station, cluster: Cluster, relayed_to: bool) -> None:
        super().__init__(flow, station)
        self._cluster = cluster
        self._origin = "actors" if relayed_to else "host"
        self._relays = bool(station.next and station.next.stage.cluster)
        self._calls: SimpleQueue[tuple[Actor, list[Item], Sequence[Any]] | None] = SimpleQueue()
        self._actor: Actor | None = None
        self._dead: Actor | None = None
        self._stopping = False
        self.broken: Exception | None = None
        """Why the replica has no actor, and will get none."""

    def stop(self) -> None:
        """Have the sender kill the actor, which also ends the collector's wait."""
        self._stopping = True
        super().stop()

    # The sender.

    def _serve(self) -> None:
        try:
            self._launch()
        except Exception as error:
            self.flow.started(self, error)
            return
        collector = threading.Thread(target=self._collect, name=self._thread.name, daemon=True)
        collector.start()
        self.flow.started(self)
        try:
            while (batch := self._inbox.get()) is not None:
                if batch:
                    self._send(batch)
                else:
                    self._replace()
                del batch
        finally:
            self._calls.put(None)
            self._kill()
            collector.join()

    def _launch(self) -> None:
        stage = self.stage
        server = partial(
            Server,
            stage.fn,
            stage.setup,
            self.station.name,
            self._cluster.device,
            stage.batch,
            stage._site,
        )
        self._actor = actor = self._cluster.launch(server, relay=self._relays)
        try:
            while not actor.ready(_POLL):
                if self._stopping:
                    raise PipelineClosedError("the pipeline ended while an actor was starting")
        except Exception:
            self._kill()
            raise

    def _kill(self) -> None:
        actor, self._actor = self._actor, None
        if actor:
            actor.kill()

    def _replace(self) -> None:
        self._kill()
        for attempts_left in reversed(range(_LAUNCHES)):
            if self._stopping:
                return
            try:
                self._launch()
            except Exception as error:
                if not (attempts_left and isinstance(error, self._cluster.death)):
                    self._give_up(error)
                    return
            else:
                with self.flow.lock:
                    self.station.meter.restarts += 1
                    self.station.offer(self)
                return

    def _give_up(self, error: Exception) -> None:
        if not self._stopping:
            log.warning("an actor could not be replaced", stage=self.station.name, why=str(error))
        with self.flow.lock:
            self.broken = error
            if all(isinstance(w, RemoteWorker) and w.broken for w in self.station.workers):
                self.station.offer(self)  # somebody has to fail the items, or they wait for ever

    def _send(self, batch: list[Item]) -> None:
        actor = self._actor
        if self.broken:
            self.flow.fail(self.station, batch, self.broken)
        elif actor is self._dead:
            self.station.put_back(batch)
            self.station.release(self)
            return
        values = {}
        for item in batch:
            try:
                if not item.over:
                    values[item] = on_host(item)
            except Exception as error:
                self.flow.fail(self.station, [item], error)
        sent = self._start_call(actor, values) if actor else []
        self._let_go([item for item in batch if item not in sent])
        if not sent:
            self.station.release(self)

    def _start_call(self, actor: Actor, values: dict[Item, Any]) -> list[Item]:
        """Send the items that can be sent and return them, and fail the others."""
        while items := list(values):
            self._mark(items)
            try:
                references = actor.send(self._labels(items), list(values.values()))
            except Exception as error:
                faults = _unsendable(actor, values) or dict.fromkeys(items, error)
                for item, fault in faults.items():
                    self.flow.fail(self.station, [item], fault)
                    del values[item]
            else:
                self.station.note_route(self._origin, "actors", "ray")
                self._calls.put((actor, items, references))
                break
        return items

    def _labels(self, items: list[Item]) -> dict[str, Any]:
        """Return those of the submitter's structlog bindings that are sure to travel."""
        bound = self.context_for(items).run(get_contextvars)
        return {key: x for key, x in bound.items() if type(x) in ATOMS or key == "item"}

    def _let_go(self, items: list[Item]) -> None:
        for item in items:
            self.flow.advance(item)

    # The collector.

    def _collect(self) -> None:
        while call := self._calls.get():
            self._conclude(*call)
            del call

    def _conclude(self, actor: Actor, items: list[Item], references: Sequence[Any]) -> None:
        seconds = None
        self.call_began = perf_counter()
        try:
            report = actor.fetch(references[0])
        except Exception as error:
            if isinstance(error, self._cluster.death):
                self.call_began = math.inf
                self._mourn(actor, items, error)
                return
            self.flow.fail(self.station, items, error)
        else:
            seconds = report.seconds
            with self.flow.lock:
                self.station.meter.restarts += report.restarts
            for index, (item, result) in enumerate(zip(items, references[1:], strict=True)):
                if index in report.failures:
                    self.flow.fail(self.station, [item], report.failures[index])
                else:
                    self._receive(actor, item, result)
        self.call_began = math.inf
        self._mark(items)
        completed = sum(not item.over for item in items)
        self._let_go(items)
        self.station.release(self, seconds, completed)

    def _receive(self, actor: Actor, item: Item, reference: Any) -> None:
        try:
            item.value = reference if self._relays else writable(actor.fetch(reference))
            item.deaths = 0
        except Exception as error:
            self.flow.fail(self.station, [item], error)

    def _mourn(self, actor: Actor, items: list[Item], error: Exception) -> None:
        """Retry or fail the items of an actor that died, and have it replaced."""
        # Only the oldest call can have killed it. The one behind must not use up its retries too.
        if actor is not self._dead:
            self._dead = actor
            self.station.withdraw(self)
            self._inbox.put([])  # the sender's cue
            for item in items:
                item.deaths += 1
        retries = self.stage.retries
        self.flow.fail(self.station, [x for x in items if not retries or x.deaths > retries], error)
        self.station.put_back(items)
        self.station.release(self)


def _unsendable(actor: Actor, values: dict[Item, Any]) -> dict[Item, Exception]:
    faults = {}
    for item, value in values.items():
        try:
            actor.check(value)
        except Exception as error:
            faults[item] = error
    return faults
