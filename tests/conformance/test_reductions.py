"""The reductions against NumPy."""

import functools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamrt as srt
from streamrt._model.dtypes import ALL, FLOATS
from tests.conformance import reference
from tests.conformance.reference import SHAPES, sample, views
from tests.support import assert_same, values

OPS = ["min", "max", "minmax", "sum", "mean", "any", "all"]


def extreme(op, array, axes, keepdims):
    shape = np.empty(array.shape, bool).any(axes, keepdims=keepdims).shape
    rows = np.moveaxis(array, axes, range(len(axes))).reshape(
        math.prod(array.shape[axis] for axis in axes), *shape
    )
    with np.errstate(invalid="ignore"):
        return functools.reduce(functools.partial(reference.extreme, op), rows)


async def check(op, x, array, axis=None, keepdims=False):
    axes = tuple(range(array.ndim)) if axis is None else axis
    result = getattr(srt, op)(x, axis=axis, keepdims=keepdims)
    if op in {"min", "max", "minmax"}:
        names = {"min": ["minimum"], "max": ["maximum"]}.get(op, ["minimum", "maximum"])
        for name, each in zip(names, result if op == "minmax" else [result], strict=True):
            assert_same(await each.numpy(), extreme(name, array, axes, keepdims))
    elif op in {"any", "all"}:
        truth = ~reference.elementwise("logical_not", array)
        assert_same(await result.numpy(), getattr(np, op)(truth, axes, keepdims=keepdims))
    elif op == "sum" and array.dtype not in FLOATS:
        wide = srt.accumulate_type(array.dtype, x.device.type)
        assert_same(await result.numpy(), array.sum(axes, wide, keepdims=keepdims))
    else:
        assert result.dtype == (array.dtype if array.dtype in FLOATS else "float64")
        exact = array.astype(float).sum(axes, keepdims=keepdims)
        with np.errstate(invalid="ignore"):
            exact = exact / math.prod(array.shape[a] for a in axes) if op == "mean" else exact
        tolerance = {1: 1e-12, 2: 2**-7, 4: 1e-5, 8: 1e-12}[result.dtype.itemsize]
        np.testing.assert_allclose((await result.numpy()).astype(float), exact, tolerance)


def data_for(op, seed, size, dtype):
    if op == "mean" or (op == "sum" and dtype in FLOATS):
        return np.random.default_rng(seed).uniform(0, 2, size).astype(dtype)
    return sample(seed, (size,), dtype)


@pytest.mark.parametrize("dtype", ALL, ids=str)
async def test_every_reduction_of_a_whole_tensor(device, dtype):
    for op in OPS:
        array = data_for(op, 0, 333, dtype)
        await check(op, await srt.upload(array), array)


@given(data=st.data())
async def test_any_reduction_of_any_view_over_any_axes(device, data):
    op, dtype = data.draw(st.sampled_from(OPS)), data.draw(st.sampled_from(ALL))
    shape = data.draw(SHAPES)
    size, view = data.draw(views(shape))
    flat = data_for(op, data.draw(st.integers(0, 99)), size, dtype)
    axes = tuple(axis for axis in range(len(shape)) if data.draw(st.booleans()))
    x = view(await srt.upload(flat))
    if op.startswith(("min", "max")) and 0 in [shape[axis] for axis in axes]:
        with pytest.raises(ValueError, match="no elements"):
            getattr(srt, op)(x, axes)
    else:
        await check(op, x, view(flat), axes, data.draw(st.booleans()))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
async def test_min_and_max_order_the_zeros(device, dtype):
    for place in 0, 17, 99:
        array = np.zeros(100, dtype)
        array[place] = -0.0
        for signed in array, -array:
            low, high = srt.minmax(await srt.upload(signed))
            assert_same([await low.numpy(), await high.numpy()], np.array([-0.0, 0.0], dtype))


async def test_sums_accumulate_wide_and_repeat(device):
    assert await srt.sum(srt.full(5000, 1, "float16")).item() == 5000
    assert await srt.sum(srt.full(5000, 127, "int8")).item() == 127 * 5000
    x = await srt.upload(np.random.default_rng(0).normal(size=300_000).astype("float32"))
    assert len({await srt.sum(x).item() for _ in range(3)}) == 1


async def test_a_reduction_may_write_into_its_input(device):
    x = await srt.upload(np.arange(6).reshape(2, 3))
    srt.minmax(x, axis=-1, out=(x[:, 2], x[:, 0]))
    assert await values(x) == [[2, 1, 0], [5, 4, 3]]


@pytest.mark.parametrize(
    ("dtype", "cpu", "cuda"),
    [
        *((each, "int64", "int64") for each in ("bool", "int8", "uint32", "int64")),
        ("uint64", "uint64", "uint64"),
        ("float16", "float32", "float32"),
        ("bfloat16", "float32", "float32"),
        ("float32", "float64", "float32"),
        ("float64", "float64", "float64"),
    ],
)
def test_the_accumulation_table(dtype, cpu, cuda):
    assert [srt.accumulate_type(dtype, each) for each in ("cpu", "cuda")] == [cpu, cuda]
