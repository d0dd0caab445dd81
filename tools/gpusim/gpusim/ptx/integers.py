"""Integer arithmetic, logic and bit manipulation."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gpusim.ptx.instruction import CARRY, TYPES, Instruction, Step, UnsupportedError, handles
from gpusim.ptx.threads import Threads, Value

SIGN_BLIND: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "neg": operator.neg,
    "cnot": lambda a: a == 0,
}


def _unsigned(i: Instruction) -> str:
    return "pred" if i.type == "pred" else f"u{i.bits}"


@handles("and or xor not neg cnot", floats=False)
def logic(i: Instruction) -> Step:
    return i.compute(SIGN_BLIND[i.opcode], *i.sources(_unsigned(i)))


@handles("add sub addc subc", "sat cc", floats=False)
def add(i: Instruction) -> Step:
    function = SIGN_BLIND[i.opcode[:3]]
    if "sat" in i:
        return i.compute(
            lambda a, b: np.clip(function(a.astype(np.int64), b), -(2**31), 2**31 - 1), *i.sources()
        )
    if "cc" not in i and len(i.opcode) == 3:
        return logic(i)
    a, b = i.sources(_unsigned(i))
    carry_in = i.read(CARRY if len(i.opcode) == 4 else "0", "pred")
    write, carry_out = i.write(0), i.write(CARRY if "cc" in i else "_", "pred")

    def step(t: Threads) -> None:
        x, y, carry = a(t.registers), b(t.registers), carry_in(t.registers)
        total = function(function(x, y), carry.astype(x.dtype))
        wrapped = total < x if function is operator.add else total > x
        write(t.registers, total)
        carry_out(t.registers, wrapped | (carry & (total == x)))

    return step


def _high_product(a: Value, b: Value) -> Value:
    if a.dtype.itemsize < 8:
        wide = a.astype(f"{a.dtype.kind}8") * b
        return (wide >> 8 * a.dtype.itemsize).astype(a.dtype)
    x, y, low = a.astype(np.uint64), b.astype(np.uint64), 0xFFFF_FFFF
    middle = (x >> 32) * (y & low) + ((x & low) * (y & low) >> 32)
    high = (x >> 32) * (y >> 32) + (middle >> 32) + ((x & low) * (y >> 32) + (middle & low) >> 32)
    return (high - y * (a < 0) - x * (b < 0)).astype(a.dtype)


@handles("mul mad", "lo hi wide", floats=False)
def multiply(i: Instruction) -> Step:
    source = _unsigned(i) if "lo" in i else i.type
    result = f"{i.type[0]}{2 * i.bits}" if "wide" in i else source
    wide = TYPES[result]
    products: dict[str, Callable[[Value, Value], Value]] = {
        "lo": operator.mul,
        "hi": _high_product,
        "wide": lambda a, b: a.astype(wide) * b,
    }
    product, factors = products[i.choice(products)], (i.read(1, source), i.read(2, source))
    if i.opcode == "mul":
        return i.compute(product, *factors, result=result)
    return i.compute(lambda a, b, c: product(a, b) + c, *factors, i.read(3, result), result=result)


@handles("mul24 mad24", "lo", floats=False)
def multiply24(i: Instruction) -> Step:
    return i.compute(lambda a, b, c=0: (a << 8 >> 8) * (b << 8 >> 8) + c, *i.sources())


def _truncated_quotient(a: Value, b: Value) -> Value:
    return (a - np.fmod(a, b)) // b


@handles("div rem", floats=False)
def divide(i: Instruction) -> Step:
    quotient = _truncated_quotient if i.type[0] == "s" else operator.floordiv
    operation = quotient if i.opcode == "div" else np.fmod
    ones = ~TYPES[i.type].type(0)

    def function(a: Value, b: Value) -> Value:
        result = operation(a, b)
        # Dividing by zero does not trap, and its result is unspecified.
        return result if np.count_nonzero(b) == b.size else np.where(b == 0, ones, result)

    return i.compute(function, *i.sources())


@handles("min max abs sad", floats=False)
def magnitude(i: Instruction) -> Step:
    functions: dict[str, Callable[..., Value]] = {
        "min": np.minimum,
        "max": np.maximum,
        "abs": np.abs,
        "sad": lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c,
    }
    return i.compute(functions[i.opcode], *i.sources())


@handles("shl shr", floats=False)
def shift(i: Instruction) -> Step:
    # NumPy, like PTX, shifts everything out once the count reaches the width.
    function = operator.lshift if i.opcode == "shl" else operator.rshift
    bits, dtype = i.bits, TYPES[i.type]
    if (count := i.constant(2)) is not None:
        return i.compute(function, i.read(1), i.read(str(min(count % 2**32, bits))))
    return i.compute(
        lambda a, n: function(a, np.minimum(n, bits).astype(dtype)), i.read(1), i.read(2, "u32")
    )


def _join(low: Value, high: Value) -> Value:
    return high.astype(np.uint64) << 32 | low


@handles("shf", "l r clamp wrap", floats=False)
def funnel_shift(i: Instruction) -> Step:
    left, clamp = "l" in i, "clamp" in i

    def function(low: Value, high: Value, count: Value) -> Value:
        count = np.minimum(count, 32) if clamp else count & 31
        return _join(low, high) << count >> 32 if left else _join(low, high) >> count

    return i.compute(function, *i.sources())


@handles("prmt", floats=False)
def permute(i: Instruction) -> Step:
    def function(low: Value, high: Value, selectors: Value) -> Value:
        source, result = _join(low, high), np.uint64(0)
        for n in range(4):
            selector = selectors >> 4 * n
            byte = source >> 8 * (selector & 7) & 0xFF
            if np.count_nonzero(selector & 8):
                byte = np.where(selector & 8, (byte >> 7) * 0xFF, byte)
            result = result | byte << 8 * n
        return result

    return i.compute(function, *i.sources())


def _low_bits(count: Value) -> Value:
    return (np.uint64(1) << count) - 1


@handles("bfe", floats=False)
def extract_field(i: Instruction) -> Step:
    wide = np.int64 if i.type[0] == "s" else np.uint64

    def function(a: Value, start: Value, length: Value) -> Value:
        spare = (64 - np.minimum(length & 0xFF, 64)).astype(wide)
        return a.astype(wide) >> (start & 0xFF).astype(wide) << spare >> spare

    return i.compute(function, i.read(1), i.read(2, "u32"), i.read(3, "u32"))


@handles("bfi", floats=False)
def insert_field(i: Instruction) -> Step:
    def function(field: Value, into: Value, start: Value, length: Value) -> Value:
        mask = _low_bits(length & 0xFF) << (start & 0xFF)
        return into & ~mask | field.astype(np.uint64) << (start & 0xFF) & mask

    return i.compute(function, i.read(1), i.read(2), i.read(3, "u32"), i.read(4, "u32"))


@handles("lop3", floats=False)
def truth_table(i: Instruction) -> Step:
    table = i.constant(4)
    if table is None:
        raise UnsupportedError("the truth table is not a literal")
    rows = [row for row in range(8) if table >> row & 1]

    def function(a: Value, b: Value, c: Value) -> Value:
        terms = [(a if n & 4 else ~a) & (b if n & 2 else ~b) & (c if n & 1 else ~c) for n in rows]
        return functools.reduce(operator.or_, terms, np.uint32(0))

    return i.compute(function, *i.sources()[:3])


def _bit_length(a: Value) -> Value:
    for count in (1, 2, 4, 8, 16, 32):
        a = a | a >> count
    return np.bitwise_count(a).astype(np.uint32)


@handles("popc clz bfind", "shiftamt", floats=False)
def count_bits(i: Instruction) -> Step:
    bits, from_top = i.bits, "shiftamt" in i

    def find(a: Value) -> Value:
        length = _bit_length(np.where(a < 0, ~a, a))
        return np.where(length == 0, length - 1, bits - length) if from_top else length - 1

    functions: dict[str, Callable[[Value], Any]] = {
        "popc": np.bitwise_count,
        "clz": lambda a: bits - _bit_length(a),
        "bfind": find,
    }
    return i.compute(functions[i.opcode], i.read(1), result="u32")


@handles("brev", floats=False)
def reverse_bits(i: Instruction) -> Step:
    ones = 2**i.bits - 1
    swaps = [(count, ones // (2**count + 1)) for count in (1, 2, 4, 8, 16, 32) if count < i.bits]

    def function(a: Value) -> Value:
        for count, mask in swaps:
            a = a >> count & mask | (a & mask) << count
        return a

    return i.compute(function, i.read(1))
