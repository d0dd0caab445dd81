"""A batch of thread blocks in flight: their registers, and the memory that they can see.

Shared, local and parameter memory each have a window in the one address space, below 2 GiB. An
address therefore means the same in every state space, and `cvta` has nothing to do.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpusim.errors import CudaError, Status
from gpusim.machine import Device
from gpusim.memory import POISON, allocation_at, describe_stray, round_up
from gpusim.options import options
from gpusim.ptx.races import WARP, Races

# An array with an element for each thread, or one NumPy scalar where all threads agree.
Value = Any
Mask = NDArray[np.bool_]
Conditions = dict[int, int | None]

WINDOW = 1 << 24
SHARED, LOCAL, PARAM = 0x7D * WINDOW, 0x7E * WINDOW, 0x7F * WINDOW
SPACES = {SHARED: "shared", LOCAL: "local", PARAM: "param"}


class Region(NamedTuple):
    space: str
    address: int
    size: int
    words: NDArray[Any]
    rows: Value = None  # Where each thread's own part of `words` starts.


class Piece(NamedTuple):
    """Part of an access: `words[index]`, for the active threads that `which` picks, or all."""

    words: NDArray[Any]
    index: Value
    which: Value


class Threads:
    def __init__(
        self,
        device: Device,
        races: Races,
        first_block: int,
        blocks: int,
        block_size: int,
        sizes: dict[int, int],
        arguments: bytes,
        conditions: Conditions | None,
    ) -> None:
        self.device = device
        self.races = races
        self.blocks = blocks
        self.block_size = block_size
        self.count = blocks * block_size
        self.conditions = conditions
        self.arguments = arguments
        self.registers: list[Value] = []
        self.pause = 0.0
        self.mask: Mask | None = None  # The threads now executing; None for all.
        self._lanes: Value = None
        self._sizes = sizes
        self._windows: dict[int, NDArray[np.uint8]] = {}
        self._regions: dict[tuple[int, int], Region] = {}
        self._first = first_block * block_size
        races.forget(SHARED)  # What it knows is of the last batch's.
        self.ids = np.arange(self.count)
        self.block, self.rank = np.divmod(self.ids, block_size)

    def select(self, mask: Mask | None) -> None:
        if mask is not self.mask:
            self.mask, self._lanes = mask, None

    @property
    def lanes(self) -> Value:
        """The numbers of the threads now executing."""
        if self._lanes is None:
            self._lanes = self.ids if self.mask is None else self.mask.nonzero()[0]
        return self._lanes

    @property
    def numbers(self) -> Value:
        """Like `lanes`, but counted through the whole launch."""
        return self._first + self.lanes

    def active(self, value: Value) -> Value:
        return value if self.mask is None or not value.ndim else value[self.lanes]

    def each(self, value: Value) -> Value:
        """Like `active`, but always an array."""
        return self.active(value) if value.ndim else np.full(len(self.lanes), value)

    def spread(self, value: Value) -> Value:
        """The inverse of `active`."""
        if self.mask is None or not value.ndim:
            return value
        full = np.zeros(self.count, value.dtype)
        full[self.lanes] = value
        return full

    def by_warp(self, value: Value, padding: int = 0) -> Value:
        """One row of 32 for each warp."""
        padded = np.full((self.blocks, round_up(self.block_size, WARP)), padding, value.dtype)
        padded[:, : self.block_size] = value.reshape(self.blocks, -1) if value.ndim else value
        return padded.reshape(-1, WARP)

    def from_warps(self, rows: Value) -> Value:
        """The inverse of `by_warp`. A row may also be one value for the whole warp."""
        rows = rows.repeat(WARP) if rows.ndim == 1 else rows
        return rows.reshape(self.blocks, -1)[:, : self.block_size].ravel()

    def _window(self, base: int, width: int) -> Region:
        size = self._sizes[base]
        stride = round_up(size, 16)
        owners, copies = (self.block, self.blocks) if base == SHARED else (self.ids, self.count)
        if base not in self._windows:
            self._windows[base] = (
                np.frombuffer(self.arguments.ljust(stride), np.uint8)
                if base == PARAM
                else np.full(stride * copies, POISON, np.uint8)
            )
        rows = None if base == PARAM or copies == 1 else owners * (stride // width)
        return Region(SPACES[base], base, size, self._windows[base].view(f"u{width}"), rows)

    def _region(self, address: int, width: int, write: bool) -> Region:
        base = address & -WINDOW
        if base in SPACES:
            if write and base == PARAM:
                raise CudaError(Status.INVALID_ADDRESS_SPACE, "kernel parameters are read-only")
            if (base, width) not in self._regions:
                self._regions[base, width] = self._window(base, width)
            return self._regions[base, width]
        found = allocation_at(address)
        if found is None:
            raise CudaError(Status.ILLEGAL_ADDRESS, describe_stray(address))
        found.check_usable()
        words = found.words(width)
        if found.device is not self.device:
            if not found.reachable_from(self.device, write=write):
                raise CudaError(Status.ILLEGAL_ADDRESS, f"this device has no access to {found}")
            if write and self.device.loses_writes_to(found.device):
                words = words.copy()
        return Region("global", found.address, found.size, words)

    def locate(
        self, address: Value, width: int, size: int, space: str, *, write: bool, plain: bool = False
    ) -> list[Piece]:
        """Check an access of `size` bytes by each active thread, in words of `width` bytes."""
        address = self.active(address)
        if size > 1 and int(np.bitwise_or.reduce(address) if address.ndim else address) % size:
            bad = next(int(each) for each in np.atleast_1d(address) if each % size)
            raise CudaError(Status.MISALIGNED_ADDRESS, f"{bad:#x} is not aligned to {size} bytes")
        pieces, remaining = [], None
        while True:
            first = int(address[0] if address.ndim else address)
            region = self._region(first, width, write)
            _check(region, first, size, space)
            offset, which, outside = address - region.address, remaining, None
            if offset.ndim and np.maximum.reduce(offset) > region.size - size:
                outside = offset > region.size - size
                remaining = np.arange(len(offset)) if remaining is None else remaining
                offset, which = offset[~outside], remaining[~outside]
            index = offset >> (width.bit_length() - 1)
            index = index.view(np.int64) if index.ndim else np.int64(index)
            if region.rows is not None:
                rows = self.active(region.rows)
                index = index + (rows if which is None else rows[which])
            if not plain and region.space in ("shared", "global"):
                self.races.signal(self.numbers, write=write)
            elif region.space == "shared" or (region.space == "global" and options.check_races):
                threads = self.numbers if which is None else self.numbers[which]
                places = np.broadcast_to(index * width, threads.shape)[:, None] + np.arange(size)
                extent = max(region.size, region.words.nbytes)  # A window has a copy per block.
                self.races.access(region.address, extent, places, threads, write=write)
            pieces.append(Piece(region.words, index, which))
            if outside is None or remaining is None:
                return pieces
            address, remaining = address[outside], remaining[outside]


def _check(region: Region, address: int, size: int, space: str) -> None:
    # The parameters of device functions live in local memory, and constants in global memory.
    if space and space != region.space and (space, region.space) != ("param", "local"):
        reason = f"{address:#x} is a {region.space} address, not a {space} one"
        raise CudaError(Status.INVALID_ADDRESS_SPACE, reason)
    if address + size > region.address + region.size:
        reason = (
            f"{size} bytes at offset {address - region.address} run past the end of"
            f" {region.size} bytes of {region.space} memory"
        )
        raise CudaError(Status.ILLEGAL_ADDRESS, reason)
