"""Nets: commands recorded once, to be launched many times."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import final

from streamrt._control.execute.compound import Compound, GraphLaunch
from streamrt._control.graph import Graph, devices_of
from streamrt._control.handle import Handle, start
from streamrt._model.layout import Layout
from streamrt._model.site import caller
from streamrt._runtime import ambient, loops
from streamrt._runtime.command import Command
from streamrt._runtime.device import Device
from streamrt._runtime.failure import Failure
from streamrt._runtime.leases import Lease
from streamrt._runtime.regions import Region
from streamrt._runtime.scopes import Scope
from streamrt._runtime.signals import lock
from streamrt._runtime.stains import spoil
from streamrt._runtime.stream import Stream


@final
class Net:
    """The commands recorded by one `capture()`. It keeps their tensors alive."""

    def __init__(self) -> None:
        self._graph = Graph(unusable="was not made by `with capture() as net`")

    def launch(self, stream: Stream | None = None) -> Handle[None]:
        """Enqueue the commands. Inside another capture, record them there."""
        site = caller()
        command = GraphLaunch(site, self._graph).for_launch(site)
        devices = devices_of(self._graph.commands) or [ambient.resolve_device(None)]
        return start(command, devices, stream)

    def __len__(self) -> int:
        return len(self._graph.commands)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<streamrt.Net of {len(self)} commands>"


class _Recorder:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.task = loops.current_task()
        self._unwritten: set[Region] = set()

    def accepts(self) -> bool:
        return self.task is not None and self.task is loops.current_task()

    def allocate(self, device: Device, layout: Layout) -> tuple[Region, Lease]:
        region, lease = device._pool.allocate(layout)
        self._unwritten.add(region)
        return region, lease

    def record(self, command: Command) -> None:
        graph = self.graph
        with lock:
            for part in command.parts():
                graph.commands.append(part)
                if isinstance(part, Compound):
                    continue  # its own graphs hold the leases
                for region in (*part.reads, *part.writes):
                    if region.allocation not in graph.leases:
                        graph.leases[region.allocation] = Lease(region.allocation)
                for region in self._unwritten.intersection(part.writes):
                    self._unwritten.remove(region)
                    graph.temporaries.append(region.allocation)
                    what = "was captured and has not run; launch its net first"
                    spoil([region], Failure(part.name, part.site, what))


@contextmanager
def capture() -> Iterator[Net]:
    """Record this task's operators, calls and launches into a net, in place of running them.

    A tensor made in the block is spoiled until its command has run.
    """
    net = Net()
    graph = net._graph
    graph.unusable = "is still being captured; use it after its `with` block"
    recorder = _Recorder(graph)
    scope = None
    try:
        scope = Scope(recorder=recorder)
        yield net
    except BaseException:
        graph.unusable = "is incomplete, because its capture raised; capture it again"
        raise
    else:
        graph.unusable = None
    finally:
        # Tasks started inside the block inherit the recorder, and should not keep its graph alive.
        # These are plain stores, which Ctrl-C cannot get between.
        recorder.task = None
        del recorder.graph
        if scope:
            scope.end(None)
