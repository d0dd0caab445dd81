"""Exactly rounded arithmetic and conversions for the four float formats."""

import ctypes
import functools
from typing import Any

import numpy as np

from gpusim.options import options
from gpusim.ptx.threads import Value

# In the order of rounding.c.
OPERATIONS = ("add", "sub", "mul", "div", "sqrt", "fma")
MODES = {"rn": np.rint, "rz": np.trunc, "rm": np.floor, "rp": np.ceil}


@functools.cache
def limits(name: str) -> Any:
    """The finfo of a format."""
    if name != "bf16":
        return np.finfo(f"float{name[1:]}")
    import ml_dtypes  # late, since we share the process of programs that test their own imports

    return ml_dtypes.finfo(ml_dtypes.bfloat16)


@functools.cache
def _native(itemsize: int) -> Any:
    function = ctypes.PyDLL(options.library)[f"gpusim_round_f{8 * itemsize}"]
    function.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_size_t, ctypes.c_void_p
    function.restype = None
    return function


def rounded(operation: str, mode: str, *operands: Value) -> Value:
    """One IEEE operation on float32 or float64 operands."""
    rows = np.zeros((3, *np.broadcast(*operands).shape), operands[0].dtype)
    for n, operand in enumerate(operands):
        rows[n] = operand
    codes = OPERATIONS.index(operation), list(MODES).index(mode)
    _native(rows.itemsize)(*codes, rows.size // 3, rows.ctypes.data)
    return rows[0]


def rounded_to_odd(operation: str, *operands: Value) -> Value:
    """A float64 that rounds to any narrower format as the exact result would."""
    down, up = rounded(operation, "rm", *operands), rounded(operation, "rp", *operands)
    return np.where(down.view(np.uint64) & 1, down, up)


def widen(value: Value, name: str) -> Value:
    """An operand as a NumPy float. The 16-bit formats, held as bits, become float64."""
    if name == "f16":
        return value.view(np.float16).astype(np.float64)
    if name == "bf16":
        return (value.astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    return value


def narrow(value: Value, name: str, mode: str = "rn") -> Value:
    """The inverse of `widen`. It rounds once, and gives NaN the bits that the hardware does."""
    if name == "f64":
        return value.astype(np.float64, copy=False)
    if mode != "rn" or name == "bf16":
        info = limits(name)
        largest = float(info.max)
        value = value.astype(np.float64)
        unit = np.maximum(np.frexp(value)[1] - 1, info.minexp) - info.nmant
        result = np.ldexp(MODES[mode](np.ldexp(value, -unit)), unit)
        low = -largest if mode in ("rz", "rp") else -np.inf
        high = largest if mode in ("rz", "rm") else np.inf
        value = np.where(np.isinf(value), value, np.clip(result, low, high))
    nan = value != value
    if name == "f16":
        return np.where(nan, np.uint16(0x7FFF), value.astype(np.float16).view(np.uint16))
    bits = np.where(nan, np.uint32(0x7FFF_FFFF), value.astype(np.float32).view(np.uint32))
    return (bits >> 16).astype(np.uint16) if name == "bf16" else bits.view(np.float32)


def flush(value: Value, name: str) -> Value:
    """Replace subnormals of that format by zeros of the same sign."""
    return np.where(np.abs(value) < float(limits(name).smallest_normal), value * 0, value)


def from_integer(value: Value, name: str, mode: str) -> Value:
    if value.dtype.itemsize < 8:
        return narrow(value.astype(np.float64), name, mode)
    halves = (value >> 32).astype(np.float64) * 2.0**32, (value & 0xFFFF_FFFF).astype(np.float64)
    if name == "f64":
        return rounded("add", mode, *halves)
    return narrow(rounded_to_odd("add", *halves), name, mode)
