"""Floating-point arithmetic, and conversions between all types."""

import functools
import operator
from collections.abc import Callable

import numpy as np

from gpusim.ptx.instruction import FLOATS, TYPES, Instruction, Step, handles, storage
from gpusim.ptx.rounding import (
    MODES,
    flush,
    from_integer,
    limits,
    narrow,
    rounded,
    rounded_to_odd,
    widen,
)
from gpusim.ptx.threads import Value

Function = Callable[..., Value]

NEAREST: dict[str, Function] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "sqrt": np.sqrt,
}
APPROXIMATE: dict[str, Function] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "rsqrt": lambda a: 1 / np.sqrt(a),
}


def halves(value: Value) -> tuple[Value, Value]:
    return value.astype(np.uint16), (value >> 16).astype(np.uint16)


def pack(low: Value, high: Value) -> Value:
    return high.astype(np.uint32) << 16 | low


def decoder(i: Instruction, name: str) -> Function:
    """From an operand of that format to the number that the instruction sees."""
    if "ftz" in i and name != "f64":
        return lambda value: flush(widen(value, name), name)
    return lambda value: widen(value, name)


def _clamp(i: Instruction, value: Value) -> Value:
    if "sat" in i:
        return np.where(value > 0, np.minimum(value, 1), 0)
    return np.where(value <= 0, 0, value) if "relu" in i else value


def _encoder(i: Instruction, name: str, mode: str, *, flushes: bool) -> Function:
    if flushes and "ftz" in i:
        decode = decoder(i, name)
        return lambda value: narrow(decode(narrow(_clamp(i, value), name, mode)), name)
    return lambda value: narrow(_clamp(i, value), name, mode)


def _elementwise(i: Instruction, function: Function) -> Step:
    name = i.type.removesuffix("x2")
    decode, encode = decoder(i, name), _encoder(i, name, "rn", flushes=name != "f64")

    def single(*operands: Value) -> Value:
        return encode(function(*map(decode, operands)))

    def pair(*operands: Value) -> Value:
        return pack(*(single(*half) for half in zip(*map(halves, operands), strict=True)))

    return i.compute(single if name == i.type else pair, *i.sources())


@handles("add sub mul div sqrt rcp fma mad", "rn rz rm rp ftz sat relu approx full", floats=True)
def arithmetic(i: Instruction) -> Step:
    operation, mode = {"mad": "fma", "rcp": "div"}.get(i.opcode, i.opcode), i.choice(MODES, "rn")
    function: Function
    if mode == "rn" and operation in NEAREST:
        function = NEAREST[operation]  # Through float64, a 16-bit result still rounds as if once.
    elif i.type in ("f32", "f64"):
        function = functools.partial(rounded, operation, mode)
    else:
        function = functools.partial(rounded_to_odd, operation)
    if i.opcode == "rcp":
        return _elementwise(i, lambda a: function(a.dtype.type(1), a))
    return _elementwise(i, function)


@handles(" ".join(APPROXIMATE), "approx ftz", floats=True)
def approximate(i: Instruction) -> Step:
    function = APPROXIMATE[i.opcode]
    return _elementwise(i, lambda a: function(a.astype(np.float64)))


def extreme(a: Value, b: Value, *, largest: bool, propagate: bool = False) -> Value:
    """PTX's min or max: -0 is below +0, and a single NaN loses unless it is to propagate."""
    ordinary = ((np.fmin, np.fmax), (np.minimum, np.maximum))[propagate][largest](a, b)
    return np.where(a == b, np.where(np.signbit(a) == largest, b, a), ordinary)


@handles("min max", "ftz NaN", floats=True)
def min_max(i: Instruction) -> Step:
    largest, propagate = i.opcode == "max", "NaN" in i

    def function(a: Value, b: Value) -> Value:
        a, b = a * 1, b * 1  # Makes signalling NaNs quiet, so that fmin and fmax skip them too.
        return extreme(a, b, largest=largest, propagate=propagate)

    return _elementwise(i, function)


@handles("abs neg", "ftz", floats=True)
def sign(i: Instruction) -> Step:
    return _elementwise(i, np.abs if i.opcode == "abs" else np.negative)


@handles("copysign", floats=True)
def copy_sign(i: Instruction) -> Step:
    return i.compute(lambda sign, size: np.copysign(size, sign), *i.sources())


@handles("testp", "finite infinite number notanumber normal subnormal", floats=True)
def classify(i: Instruction) -> Step:
    tiny = limits(i.type).smallest_normal
    tests: dict[str, Function] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda a: a == a,
        "notanumber": np.isnan,
        "normal": lambda a: np.isfinite(a) & ((np.abs(a) >= tiny) | (a == 0)),
        "subnormal": lambda a: (np.abs(a) < tiny) & (a != 0),
    }
    return i.compute(tests[i.choice(tests)], i.read(1), result="pred")


def _to_integer(value: Value, target: str, nan: Value) -> Value:
    dtype, limits = TYPES[target], np.iinfo(TYPES[target])
    value = value.astype(np.float64)
    result = np.maximum(value, float(limits.min)).astype(dtype)
    result = np.where(value >= float(limits.max), dtype.type(limits.max), result)
    return np.where(value != value, nan, result)


@handles("cvt", "rn rz rm rp rni rzi rmi rpi ftz sat relu")
def convert(i: Instruction) -> Step:
    target, source = i.types
    mode, dtype = i.choice(MODES, "rn"), TYPES[target]
    whole = MODES.get(i.choice(("rni", "rzi", "rmi", "rpi"))[:2], lambda value: value)

    def emit(function: Function) -> Step:
        return i.compute(function, *i.sources(), result=target)

    if source not in FLOATS:
        if target in FLOATS and "sat" in i:
            return emit(lambda a: from_integer(np.clip(a, 0, 1), target, mode))
        if target in FLOATS:
            return emit(lambda a: from_integer(a, target, mode))
        if "sat" not in i:
            return emit(lambda a: a.astype(dtype))
        ours, theirs = np.iinfo(dtype), np.iinfo(TYPES[source])
        return emit(lambda a: np.clip(a, max(ours.min, theirs.min), min(ours.max, theirs.max)))
    decode = decoder(i, source) if source == "f32" else functools.partial(widen, name=source)
    if target not in FLOATS:
        # NaN becomes 0, unless either type has 64 bits: then only the top bit is set.
        top_bit = (source == "f64" or dtype.itemsize == 8) << 8 * dtype.itemsize - 1
        nan = storage(target).type(top_bit).astype(dtype)
        return emit(lambda a: _to_integer(whole(decode(a)), target, nan))
    encode = _encoder(i, target.removesuffix("x2"), mode, flushes=target == "f32")
    if target.endswith("x2"):
        return emit(lambda high, low: pack(encode(decode(low)), encode(decode(high))))
    return emit(lambda a: encode(whole(decode(a))))
