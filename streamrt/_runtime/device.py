"""Devices: naming them, opening them, and losing them to a fault."""

import os
import re
import threading
import time
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Literal, TypeAlias, final

from streamrt._model.errors import DeviceLostError, NoDeviceError, OutOfMemoryError, StreamrtError
from streamrt._model.site import describe
from streamrt._runtime import janitor, leases, process
from streamrt._runtime.blocks import BlockCache
from streamrt._runtime.callers import running_calls, stream_threads
from streamrt._runtime.line import Line, Stamp
from streamrt._runtime.memory import Pool
from streamrt._runtime.plan import Plan
from streamrt._runtime.side import SideQueues
from streamrt._runtime.signals import FIRED, Errand, Signal, lock
from streamrt._support import log
from streamrt._support.threads import compilers
from streamrt.backends import registry
from streamrt.backends.protocol import Processor, Queue, UnavailableError

if TYPE_CHECKING:
    from streamrt._runtime.stream import Stream

_MAX_SPARE_QUEUES = 16
_MAX_CACHED_PINNED = 256 << 20
_MAX_SUSPECTS = 10


@dataclass(frozen=True)
class PendingCommand:
    """A command that has not finished, and the seconds since it was enqueued."""

    name: str
    stream: str
    source: str
    age: float


@dataclass(frozen=True)
class DeviceStatus:
    """A snapshot of a device. If not `healthy`, `error` says why, and only a restart helps.

    `stuck` has the calls that are still running though cancelled, or after ten seconds.
    """

    healthy: bool
    error: str | None
    streams: int
    pending: int
    oldest: PendingCommand | None
    allocated_bytes: int
    cached_bytes: int
    stuck: tuple[PendingCommand, ...] = ()


@final
class Device:
    """One GPU, or one logical CPU device. Get it from `streamrt.device`; it opens on first use."""

    _processor: Processor
    _pool: Pool
    _pinned: BlockCache
    _side: SideQueues
    _default_line: Line

    def __init__(self, device_type: str, index: int) -> None:
        self._type = device_type
        self._index = index
        self._opened = False
        self._opening = threading.Lock()
        self._lost: str | None = None
        self._lines: set[Line] = set()
        self._default_stream: Stream | None = None
        self._spare_queues: list[Queue] = []
        self._plans: dict[tuple[object, ...], Plan] = {}
        self._probes: dict[Device, Signal] = {}
        self._linked: set[Device] = set()

    @property
    def type(self) -> str:
        """The back end's name: "cuda" or "cpu"."""
        return self._type

    @property
    def index(self) -> int:
        """The number of the device among those of its type."""
        return self._index

    @property
    def default_stream(self) -> "Stream":
        """The stream that tasks use until they choose another. It never closes."""
        from streamrt._runtime.stream import Stream

        self._open()
        with lock:
            if self._default_stream is None:
                self._default_stream = Stream._adopt(self._default_line)
            return self._default_stream

    def status(self) -> DeviceStatus:
        """Return health, load and memory use. It makes no driver call, so it never hangs."""
        with lock:
            waiting = [] if self._lost else [line.unfinished() for line in self._lines]
            heads = [stamps[0] for stamps in waiting if stamps]
            oldest = min(heads, key=lambda stamp: stamp.position, default=None)
            live = self._opened and not self._lost
            if live:
                leases.collect()
                self._pool.sweep()
            return DeviceStatus(
                healthy=not self._lost,
                error=self._lost,
                streams=sum(not line.internal for line in self._lines),
                pending=sum(map(len, waiting)),
                oldest=_pending_command(oldest) if oldest else None,
                allocated_bytes=self._pool.allocated if live else 0,
                cached_bytes=self._pool.cache.cached if live else 0,
                stuck=tuple(
                    _pending_command(call.job.stamp)
                    for call in running_calls()
                    if call.job.line.device is self and call.is_stuck()
                ),
            )

    async def prepare(self, reserve: int = 0) -> None:
        """Open the device and make room for `reserve` bytes of tensors, both off the event loop."""
        from streamrt._runtime.waiting import in_thread

        if not isinstance(reserve, int) or reserve < 0:
            raise ValueError(f"reserve is a number of bytes, 0 or more, not {reserve!r}")
        await in_thread(compilers, partial(self._prepare, reserve))

    def _prepare(self, reserve: int) -> None:
        self._open()
        if reserve:
            try:
                self._processor.reserve(reserve)
            except OutOfMemoryError:
                self._make_room()
                self._processor.reserve(reserve)
            self._pool.cache.limit = max(self._pool.cache.limit, reserve)

    async def route_from(self, other: "DeviceLike") -> Literal["same", "shared", "peer", "host"]:
        """Return how copies from another device get here.

        "shared" is between CPU devices, "peer" is over a link that has carried a test pattern
        intact, and "host" is through host memory.
        """
        from streamrt._runtime.waiting import park

        other = device(other)
        for each in (self, other):
            if not each._opened:
                await each.prepare()
        shared = self._processor.host_addressable and other._processor.host_addressable
        if other is self or shared:
            await park(FIRED)
            return "same" if other is self else "shared"
        await park(self._probe(other))
        return "peer" if other in self._linked else "host"

    def _probe(self, origin: "Device") -> Signal:
        """Return a signal for when `_linked` is right about another open device."""
        with lock:
            if origin.type == self._type and origin not in self._probes:
                self._probes[origin] = Errand(compilers, partial(self._connect, origin))
            return self._probes.get(origin, FIRED)

    def _connect(self, origin: "Device") -> None:
        try:
            if self._processor.connect(origin._processor):
                self._linked.add(origin)
        except StreamrtError as error:
            log.warning(
                "copying through the host", to=str(self), source=str(origin), why=str(error)
            )

    def __str__(self) -> str:
        return f"{self._type}:{self._index}"

    def __repr__(self) -> str:
        return f"streamrt.device('{self}')"

    def __reduce__(self) -> tuple[object, ...]:
        return device, (str(self),)

    def _check(self) -> None:
        if self._lost:
            raise DeviceLostError(self._lost)

    def _open(self) -> "Device":
        self._check()
        if not self._opened:
            if process.refusal:  # before the lock, which a fork may have left held
                raise DeviceLostError(process.refusal)
            with self._opening:
                if not self._opened:
                    self._start(registry.lookup(self._type).open(self._index, self._lose))
        return self

    def _start(self, processor: Processor) -> None:
        self._processor = processor
        self._pool = Pool(self, processor, self._make_room)
        self._pinned = BlockCache(
            processor.allocate_host, processor.free_host, _MAX_CACHED_PINNED, self._make_host_room
        )
        self._side = SideQueues(self)
        queue = processor.create_queue(0)
        with lock:
            self._default_line = Line(self, queue, f"{self} default", "auto")
            self._opened = True
            janitor.start()
        log.debug("device opened", device=str(self), name=processor.name)

    def _make_room(self) -> None:
        """Give back the unused memory of every device that shares this one's, as CPU devices do."""
        siblings = [each for each in process.opened() if each._processor is self._processor]
        with lock:
            leases.collect()
            for each in siblings:
                each._pool.sweep(poll=True)
        for each in siblings:
            each._pool.cache.release(keep=0)
            if self._processor.host_addressable:
                each._pinned.release(keep=0)

    def _make_host_room(self) -> None:
        if self._processor.host_addressable:
            self._make_room()
        for each in process.opened():
            if each.type == self._type:
                each._pinned.release(keep=0)

    def _borrow_queue(self) -> Queue:
        return self._spare_queues.pop() if self._spare_queues else self._processor.create_queue(0)

    def _return_queue(self, queue: Queue) -> None:
        if len(self._spare_queues) < _MAX_SPARE_QUEUES:
            self._spare_queues.append(queue)
        else:
            self._destroy_queue(queue)

    def _destroy_queue(self, queue: Queue) -> None:
        stream_threads.release(queue)
        if not self._lost:
            queue.destroy()

    def _lose(self, cause: Exception) -> None:
        with lock:
            if self._lost:
                return
            stamps = [stamp for line in self._lines for stamp in line.unfinished()]
            submitted = sorted((s for s in stamps if s.ticket), key=lambda stamp: stamp.position)
            running = [line.backlog[0].stamp for line in self._lines if line.backlog]
            suspects = "".join(f"\n  {stamp}" for stamp in (submitted + running)[:_MAX_SUSPECTS])
            self._lost = f"{self} is lost, and the process must be restarted: {cause}"
            if suspects:
                self._lost += f"\nThe oldest unfinished commands were:{suspects}"
            for line in list(self._lines):
                line.lose()
        log.warning("device lost", device=str(self), error=self._lost)


