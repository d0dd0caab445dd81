"""Instructions that involve other threads, the clock or the driver.

By the time one of these runs, `grid` has gathered the threads that take part in it.
"""

from collections.abc import Callable

import numpy as np

from gpusim.errors import CudaError, Status, require
from gpusim.memory import POISON, Span
from gpusim.ptx.instruction import Instruction, Step, UnsupportedError, handles
from gpusim.ptx.movement import ATOMICS, loader
from gpusim.ptx.threads import WARP, Threads, Value

LANES = np.arange(WARP, dtype=np.int32)
LANE_BITS = np.uint32(1) << LANES.astype(np.uint32)
LONGEST_SLEEP = 1e-3


def ballot(t: Threads, predicate: Value) -> Value:
    """For each thread, the lanes of its warp in which the predicate holds."""
    return t.from_warps(np.packbits(t.by_warp(predicate), bitorder="little").view(np.uint32))


def _executing(t: Threads) -> Value:
    return np.True_ if t.mask is None else t.mask


@handles("activemask")
def active_mask(i: Instruction) -> Step:
    write = i.write(0)
    return lambda t: write(t.registers, ballot(t, _executing(t)))


@handles("shfl", "sync up down bfly idx")
def shuffle(i: Instruction) -> Step:
    mode = i.choice(("up", "down", "bfly", "idx"))
    data, operand, bounds, members = i.read(1), i.read(2, "s32"), i.read(3, "s32"), i.read(4)
    result, in_range = [*i.elements(0), "_"][:2]
    write, write_in_range = i.write(result), i.write(in_range, "pred")
    undefined = np.uint32(POISON * 0x01010101)

    def step(t: Threads) -> None:
        r, lane = t.registers, t.rank & 31
        b, segment = operand(r) & 31, bounds(r) >> 8 & 31
        last = lane & segment | bounds(r) & 31 & ~segment
        if mode == "idx":
            source = lane & segment | b & ~segment
        else:
            source = lane - b if mode == "up" else lane + b if mode == "down" else lane ^ b
        valid = source >= last if mode == "up" else source <= last
        source = np.where(valid, source, lane)
        thread = t.ids + (source - lane)
        present = (members(r) >> source & 1 != 0) & (t.rank + (source - lane) < t.block_size)
        if t.mask is not None:
            present &= t.mask.take(thread, mode="clip")
        value = data(r).take(thread, mode="clip") if data(r).ndim else data(r)
        write(r, np.where(present, value, undefined))
        write_in_range(r, valid)

    return step


@handles("vote", "sync all any uni ballot")
def vote(i: Instruction) -> Step:
    predicate, members, write = i.read(1, "pred"), i.read(2, "b32"), i.write(0)
    outcomes: dict[str, Callable[[Value, Value], Value]] = {
        "ballot": lambda ayes, voters: ayes,
        "any": lambda ayes, voters: ayes != 0,
        "all": lambda ayes, voters: ayes == voters,
        "uni": lambda ayes, voters: (ayes == 0) | (ayes == voters),
    }
    outcome = outcomes[i.choice(outcomes)]

    def step(t: Threads) -> None:
        voters = ballot(t, _executing(t)) & members(t.registers)
        write(t.registers, outcome(ballot(t, predicate(t.registers)) & voters, voters))

    return step


