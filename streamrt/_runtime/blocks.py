"""A cache of free memory blocks in front of a back end's allocator."""

from collections.abc import Callable
from typing import TypeAlias

from streamrt._model.errors import OutOfMemoryError
from streamrt._runtime import janitor
from streamrt._runtime.signals import lock

MakeRoom: TypeAlias = Callable[[], None]
"""Gives the back end all memory that nothing uses. It may block."""


def block_size(nbytes: int) -> int:
    """Round up by at most an eighth, so that requests of about one size share blocks."""
    step = 256 if nbytes < 4096 else min(1 << nbytes.bit_length() - 4, 2 << 20)
    return -(-nbytes // step) * step


class BlockCache:
    """Blocks that no work uses, by size. Past `limit` bytes, the janitor gives some back."""

    def __init__(
        self,
        allocate: Callable[[int], int],
        free: Callable[[int, int], None],
        limit: int,
        make_room: MakeRoom,
    ) -> None:
        self._allocate = allocate
        self._free = free
        self._make_room = make_room
        self.limit = limit
        self.cached = 0
        self.held = 0
        """Bytes taken from the back end, cached or not."""
        self._blocks: dict[int, list[int]] = {}
        self._trimming = False

    def has(self, size: int) -> bool:
        """Whether a block of a size is cached."""
        return bool(self._blocks.get(size))

    def take(self, size: int) -> int:
        """Return a cached block, or 0. Call it under the lock."""
        if blocks := self._blocks.get(size):
            self.cached -= size
            return blocks.pop()
        return 0

    def grow(self, size: int) -> int:
        """Return a new block, giving back all that is unused before refusing. May block."""
        try:
            address = self._allocate(size)
        except OutOfMemoryError:
            self._make_room()
            address = self._allocate(size)
        with lock:
            self.held += size
        return address

    def give(self, address: int, size: int) -> None:
        """Take a block back. Call it under the lock."""
        self._blocks.setdefault(size, []).append(address)
        self.cached += size
        if self.cached > self.limit and not self._trimming:
            self._trimming = True
            janitor.later(self._trim)

    def _trim(self) -> None:
        self._trimming = False
        self.release(keep=self.limit)

    def release(self, keep: int) -> None:
        """Free blocks, those of the size first seen longest ago first, down to `keep` bytes."""
        while True:
            with lock:
                if self.cached <= keep:
                    return
                size = next(iter(self._blocks))
                address = self.take(size)
                if not address:
                    del self._blocks[size]
                    continue
                self.held -= size
            self._free(address, size)
