"""The element types, and how Python scalars become elements."""

import math
import sys
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

DType: TypeAlias = np.dtype[Any]
Scalar: TypeAlias = bool | int | float | np.generic

BOOL: DType = np.dtype("bool")
INT64: DType = np.dtype("int64")
UINT8: DType = np.dtype("uint8")
UINT64: DType = np.dtype("uint64")
FLOAT16: DType = np.dtype("float16")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")

INTEGERS = tuple(np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64))
NATIVE = (BOOL, *INTEGERS, FLOAT16, FLOAT32, FLOAT64)
"""All but bfloat16, which comes from ml_dtypes. That can take over half a second to import, so
`BFLOAT16`, `FLOATS` and `ALL` are made on first use, and the core does without them."""

NAMES = ", ".join([*map(str, NATIVE), "bfloat16"])
_CANONICAL = {dtype: dtype for dtype in NATIVE}


@cache
def bfloat16() -> DType:
    """Return bfloat16, importing what defines it."""
    import ml_dtypes

    dtype = np.dtype(ml_dtypes.bfloat16)
    return _CANONICAL.setdefault(dtype, dtype)


if TYPE_CHECKING:
    BFLOAT16: DType
    FLOATS: tuple[DType, ...]
    ALL: tuple[DType, ...]
else:

    def __getattr__(name: str) -> object:
        if name not in {"BFLOAT16", "FLOATS", "ALL"}:
            raise AttributeError(name)
        floats = FLOAT16, bfloat16(), FLOAT32, FLOAT64
        return {"BFLOAT16": bfloat16(), "FLOATS": floats, "ALL": (BOOL, *INTEGERS, *floats)}[name]


def is_float(dtype: DType) -> bool:
    """Whether one of our dtypes is a float."""
    return dtype.kind not in "biu"


def is_bfloat16(dtype: DType) -> bool:
    """Whether any dtype is bfloat16."""
    return dtype.type.__name__ == "bfloat16"


def resolve(spec: DTypeLike) -> DType:
    """Return the one object that stands for a dtype, so that `is` compares dtypes."""
    if isinstance(spec, str) and spec == "bfloat16":
        return bfloat16()
    dtype = np.dtype(spec)
    found = _CANONICAL.get(dtype if dtype.isnative else dtype.newbyteorder("="))
    if found is None and not is_bfloat16(dtype):
        raise TypeError(f"dtype {dtype} is not supported; convert to one of {NAMES}")
    return bfloat16() if found is None else found


def accumulate_type(dtype: DTypeLike, device_type: str) -> DType:
    """Return the dtype in which `sum` accumulates `dtype` on a "cpu" or "cuda" device."""
    dtype = resolve(dtype)
    if device_type not in {"cpu", "cuda"}:
        raise ValueError(f"device_type must be 'cpu' or 'cuda', not {device_type!r}")
    if dtype is UINT64 or dtype is FLOAT64:
        return dtype
    if not is_float(dtype):
        return INT64
    return FLOAT64 if dtype is FLOAT32 and device_type == "cpu" else FLOAT32


def scalar_bits(value: Scalar, dtype: DType) -> int:
    """Return `value` as an element of `dtype`, in the low bits of an unsigned integer."""
    number = value.item() if isinstance(value, np.generic) else value
    if not isinstance(number, int | float):
        raise TypeError(f"{value!r} is not a real number")
    if is_float(dtype):
        return _float_bits(number, dtype)
    low, high = (0, 1) if dtype is BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not low <= number <= high or number != int(number):
        raise ValueError(f"{dtype} cannot hold {number!r} exactly; cast the tensors first")
    return int(number) % (1 << 8 * dtype.itemsize)


def _float_bits(number: float, dtype: DType) -> int:
    if number and (isinstance(number, int) or math.isfinite(number)):
        # Round here, once. Conversions go by way of float64 or float32, and so round twice.
        info = sys.modules["ml_dtypes"].finfo(dtype) if is_bfloat16(dtype) else np.finfo(dtype)
        top, bottom = abs(number).as_integer_ratio()
        exponent = max(top.bit_length() - bottom.bit_length(), info.minexp) - info.nmant
        top, bottom = top << max(-exponent, 0), bottom << max(exponent, 0)
        steps, rest = divmod(top, bottom)
        steps += 2 * rest + steps % 2 > bottom
        if steps.bit_length() + exponent > info.maxexp:
            raise ValueError(f"the scalar overflows {dtype}; cast the tensors to a wider dtype")
        number = math.copysign(math.ldexp(steps, exponent), -1 if number < 0 else 1)
    return int(np.array(number, dtype).view(f"u{dtype.itemsize}"))