def _peers(t: Threads, value: Value, members: Value) -> tuple[Value, Value]:
    """For each thread, its warp's 32 values, and which of those take part with it."""
    warp = t.block * -(-t.block_size // WARP) + t.rank // WARP
    return t.by_warp(value)[warp], (ballot(t, _executing(t)) & members)[:, None] & LANE_BITS != 0


@handles("redux", "sync add min max and or xor", floats=False)
def reduce(i: Instruction) -> Step:
    data, members, write = i.read(1), i.read(2, "b32"), i.write(0)
    name = i.choice(ATOMICS)
    function: Value = ATOMICS[name]

    def step(t: Threads) -> None:
        own = data(t.registers)
        values, taking_part = _peers(t, own, members(t.registers))
        neutral = own.dtype.type(0) if name in ("add", "xor") else own[..., None]
        write(t.registers, function.reduce(np.where(taking_part, values, neutral), 1, own.dtype))

    return step


@handles("match", "sync any all")
def match(i: Instruction) -> Step:
    data, members, unanimous = i.read(1), i.read(2, "b32"), "all" in i
    result, agreed = [*i.elements(0), "_"][:2]
    write, write_agreed = i.write(result, "b32"), i.write(agreed, "pred")

    def step(t: Threads) -> None:
        own = data(t.registers)
        values, taking_part = _peers(t, own, members(t.registers))
        same = taking_part & (values == own[..., None])
        lanes, everyone = (same * LANE_BITS).sum(1), (same == taking_part).all(1)
        write(t.registers, lanes * everyone if unanimous else lanes)
        write_agreed(t.registers, everyone)

    return step


@handles("bar barrier", "sync warp cta aligned red and or popc")
def barrier(i: Instruction) -> Step:
    if len(i.operands) != (3 if "red" in i else 1):
        raise UnsupportedError("a barrier for part of a block")
    whole_block = "warp" not in i
    if "red" not in i:
        return lambda t: t.races.barrier(t.numbers, whole_block=whole_block)
    predicate, write, mode = i.read(2, "pred"), i.write(0), i.choice(("and", "or", "popc"))

    def step(t: Threads) -> None:
        t.races.barrier(t.numbers, whole_block=True)
        votes = predicate(t.registers)
        counted = np.broadcast_to((~votes if mode == "and" else votes) & _executing(t), t.count)
        count = counted.reshape(t.blocks, -1).sum(1)[t.block]
        write(t.registers, count if mode == "popc" else (count == 0) == (mode == "and"))

    return step


@handles("nanosleep")
def sleep(i: Instruction) -> Step:
    duration = i.read(0)

    def step(t: Threads) -> None:
        t.pause = min(float(np.max(t.active(duration(t.registers)))) * 1e-9, LONGEST_SLEEP)

    return step


@handles("trap brkpt")
def trap(i: Instruction) -> Step:
    def step(t: Threads) -> None:
        raise CudaError(Status.LAUNCH_FAILED, "the kernel trapped")

    return step


def _set_conditional(t: Threads, handles: Value, values: Value) -> None:
    for handle, value in zip(handles.tolist(), values.tolist(), strict=True):
        known = t.conditions is not None and handle in t.conditions
        require(known, f"{handle:#x} is not a handle of the running graph", Status.ILLEGAL_ADDRESS)
        if t.conditions is not None:
            t.conditions[handle] = value


def _assert_fail(t: Threads, messages: Value) -> None:
    address, text = int(messages[0]), bytearray()
    while byte := Span(address + len(text), 1).bytes()[0]:
        text.append(byte)
    raise CudaError(Status.ASSERT, f"assertion `{text.decode()}` failed")


# Functions that the driver supplies, with the widths of the arguments that we use.
BUILT_IN: dict[str, tuple[Callable[..., None], tuple[int, ...]]] = {
    "cudaGraphSetConditional": (_set_conditional, (8, 4)),
    "__assertfail": (_assert_fail, (8,)),
}


@handles("call", "uni")
def call(i: Instruction) -> Step:
    """Calls within the module have been inlined, which leaves the driver's own functions."""
    name = next(operand for operand in i.operands if operand[0] != "(")
    if name not in BUILT_IN:
        raise UnsupportedError(f"an external, indirect or recursive call of {name}")
    function, widths = BUILT_IN[name]
    arguments = zip(i.elements(-1), widths, strict=False)
    loaders = [loader(i.read(argument, "u64"), width) for argument, width in arguments]
    return lambda t: function(t, *(np.atleast_1d(load(t)[0]) for load in loaders))
