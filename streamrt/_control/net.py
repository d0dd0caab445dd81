"""Nets: commands recorded once, to be launched many times."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, final

from streamrt._control.compound import Compound, Series, devices_of
from streamrt._control.fusion import fuse
from streamrt._control.handle import Handle, start
from streamrt._model.layout import Layout
from streamrt._model.site import caller
from streamrt._runtime import ambient, leases, loops
from streamrt._runtime.command import Command
from streamrt._runtime.device import Device
from streamrt._runtime.failure import Failure
from streamrt._runtime.leases import Lease
from streamrt._runtime.regions import Allocation, Region
from streamrt._runtime.scopes import Scope
from streamrt._runtime.signals import lock
from streamrt._runtime.stains import spoil
from streamrt._runtime.stream import Stream


@final
class Net:
    """The commands recorded by one `capture()`. It keeps their tensors alive."""

    def __init__(self) -> None:
        self._commands: list[Command] = []
        self._leases: dict[Allocation, Lease] = {}
        self._made: list[Allocation] = []
        """What the capture allocated, less what has become `_unseen`."""
        self._unseen: list[Allocation] = []
        self._unusable: str | None = "was not made by `with capture() as net`"
        self._last_fused: tuple[int, Sequence[Command]] = (-1, ())
        self._description: Any = None
        """For recordings, which describe a net once."""

    def launch(self, stream: Stream | None = None) -> Handle[None]:
        """Enqueue the commands. Inside another capture, record them there."""
        site = caller()
        return start(Series(site, self).issued(site), self._home(), stream)

    def _home(self) -> list[Device]:
        return devices_of(self._commands) or [ambient.resolve_device(None)]

    def _recorded(self) -> Sequence[Command]:
        if self._unusable:
            raise ValueError(f"this net {self._unusable}")
        return self._commands

    def _version(self) -> int:
        """Return how many of the net's temporaries nobody can look at, now or ever."""
        with lock:
            leases.collect()
            # A single lease is the net's own.
            self._unseen += [allocation for allocation in self._made if allocation.leases == 1]
            self._made = [allocation for allocation in self._made if allocation.leases > 1]
            return len(self._unseen)

    def _fused(self, version: int) -> Sequence[Command]:
        """Return the commands fused, without writes that were unseen at a version."""
        known, commands = self._last_fused
        if known != version:
            commands = fuse(self._commands, set(self._unseen[:version]))
            self._last_fused = version, commands
        return commands

    def __len__(self) -> int:
        return len(self._commands)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<streamrt.Net of {len(self)} commands>"


class _Recorder:
    def __init__(self, net: Net) -> None:
        self.net = net
        self.task = loops.current_task()
        self._unwritten: set[Region] = set()

    def accepts(self) -> bool:
        return self.task is not None and self.task is loops.current_task()

    def allocate(self, device: Device, layout: Layout) -> tuple[Region, Lease]:
        region, lease = device._pool.allocate(layout)
        self._unwritten.add(region)
        return region, lease

    def record(self, command: Command) -> None:
        net = self.net
        with lock:
            for part in command.parts():
                net._commands.append(part)
                if isinstance(part, Compound):
                    continue  # its own nets hold the leases
                for region in (*part.reads, *part.writes):
                    if region.allocation not in net._leases:
                        net._leases[region.allocation] = Lease(region.allocation)
                for region in self._unwritten.intersection(part.writes):
                    self._unwritten.remove(region)
                    net._made.append(region.allocation)
                    what = "was captured and has not run; launch its net first"
                    spoil([region], Failure(part.name, part.site, what))


@contextmanager
def capture() -> Iterator[Net]:
    """Record this task's operators, calls and launches into a net, in place of running them.

    A tensor made in the block is spoiled until its command has run.
    """
    net = Net()
    net._unusable = "is still being captured; use it after its `with` block"
    recorder = _Recorder(net)
    scope = None
    try:
        scope = Scope(recorder=recorder)
        yield net
    except BaseException:
        net._unusable = "is incomplete, because its capture raised; capture it again"
        raise
    else:
        net._unusable = None
    finally:
        # Tasks started inside the block inherit the recorder, and should not keep the net alive.
        # These are plain stores, which Ctrl-C cannot get between.
        recorder.task = None
        del recorder.net
        if scope:
            scope.end(None)