def _pending_command(stamp: Stamp) -> PendingCommand:
    age = time.monotonic() - stamp.time
    return PendingCommand(stamp.name, stamp.line.name, describe(stamp.site), age)


DeviceLike: TypeAlias = Device | str


def device(spec: DeviceLike | None = None) -> Device:
    """Return the device named, such as "cuda:1" or "cpu".

    With no name, it is $STREAMRT_DEVICE, or else the first GPU, or else "cpu:0".
    """
    if isinstance(spec, Device):
        return spec
    if spec is None:
        spec = os.environ.get("STREAMRT_DEVICE") or _best_type()
    if not isinstance(spec, str):
        raise TypeError(f"a device is a Device or a name such as 'cuda:0', not {spec!r}")
    return _named(spec)


def needs_back_end(spec: DeviceLike | None) -> bool:
    """Whether looking a device up would import its back end, and perhaps start a GPU's driver."""
    if spec is None:
        spec = os.environ.get("STREAMRT_DEVICE")
        if not spec:
            return not _best_type.cache_info().currsize or needs_back_end(_best_type())
    return isinstance(spec, str) and not registry.has_started(spec.partition(":")[0])


@cache
def _named(spec: str) -> Device:
    match = re.fullmatch(r"(\w+)(?::([0-9]+))?", spec)
    if not match:
        raise ValueError(f"{spec!r} is not a device name; write it like 'cuda:0' or 'cpu'")
    device_type, index = match[1], int(match[2] or 0)
    try:
        count = registry.lookup(device_type).count()
    except UnavailableError as error:
        raise NoDeviceError(f"{spec} is not available: {error}") from None
    if index >= count:
        raise NoDeviceError(f"there is no {spec}: this machine has {count} {device_type} device(s)")
    return process.devices.setdefault((device_type, index), Device(device_type, index))


@cache
def _best_type() -> str:
    try:
        return "cuda" if registry.lookup("cuda").count() else "cpu"
    except UnavailableError as error:
        if error.present:
            log.warning("a GPU is present but unusable, so using the CPU", reason=str(error))
        return "cpu"


def devices(type: str | None = None) -> list[Device]:  # noqa: A002
    """Return the usable devices of one type, or of all types with GPUs first."""
    if type is None:
        return [found for each in registry.types() for found in devices(each)]
    try:
        count = registry.lookup(type).count()
    except UnavailableError:
        return []
    return [_named(f"{type}:{index}") for index in range(count)]
