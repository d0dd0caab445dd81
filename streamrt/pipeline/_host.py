"""Host stages: long-lived threads that hand items straight on to the next stage."""

import asyncio
import threading
from abc import abstractmethod
from contextlib import suppress
from contextvars import copy_context
from queue import SimpleQueue
from time import perf_counter
from types import CoroutineType
from typing import Any

from anyio.abc import TaskGroup

from streamrt._model.errors import StreamrtError
from streamrt._runtime import tap
from streamrt._runtime.stream import Stream
from streamrt.pipeline._item import Item
from streamrt.pipeline._launches import Launches
from streamrt.pipeline._stage import ASYNC_ON_HOST, split_batch
from streamrt.pipeline._station import Station, Worker
from streamrt.pipeline._tree import ATOMS, Tree, on_host


class ThreadedWorker(Worker):
    """A worker that takes its batches on a thread of its own, until it finds None."""

    def __init__(self, station: Station) -> None:
        super().__init__(station)
        self._inbox: SimpleQueue[list[Item] | None] = SimpleQueue()
        self._marks: Stream | None = None
        self._exited = self.flow.loop.flag()
        # A daemon, so that a function that never returns cannot keep the program from exiting.
        self._thread = threading.Thread(
            target=copy_context().run,
            args=[self._main],
            name=f"streamrt-stage-{self.label}",
            daemon=True,
        )

    def start(self, tasks: TaskGroup) -> None:
        """Start the thread."""
        self._thread.start()

    def give(self, batch: list[Item]) -> None:
        """Queue a batch for the thread."""
        self._inbox.put(batch)

    def stop(self) -> None:
        """Let the thread end after what it is doing."""
        self._inbox.put(None)

    async def stopped(self) -> None:
        """Wait for the thread to end."""
        if self._thread.is_alive():
            await self._exited.wait()
            self._thread.join()

    def _main(self) -> None:
        self.enter_stage()
        try:
            self._serve()
        finally:
            if self._marks:
                self._marks.close()
            self.flow.loop.soon(self._exited.set)

    def _mark(self, items: list[Item]) -> None:
        """While a trace is being recorded, leave an event in it: this work is on no stream."""
        if tap.observer:
            with suppress(StreamrtError):  # a gap in the trace must not cost an item
                self._marks = self._marks or Stream("cpu", name=f"{self.label} calls")
                self.context_for(items).run(self._marks.record)

    @abstractmethod
    def _serve(self) -> None: ...


class HostWorker(ThreadedWorker):
    """One thread of a host stage."""

    async def stopped(self) -> None:
        """Wait for the thread, unless it is in a function that nothing can interrupt."""
        if self.available and not self.load:
            await super().stopped()

    def _serve(self) -> None:
        try:
            state = [_plain(self.stage.setup())] if self.stage.setup else []
        except BaseException as error:
            self.flow.started(self, error)
            return
        self.flow.started(self)
        while batch := self._inbox.get():
            self._process(batch, state)
            del batch

    def _process(self, batch: list[Item], state: list[Any]) -> None:
        flow, station = self.flow, self.station
        seconds = None
        if live := [item for item in batch if not item.over]:
            self._mark(live)
            start = perf_counter()
            try:
                self.context_for(live).run(self._call, live, state)
            except BaseException as error:  # even SystemExit only fails the items
                flow.fail(station, live, error)
            seconds = perf_counter() - start
            self._mark(live)
        with flow.lock:
            completed = 0
            for item in batch:
                completed += not item.over
                flow.advance(item)
            station.release(self, seconds, completed)

    def _call(self, items: list[Item], state: list[Any]) -> None:
        with Launches(items):
            if self.stage.batch:
                self._call_with_batch(items, state)
            else:
                items[0].value = _plain(self.stage.fn(on_host(items[0].take()), *state))
        for item in items:
            if type(item.value) not in ATOMS:
                self._detach(item)

    def _call_with_batch(self, items: list[Item], state: list[Any]) -> None:
        for item in items:
            try:
                item.value = on_host(item.value)
            except Exception as error:
                self.flow.fail(self.station, [item], error)
        if items := [item for item in items if not item.over]:
            results = _plain(self.stage.fn([item.take() for item in items], *state))
            for item, result in zip(items, split_batch(results, len(items)), strict=True):
                item.value = result

    def _detach(self, item: Item) -> None:
        tree = Tree(item.take())
        tree.detach()
        if tree.tensors:
            asyncio.run(tree.wait())  # so that a failure is pinned on this stage
        item.value = tree.build()


def _plain(result: Any) -> Any:
    if type(result) is CoroutineType:
        result.close()
        raise TypeError(ASYNC_ON_HOST)
    return result
