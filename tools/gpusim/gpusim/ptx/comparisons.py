"""Comparison and selection."""

import operator
from collections.abc import Callable

import numpy as np

from gpusim.ptx.floats import Function, decoder, halves, pack
from gpusim.ptx.instruction import FLOATS, TYPES, Instruction, Step, handles
from gpusim.ptx.integers import SIGN_BLIND
from gpusim.ptx.rounding import narrow
from gpusim.ptx.threads import Threads, Value

TESTS: dict[str, Function] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "lo": operator.lt,
    "ls": operator.le,
    "hi": operator.gt,
    "hs": operator.ge,
}
FLOAT_TESTS: dict[str, Function] = TESTS | {
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": operator.ne,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
MODIFIERS = " ".join([*FLOAT_TESTS, "and or xor ftz"])


def _test(i: Instruction) -> Function:
    if i.type not in FLOATS:
        return TESTS[i.choice(TESTS)]
    test, decode = FLOAT_TESTS[i.choice(FLOAT_TESTS)], decoder(i, i.type.removesuffix("x2"))
    return lambda a, b: test(decode(a), decode(b))


def _outcomes(i: Instruction) -> Callable[[list[Value]], list[Value]]:
    """The result and its complement, or for a pair of halves the result of each."""
    test, a, b, paired = _test(i), i.read(1), i.read(2), i.type.endswith("x2")
    combine = SIGN_BLIND[i.choice(("and", "or", "xor"), "and")]
    other = i.read(3 if len(i.operands) > 3 else "1", "pred")

    def outcomes(registers: list[Value]) -> list[Value]:
        x, y = a(registers), b(registers)
        both = map(test, halves(x), halves(y)) if paired else (result := test(x, y), ~result)
        return [combine(each, other(registers)) for each in both]

    return outcomes


@handles("setp", MODIFIERS)
def set_predicate(i: Instruction) -> Step:
    if len(i.operands) == 3 and len(i.elements(0)) == 1:
        return i.compute(_test(i), *i.sources(), result="pred")
    outcomes, writers = _outcomes(i), [i.write(name, "pred") for name in i.elements(0)]

    def step(t: Threads) -> None:
        for write, outcome in zip(writers, outcomes(t.registers), strict=False):
            write(t.registers, outcome)

    return step


@handles("set", MODIFIERS)
def set_value(i: Instruction) -> Step:
    outcomes, target = _outcomes(i), i.types[0]
    element = target.removesuffix("x2")
    true = narrow(np.float64(1), element) if target in FLOATS else ~TYPES[target].type(0)
    if i.type.endswith("x2"):
        true = true.astype(np.uint16)
        return i.compute(lambda both: pack(both[0] * true, both[1] * true), outcomes, result=target)
    return i.compute(lambda both: both[0] * true, outcomes, result=target)


def _select(a: Value, b: Value, condition: Value) -> Value:
    if condition.ndim:
        return np.where(condition, a, b)
    return a if condition else b


@handles("selp")
def select(i: Instruction) -> Step:
    bits = i.type if i.type in FLOATS else f"u{i.bits}"
    return i.compute(_select, i.read(1, bits), i.read(2, bits), i.read(3, "pred"))


@handles("slct")
def select_by_sign(i: Instruction) -> Step:
    target = i.types[0]
    sources = i.read(1, target), i.read(2, target), i.read(3)
    return i.compute(lambda a, b, c: _select(a, b, c >= 0), *sources, result=target)
