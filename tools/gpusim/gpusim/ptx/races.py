"""Finds a read and a write of one byte, by two threads of a launch, that nothing orders.

Threads run in lockstep here and memory is sequentially consistent, so a kernel that lacks a barrier
or a fence still gives the right answer. Two accesses count as ordered if

- a barrier of their block or their warp lies between them, or
- the first was published and the second's thread has acquired. A thread publishes with a fence and
  then an atomic or volatile write, and acquires with an atomic or volatile access and then a
  fence. Barriers extend both to its block. Addresses and scopes are not compared.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpusim.errors import CudaError, Status

Numbers = NDArray[Any]

WARP = 32


class Races:
    """The history of one launch. Its threads are numbered block after block."""

    def __init__(self, threads: int, block_size: int) -> None:
        self._threads = threads
        self._block_size = block_size
        self._now = 1
        self._histories: dict[int, Numbers] = {}
        # For each thread, when it last passed each kind of barrier and a fence.
        self._block_met, self._warp_met, self._fenced, self._met_before_fence = np.zeros(
            (4, threads), np.int64
        )
        self._published = np.zeros(threads, np.int64)  # Its accesses before this time are.
        self._listened, self._acquired = np.zeros((2, threads), bool)

    def forget(self, region: int) -> None:
        self._histories.pop(region, None)

    def barrier(self, threads: Numbers, *, whole_block: bool) -> None:
        self._now += 1
        self._warp_met[threads] = self._now
        if whole_block:
            self._block_met[threads] = self._now
            by_block = self._acquired.reshape(-1, self._block_size)
            by_block[threads[self._acquired[threads]] // self._block_size] = True

    def fence(self, threads: Numbers) -> None:
        self._now += 1
        self._fenced[threads] = self._now
        self._met_before_fence[threads] = self._block_met[threads]
        self._acquired[threads] |= self._listened[threads]

    def signal(self, threads: Numbers, *, write: bool) -> None:
        """Note an atomic or volatile access."""
        self._listened[threads] = True
        if write and len(threads := threads[self._fenced[threads] > 0]):
            by_block = self._published.reshape(-1, self._block_size)
            np.maximum.at(
                by_block, threads // self._block_size, self._met_before_fence[threads, None]
            )
            self._published[threads] = self._fenced[threads]

    def access(
        self, region: int, extent: int, places: Numbers, threads: Numbers, *, write: bool
    ) -> None:
        """Check and note a plain access. `places` has a row of byte offsets for each thread."""
        if region not in self._histories:
            self._histories[region] = np.zeros((3, extent), np.int64)
        # Stamps of each byte's last write, its last read, and a read by some other thread.
        writes, reads, other_reads = self._histories[region]
        threads = np.broadcast_to(threads[:, None], places.shape)
        for stamps in (reads, other_reads) if write else (writes,):
            self._require_order(stamps[places], threads)
        own = self._now * self._threads + threads
        if write:
            writes[places] = own
            return
        before = reads[places]
        reads[places] = own
        kept = reads[places]
        lost = np.where(kept == own, before, own)
        differs = (lost != 0) & ((lost - kept) % self._threads != 0)
        other_reads[places[differs]] = lost[differs]

    def _require_order(self, stamps: Numbers, threads: Numbers) -> None:
        found = stamps != 0
        (when, other), this = np.divmod(stamps[found], self._threads), threads[found]
        (block, rank), (other_block, other_rank) = (
            np.divmod(each, self._block_size) for each in (this, other)
        )
        same_warp = rank // WARP == other_rank // WARP
        met = np.where(same_warp, self._warp_met[this], self._block_met[this])
        ordered = (other == this) | ((block == other_block) & (when < met))
        ordered |= self._acquired[this] & (when < self._published[other])
        if not ordered.all():
            at = ordered.argmin()
            scope = "one block" if block[at] == other_block[at] else "different blocks"
            reason = (
                f"of threads {other_rank[at]} and {rank[at]} of {scope}, one writes what the other"
                " reads, with no barrier or fence that orders them"
            )
            raise CudaError(Status.LAUNCH_FAILED, reason)
