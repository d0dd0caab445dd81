"""Runs a launch, a batch of thread blocks at a time.

Threads that are about to run the same basic block form a group. The group at the earliest block
goes first, so threads that have diverged catch up with each other and rejoin.
"""

import math
import time
from operator import attrgetter

import numpy as np

from gpusim.errors import CudaError
from gpusim.machine import Device
from gpusim.ptx.collectives import ballot
from gpusim.ptx.program import Block, Program
from gpusim.ptx.races import Races
from gpusim.ptx.threads import LOCAL, PARAM, SHARED, WARP, Conditions, Mask, Threads, Value
from gpusim.scheduler import Steps, chance

Dimensions = tuple[int, ...]
Groups = dict[Block, Mask]

BATCH = 8192  # Threads in flight together. More would only fall out of the cache.
SLICE = 0.0005  # Seconds that a kernel runs before other streams get a chance.
PATIENCE = 64  # Laps of a loop before its threads step aside: they may be waiting for the others.


def _coordinate(index: Value, sizes: Dimensions, axis: int) -> Value:
    if sizes[axis] == 1:
        return 0
    index = index // math.prod(sizes[:axis]) if axis else index
    return index % sizes[axis] if math.prod(sizes[axis + 1 :]) > 1 else index


def _special(
    name: str, t: Threads, block_ids: Value, grid: Dimensions, block: Dimensions, shared: int
) -> Value:
    kind, _, axis = name[1:].partition(".")
    if axis:
        n = "xyz".index(axis)
        if kind in ("ntid", "nctaid"):
            return (block if kind == "ntid" else grid)[n]
        if kind == "tid":
            return _coordinate(t.rank, block, n)
        return _coordinate(block_ids[t.block] if t.blocks > 1 else block_ids[0], grid, n)
    bit = 1 << t.rank % WARP
    return {
        "laneid": t.rank % WARP,
        "warpid": t.rank // WARP,
        "smid": 0,
        "nsmid": 1,
        "dynamic_smem_size": shared,
        "lanemask_eq": bit,
        "lanemask_lt": bit - 1,
        "lanemask_le": 2 * bit - 1,
        "lanemask_ge": -bit,
        "lanemask_gt": -2 * bit,
    }[kind]


