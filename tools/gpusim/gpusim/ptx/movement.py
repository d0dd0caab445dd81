"""Moves, loads, stores and atomics."""

import time
from collections.abc import Callable

import numpy as np

from gpusim.ptx.floats import Function
from gpusim.ptx.instruction import FLOATS, TYPES, Instruction, Reader, Step, handles, storage
from gpusim.ptx.rounding import flush, narrow, widen
from gpusim.ptx.threads import PARAM, SPACES, WINDOW, Threads, Value

STATE_SPACES = {
    **{space: space for space in ("global", "shared", "local", "param")},
    "const": "global",
    "shared::cta": "shared",
    "param::entry": "param",
    "param::func": "param",
}
ORDERED = ("volatile", "relaxed", "acquire", "release", "acq_rel", "mmio")
# There are no caches and one thread of control, so scopes and cache hints change nothing.
ACCESS = " ".join([*STATE_SPACES, *ORDERED, "weak cta gpu sys nc ca cg cs lu cv wb wt"])
CLOCKS = {
    "%clock": 0,
    "%clock64": 0,
    "%globaltimer": 0,
    "%globaltimer_lo": 0,
    "%globaltimer_hi": 32,
}

ATOMICS: dict[str, Function] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


@handles("mov")
def move(i: Instruction) -> Step:
    if i.operands[1] in CLOCKS:
        shift = CLOCKS[i.operands[1]]
        return i.compute(lambda: np.uint64(time.monotonic_ns() >> shift))
    targets, sources, dtype = i.elements(0), i.elements(1), storage(i.type)
    if len(targets) == len(sources):
        return i.compute(lambda value: value, i.read(sources[0]))
    bits = i.bits // max(len(targets), len(sources))
    if len(targets) == 1:
        return i.compute(
            lambda *parts: sum(part.astype(dtype) << n * bits for n, part in enumerate(parts)),
            *(i.read(source, f"b{bits}") for source in sources),
        )
    whole, writers = i.read(1, f"b{i.bits}"), [i.write(name, f"b{bits}") for name in targets]

    def unpack(t: Threads) -> None:
        value = whole(t.registers)
        for n, write in enumerate(writers):
            write(t.registers, value >> n * bits)

    return unpack


@handles("cvta", " ".join([*STATE_SPACES, "to"]))
def convert_address(i: Instruction) -> Step:
    return i.compute(lambda address: address, i.read(1))


