"""Stream-ordered device memory.

When the last lease on an allocation ends, its block waits for the commands that used it. If those
are all on one stream, that stream may take the block at once for a new output, since it runs in
order. No stream ever waits because of a free.
"""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from streamrt._model.errors import OutOfMemoryError
from streamrt._model.layout import Layout
from streamrt._runtime import janitor, leases, ordering, tap
from streamrt._runtime.blocks import BlockCache, MakeRoom, block_size
from streamrt._runtime.interrupts import protected
from streamrt._runtime.leases import Lease
from streamrt._runtime.line import Line, Stamp
from streamrt._runtime.regions import Allocation, Region
from streamrt._runtime.signals import lock
from streamrt.backends.protocol import Callback, Processor

if TYPE_CHECKING:
    from streamrt._runtime.device import Device

_MAX_CACHED = 1 << 30
_LINES_TO_SWEEP = 8


def when_finished(stamps: Sequence[Stamp], callback: Callback) -> None:
    """Call back when all of some commands have finished. Call it under the lock."""
    left = [stamp for stamp in stamps if not stamp.done()]

    def advance() -> None:
        while left:
            stamp = left.pop()
            if not (signal := stamp.line.finished(stamp)).fired:
                signal.subscribe(advance)
                return
        callback()

    advance()


class Pool:
    """The memory of one device."""

    def __init__(self, device: "Device", processor: Processor, make_room: MakeRoom) -> None:
        self._device = device
        self._capacity = processor.capacity
        limit = min(_MAX_CACHED, processor.capacity // 8)
        self.cache = BlockCache(processor.allocate, processor.free, limit, make_room)
        self._waiting: dict[Line, dict[int, deque[tuple[Stamp, int]]]] = {}
        self._watched: set[Line] = set()
        self._tending = False

    @protected
    def allocate(self, layout: Layout, line: Line | None = None) -> tuple[Region, Lease]:
        """Return memory for a contiguous layout.

        With a `line`, the caller promises that the first use is a write of all of it there.
        """
        size = block_size(layout.nbytes)
        previous = None
        with lock:
            if leases.ended:
                leases.collect()
            if line in self._waiting and (blocks := self._waiting[line].get(size)):
                previous, address = blocks.pop()
            else:
                address = self.cache.take(size)
        address = address or self._find(size, layout)
        allocation = Allocation(self._device, self, size)
        region = allocation.whole = Region(allocation, address, layout)
        region.may_read = region.may_write = line
        if previous:
            region.writes[previous.line] = previous
        return region, Lease(allocation)

    def has_cached(self, layout: Layout) -> bool:
        """Whether `allocate` would not block. The answer holds while the lock is held."""
        leases.collect()
        return self.cache.has(block_size(layout.nbytes))

    def _find(self, size: int, layout: Layout) -> int:
        self._device._check()
        if not size:
            return 0
        if size <= self._capacity:
            janitor.give_way()
            with lock:
                if len(self._waiting) <= _LINES_TO_SWEEP:
                    self.sweep()
                address = self.cache.take(size)
            with suppress(OutOfMemoryError):
                return address or self.cache.grow(size)  # which may block, so not under the lock
        raise OutOfMemoryError(
            f"{self._device} has no room for {layout.nbytes:,} bytes ({layout.dtype}, shape "
            f"{layout.shape}): tensors and pending work hold {self.allocated:,} of its "
            f"{self._capacity:,}. Drop tensors, or drain streams so that their memory returns"
        )

    @property
    def allocated(self) -> int:
        """Bytes that tensors or pending commands hold."""
        return self.cache.held - self.cache.cached

    def release(self, whole: Region) -> None:
        """Take back an allocation whose last lease has ended."""
        allocation = whole.allocation
        if tap.observer:
            tap.observer.freed(whole)
        if allocation.atlas is None:
            users = [*whole.reads.values(), *whole.writes.values()]
        else:
            users = ordering.users(whole)
        # Regions point back at their allocation, and would otherwise wait for the collector.
        for region in allocation.atlas or ():
            region.last_call = None
        whole.last_call = allocation.whole = allocation.atlas = allocation.views = None
        allocation.prefixes = None
        if allocation.size and not self._device._lost:
            self._retire(whole.address, allocation.size, users)

    def _retire(self, address: int, size: int, users: list[Stamp]) -> None:
        last = None
        for stamp in users:
            if stamp.done():
                continue
            if last and last.line is not stamp.line:
                when_finished(users, partial(self.cache.give, address, size))
                return
            if not last or last.position < stamp.position:
                last = stamp
        if last:
            sizes = self._waiting.setdefault(last.line, {})
            sizes.setdefault(size, deque()).append((last, address))
            self._tend_later()
        else:
            self.cache.give(address, size)

    def sweep(self, poll: bool = False) -> None:
        """Cache the blocks whose last command has finished."""
        for line in list(self._waiting):
            self._sweep(line, poll)

    def _sweep(self, line: Line, poll: bool = False) -> None:
        sizes = self._waiting[line]
        for size, blocks in list(sizes.items()):
            for _ in range(len(blocks)):
                stamp, address = block = blocks.popleft()
                if stamp.poll() if poll else stamp.done():
                    self.cache.give(address, size)
                else:
                    blocks.append(block)
                    if len(blocks) > 64 and not poll:
                        break  # a long backlog must not make every allocation slow
            if not blocks:
                del sizes[size]
        if not sizes:
            del self._waiting[line]

    def _tend(self) -> None:
        with lock:
            self._tending = False
            if self._device._lost:
                return
            for line in self._waiting.keys() - self._watched:
                self._sweep(line)
                if sizes := self._waiting.get(line):
                    self._watched.add(line)
                    stamps = [stamp for blocks in sizes.values() for stamp, _ in blocks]
                    oldest = min(stamps, key=lambda stamp: stamp.position)
                    line.finished(oldest).subscribe(partial(self._unwatch, line))

    def _unwatch(self, line: Line) -> None:
        self._watched.discard(line)
        self._tend_later()

    def _tend_later(self) -> None:
        if not self._tending:
            self._tending = True
            janitor.later(self._tend)
