"""The operators in NumPy, by the rules of docs/operators.md, and strategies for their inputs."""

import functools
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

from streamrt._model.dtypes import BOOL, FLOATS


def extreme(op, a, b):
    if a.dtype not in FLOATS:
        return getattr(np, op)(a, b)
    x, y = (
        (a.astype(float), b.astype(float))
        if op == "maximum"
        else (-a.astype(float), -b.astype(float))
    )
    return np.where(np.isnan(x) | (x > y) | ((x == y) & ~np.signbit(x)), a, b)


def elementwise(op, *xs):
    with np.errstate(all="ignore"):
        if op in {"maximum", "minimum"}:
            return functools.reduce(functools.partial(extreme, op), xs)
        if op.startswith("logical"):
            xs = [x != x.dtype.type(0) for x in xs]
        return np.asarray(getattr(np, op)(*xs))


def cast(x, dtype):
    return np.array([_cast(value, dtype) for value in x.ravel().tolist()], dtype).reshape(x.shape)


def _cast(value, dtype):
    if dtype is BOOL:
        return value != 0
    if dtype not in FLOATS:
        info = np.iinfo(dtype)
        if isinstance(value, float):
            return 0 if math.isnan(value) else int(min(max(value, info.min), info.max))
        return (value - info.min) % (1 << info.bits) + info.min
    if not value or not math.isfinite(value):
        return float(value)
    info = ml_dtypes.finfo(dtype)
    exponent = abs(value).bit_length() if isinstance(value, int) else math.frexp(value)[1]
    step = Fraction(2) ** (max(exponent - 1, info.minexp) - info.nmant)
    nearest = abs(round(Fraction(value) / step) * step)
    return math.copysign(math.inf if nearest > float(info.max) else float(nearest), value)


def specials(dtype):
    """Return the values at which rules differ."""
    if dtype is BOOL:
        return np.array([False, True])
    if dtype in FLOATS:
        info = ml_dtypes.finfo(dtype)
        edges = [0, np.inf, info.smallest_subnormal, info.max, 1, 2.5, 255.5, 32768]
        return np.array([np.nan, *edges, *(-float(edge) for edge in edges)], dtype)
    info = np.iinfo(dtype)
    # The last is just past a tie of bfloat16, which a detour through float32 would lose.
    edges = [
        info.min,
        info.max,
        0,
        1,
        7,
        info.max // 2 + 1,
        (info.max + 1 >> 1) + (info.max >> 9) + 2,
    ]
    return np.array([*edges, -1 if info.min else 2], dtype)


def sample(seed, shape, dtype):
    """Return a mix of special values, small numbers with many ties, and any bits at all."""
    rng, size = np.random.default_rng(seed), math.prod(shape)
    small = rng.integers(0, 4, size).astype(dtype)
    wild = small if dtype is BOOL else rng.integers(0, 256, size * dtype.itemsize, "u1").view(dtype)
    choices = np.stack([rng.choice(specials(dtype), size), small, wild])
    return choices[rng.integers(0, 3, size), np.arange(size)].reshape(shape)


SHAPES = st.one_of(
    st.lists(st.integers(0, 5), max_size=4).map(tuple),
    st.tuples(st.integers(1, 3), st.integers(1, 140)),
)


@st.composite
def views(draw, shape):
    """Return the size of a flat buffer, and a function that views it as `shape`."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, -1, 2])) for _ in shape]
    margins = [draw(st.sampled_from([0, 0, 1])) for _ in shape]
    full = [shape[axis] * abs(steps[i]) + margins[i] for i, axis in enumerate(order)]
    start, size = draw(st.sampled_from([0, 0, 1, 3])), math.prod(full)

    def view(flat):
        x = flat[start : start + size].reshape(full)
        x = x[(*(slice(margin, None) for margin in margins), ...)]
        x = x[(*(slice(None, None, step) for step in steps), ...)]
        return x.transpose([order.index(axis) for axis in range(len(shape))])

    return start + size, view