@handles("isspacep", " ".join(STATE_SPACES))
def in_space(i: Instruction) -> Step:
    space = STATE_SPACES[i.choice(STATE_SPACES)]
    windows = [base // WINDOW for base, name in SPACES.items() if space in (name, "global")]
    return i.compute(
        lambda address: np.isin(address // WINDOW, windows, invert=space == "global"),
        i.read(1, "u64"),
        result="pred",
    )


def _space(i: Instruction) -> str:
    return STATE_SPACES.get(i.choice(STATE_SPACES), "")


def _with_fences(i: Instruction, access: Step) -> Step:
    """Add the fences that a releasing or an acquiring access implies."""
    before, after = i.choice(("release", "acq_rel")), i.choice(("acquire", "acq_rel"))

    def step(t: Threads) -> None:
        if before:
            t.races.fence(t.numbers)
        access(t)
        if after:
            t.races.fence(t.numbers)

    return step if before or after else access


def loader(
    address: Reader, width: int, count: int = 1, space: str = "", *, plain: bool = False
) -> Callable[[Threads], list[Value]]:
    """Reads `count` consecutive words for each active thread."""

    def load(t: Threads) -> list[Value]:
        at = address(t.registers)
        pieces = t.locate(at, width, width * count, space, write=False, plain=plain)
        words, index, which = pieces[0]
        if which is None:
            return [words[n:][index] for n in range(count)]
        values = np.empty((count, len(t.lanes)), words.dtype)
        for words, index, which in pieces:
            values[:, which] = [words[n:][index] for n in range(count)]
        return list(values)

    return load


@handles("ld ldu", f"{ACCESS} v2 v4")
def load(i: Instruction) -> Step:
    writers, width = [i.write(name) for name in i.elements(0)], i.bits // 8
    fixed = i.constant(i.operands[1].strip("[]"))
    if fixed and fixed & -WINDOW == PARAM and len(writers) == 1:
        # Most loads of a short kernel are these, and the compiler has checked them.
        (write,), start, word = writers, fixed - PARAM, storage(i.type).type
        return lambda t: write(
            t.registers, word(int.from_bytes(t.arguments[start : start + width], "little"))
        )
    fetch = loader(i.address(1), width, len(writers), _space(i), plain=not i.choice(ORDERED))

    def step(t: Threads) -> None:
        for write, value in zip(writers, fetch(t), strict=True):
            write(t.registers, t.spread(value))

    return _with_fences(i, step)


@handles("st", f"{ACCESS} v2 v4")
def store(i: Instruction) -> Step:
    address, width, space, plain = i.address(0), i.bits // 8, _space(i), not i.choice(ORDERED)
    sources = [i.read(name, f"b{i.bits}") for name in i.elements(1)]
    size = width * len(sources)

    def step(t: Threads) -> None:
        pieces = t.locate(address(t.registers), width, size, space, write=True, plain=plain)
        for n, source in enumerate(sources):
            value = t.active(source(t.registers))
            for words, index, which in pieces:
                part = value if which is None or not value.ndim else value[which]
                words[n:][index] = part[-1] if part.ndim > index.ndim else part

    return _with_fences(i, step)


def _update(words: Value, index: Value, function: Function, operands: list[Value]) -> Value:
    """Apply one atomic operation for each thread, in turn, and return what each one found."""
    if isinstance(function, np.ufunc) and index[0] == index[-1] and (index == index[0]).all():
        running = function.accumulate(np.append(words[index[0]], operands[0]), dtype=words.dtype)
        words[index[0]] = running[-1]
        return running[:-1]
    # Round k serves the k-th thread at each address.
    order = np.argsort(index, kind="stable")
    rounds = np.arange(len(index)) - np.searchsorted(index[order], index[order])
    found = np.empty(len(index), words.dtype)
    turns = order[np.argsort(rounds, kind="stable")]
    for turn in np.split(turns, np.bincount(rounds).cumsum()[:-1]):
        found[turn] = old = words[index[turn]]
        words[index[turn]] = function(old, *(operand[turn] for operand in operands))
    return found


@handles("atom red", " ".join([ACCESS, *ATOMICS, "noftz"]))
def atomic(i: Instruction) -> Step:
    at, name, width, space = int(i.opcode == "atom"), i.type, i.bits // 8, _space(i)
    address, write = i.address(at), i.write(0 if at else "_")
    sources = [i.read(n) for n in range(at + 1, len(i.operands))]
    function = operation = ATOMICS[i.choice(ATOMICS)]

    def on_floats(old: Value, operand: Value) -> Value:
        if name == "f32" and space != "shared":  # Global memory's adder flushes subnormals.
            return flush(operation(flush(old, name), flush(operand, name)), name)
        if name.endswith("x2"):
            half, pairs = name[:-2], (old.view(np.uint16), operand.view(np.uint16))
            return narrow(operation(*(widen(each, half) for each in pairs)), half).view(np.uint32)
        return narrow(operation(widen(old, name), widen(operand, name)), name)

    if name in FLOATS and name != "f64":
        function = on_floats

    def step(t: Threads) -> None:
        operands = [t.each(source(t.registers)) for source in sources]
        found = np.empty(len(t.lanes), TYPES[name])
        for words, index, which in t.locate(address(t.registers), width, width, space, write=True):
            which = slice(None) if which is None else which
            parts = [operand[which] for operand in operands]
            index = np.broadcast_to(index, parts[0].shape)
            found[which] = _update(words.view(TYPES[name]), index, function, parts)
        write(t.registers, t.spread(found))

    return _with_fences(i, step)


@handles("membar fence", "cta gl gpu sys sc acq_rel acquire release")
def fence(i: Instruction) -> Step:
    return lambda t: t.races.fence(t.numbers)


@handles("prefetch prefetchu", "global local L1 L2")
def prefetch(i: Instruction) -> Step:
    return lambda t: None