def run_grid(
    program: Program,
    device: Device,
    grid: Dimensions,
    block: Dimensions,
    shared: int,
    arguments: bytes,
    conditions: Conditions | None,
) -> Steps:
    blocks, block_size = math.prod(grid), math.prod(block)
    sizes = {SHARED: program.dynamic_start + shared, LOCAL: program.local_size}
    sizes[PARAM] = len(arguments)
    races = Races(blocks * block_size, block_size)
    direction = chance.choice((1, -1))  # Nothing promises that block 0 goes first.
    for start in range(0, blocks, BATCH // block_size)[::direction]:
        block_ids = np.arange(start, min(start + BATCH // block_size, blocks))[::direction]
        t = Threads(device, races, start, len(block_ids), block_size, sizes, arguments, conditions)
        t.registers = program.registers.copy()
        for name, slot in program.special.items():
            t.registers[slot] = np.uint32(_special(name, t, block_ids, grid, block, shared))
        batch = Batch(t, program.entry)
        while True:
            try:
                with np.errstate(all="ignore"):
                    batch.run(time.monotonic() + SLICE)
            except CudaError as error:
                raise CudaError(error.status, f"{program.name}: {error.reason}") from None
            if batch.finished:
                break
            pause, t.pause = t.pause, 0.0
            yield pause
        if blocks * block_size > BATCH:
            yield 0.0


class Batch:
    def __init__(self, threads: Threads, entry: Block) -> None:
        self.t = threads
        self.everyone = np.ones(threads.count, bool)
        self.ready: Groups = {entry: self.everyone}
        self.gathering: Groups = {}  # Waiting for the rest of their warp or thread block.
        self.resting: Groups = {}  # Out of patience.
        self.laps = 0

    @property
    def finished(self) -> bool:
        return not (self.ready or self.gathering or self.resting)

    def run(self, deadline: float) -> None:
        t = self.t
        while not self.finished:
            if not self.ready:
                self._wake()
            block = min(self.ready, key=attrgetter("order"))
            mask = self.ready.pop(block)
            t.select(None if mask is self.everyone else mask)
            self._execute(block, mask)
            self._branch(block, mask)
            if t.pause or time.monotonic() > deadline:
                return

    def _execute(self, block: Block, mask: Mask) -> None:
        t, registers = self.t, self.t.registers
        # Steps overwrite every thread's registers, so save those that waiting threads still need.
        needed, saved = 0, []
        if mask is not self.everyone:
            for waiting in (*self.ready, *self.gathering, *self.resting):
                needed |= waiting.live
            needed &= block.written
        while needed:
            slot = needed.bit_length() - 1
            saved.append((slot, registers[slot]))
            needed ^= 1 << slot
        steps = block.steps
        try:
            for step in steps:
                step(t)
        except CudaError as error:
            culprit = block.instructions[steps.index(step)]
            raise CudaError(error.status, f"{error.reason}, in `{culprit}`") from None
        for slot, old in saved:
            registers[slot] = np.where(mask, registers[slot], old)

    def _branch(self, block: Block, mask: Mask) -> None:
        successors, select = block.successors, block.select
        if select is None:
            if successors:
                self._send(block, successors[0], mask)
            return
        choice = select(self.t.registers)
        if not choice.ndim:
            self._send(block, successors[int(choice)], mask)
        elif choice.dtype == bool:
            taken = choice if mask is self.everyone else choice & mask
            count = np.count_nonzero(taken)
            if count == 0 or count == np.count_nonzero(mask):
                self._send(block, successors[bool(count)], mask)
            else:
                self._send(block, successors[0], mask ^ taken)
                self._send(block, successors[1], taken)
        else:
            for index in np.unique(choice[mask]):
                self._send(block, successors[index], mask & (choice == index))

    def _send(self, source: Block, target: Block, mask: Mask) -> None:
        if not target.instructions and not target.successors:
            return
        backwards = target.order <= source.order
        self.laps += backwards
        if target.barrier or (target.members and mask is not self.everyone):
            self._join(self.gathering, target, mask)
        elif backwards and self.laps >= PATIENCE:
            self._join(self.resting, target, mask)
        else:
            self._join(self.ready, target, mask)

    def _join(self, groups: Groups, block: Block, mask: Mask) -> None:
        if block in groups:
            mask = groups[block] | mask
            if np.count_nonzero(mask) == len(mask):
                mask = self.everyone
        groups[block] = mask

    def _wake(self) -> None:
        """Nothing can run: release the threads whose wait is over, and those that rested."""
        t = self.t
        self.laps = 0
        alive = np.logical_or.reduce([*self.gathering.values(), *self.resting.values()])
        at_barrier = [mask for block, mask in self.gathering.items() if block.barrier]
        late = alive & ~np.logical_or.reduce(at_barrier) if at_barrier else alive
        for block, mask in list(self.gathering.items()):
            if block.members:
                going = mask & (ballot(t, alive & ~mask) & block.members(t.registers) == 0)
            else:
                going = mask & ~late.reshape(t.blocks, -1).any(1)[t.block]
            self._release(block, going)
        for block, mask in self.resting.items():
            self._join(self.ready, block, mask)
        self.resting = {}
        if not self.ready:  # A warp's lanes may meet at different copies of an instruction.
            block = min((b for b in self.gathering if b.members), key=attrgetter("order"))
            self._release(block, self.gathering[block])

    def _release(self, block: Block, going: Mask) -> None:
        count = np.count_nonzero(going)
        if not count:
            return
        mask = self.gathering.pop(block)
        if count < np.count_nonzero(mask):
            self.gathering[block], mask = mask ^ going, going
        self._join(self.ready, block, mask)
