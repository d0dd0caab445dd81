"""Shifted, strided, broadcast and transposed views in elementwise kernels."""

import dataclasses
import math

import numpy as np
import pytest

from streamrt._model.dtypes import FLOAT32, INT64, UINT8
from streamrt._model.specs import Fold, Input, Map, Step, Store
from streamrt.backends.cuda import plans, walks
from tests.cpu.reference import bits
from tests.cpu.rig import describe
from tests.cuda import specs
from tests.cuda.rig import submit

pytestmark = pytest.mark.gpu


def numbers(shape, dtype="int32"):
    return np.random.default_rng(shape).integers(0, 100, shape).astype(dtype)


def add_in_place(rig, x, y):
    """Add and total. An element that is missed or taken twice shows in both results."""
    expected, total = x + y, np.empty(1, INT64)
    outputs = Store(2, x.strides), Fold(2, "sum", INT64)
    spec = Map(x.shape, (describe(x), describe(y)), (Step("add", (0, 1), x.dtype),), outputs)
    around = x.base.sum() - x.sum()
    rig.run(spec, x, y, x, total)
    np.testing.assert_array_equal(x, expected)
    assert (total[0], x.base.sum()) == (expected.sum(), around + expected.sum())
    return plans.plan(spec, 132)


@pytest.mark.parametrize(
    "shape",
    [(3,), (1027,), (70_001,), (9000, 3), (3, 9000), (130, 401), (500, 64), (2, 90, 5, 36)],
    ids=str,
)
def test_walks_take_each_element_once(rig, shape):
    inside = tuple(slice(1, None) for _ in shape)
    padded = tuple(size + 1 for size in shape)
    add_in_place(rig, numbers(padded)[inside], numbers(padded)[inside][::-1])
    add_in_place(rig, numbers(shape)[:], np.broadcast_to(numbers(shape[-1:]), shape))
    add_in_place(rig, numbers(padded)[inside], np.int32(7))


@pytest.mark.parametrize(
    ("shape", "order", "tiled"),
    [
        ((16, 16), (1, 0), True),
        ((33, 95), (1, 0), True),
        ((129, 65), (1, 0), True),
        ((20, 3, 37), (2, 1, 0), True),
        ((35, 17, 18), (0, 2, 1), True),
        ((150, 20, 17), (0, 2, 1), True),  # More tiles than a small GPU has blocks.
        ((3, 500), (1, 0), False),
        ((500, 3), (1, 0), False),
    ],
    ids=str,
)
def test_transposed_inputs(rig, shape, order, tiled):
    y = numbers(tuple(shape[axis] for axis in order)).transpose(order)
    for view in y, y[::-1, ..., ::-1]:
        assert bool(add_in_place(rig, numbers(shape)[:], view).shared) == tiled


def test_tiles_of_every_size_and_more_than_shared_memory_holds(rig):
    inputs = [
        numbers((70, 65 + at), f"u{size}").T[:65] for at, size in enumerate([1, 2, 4] + [8] * 5)
    ]
    outputs = [np.zeros(x.shape, x.dtype) for x in inputs]
    stores = tuple(Store(at, out.strides) for at, out in enumerate(outputs))
    spec = Map((65, 70), tuple(map(describe, inputs)), (), stores)
    assert 32 << 10 < plans.plan(spec, 132).shared <= 40 << 10
    rig.run(spec, *inputs, *outputs)
    np.testing.assert_array_equal(outputs, inputs)


def test_ties_and_nans_give_the_bits_of_the_cpu(rig):
    special = [0, 1, 0x3F800000, 0x7F800000, 0x7F800001, 0x7FC00000, 0x7FD23456]
    special = np.array(special + [word | 1 << 31 for word in special], "u4").view(FLOAT32)
    a, b = (grid.ravel() for grid in np.meshgrid(special, special))
    low, high = np.empty_like(a), np.empty_like(a)
    steps = [Step(op, (0, 1), FLOAT32) for op in ("minimum", "maximum")]
    rig.run(specs.dense(a.size, [FLOAT32] * 2, steps), a, b, low, high)
    with np.errstate(invalid="ignore"):
        one, other = bits(np.where(a > b, a, b)), bits(np.where(b > a, b, a))
        assert (bits(low) == bits(np.where(a < b, a, b)) | bits(np.where(b < a, b, a))).all()
    assert (bits(high) == one & other | (one | other) & 0x7FFFFFFF).all()


def test_steps_of_more_than_32_bits_are_not_taken(rig, monkeypatch):
    far = Map((2**20,), (Input(UINT8, (2**23,)),), (), (Store(0, (1,)),))
    assert plans.plan(far, 132).grid[0] == 2**20 // 256
    monkeypatch.setattr(walks, "_fit", lambda steps: False)
    add_in_place(rig, numbers((41, 301))[1:, 1:], numbers((300, 40)).T)
    add_in_place(rig, numbers((40, 300))[:], numbers((40, 300)))


LAST_BLOCK = """
#include "cuda/packets.cuh"
#define thread_index() (end - block_size + threadIdx.x)
"""


@pytest.mark.parametrize(
    ("inner", "order"), [((200, 301), "C"), ((200, 512), "C"), ((200, 300), "F")], ids=str
)
def test_the_last_elements_of_more_than_32_bits_of_them(rig, inner, order):
    """Two broadcasts add up to each element's number, and only the last walks are taken."""
    shape, plane = (2**17 + 1, *inner), math.prod(inner)
    starts = np.arange(shape[0]).reshape(-1, 1, 1) * plane
    offsets = np.arange(plane).reshape(inner).copy(order)
    inputs = tuple(describe(np.broadcast_to(x, shape)) for x in (starts, offsets))
    folds = Fold(2, "min", INT64), Fold(2, "max", INT64)
    plan = plans.plan(Map(shape, inputs, (Step("add", (0, 1), INT64),), folds), 132)
    source = dataclasses.replace(plan.source, text=LAST_BLOCK + plan.source.text)
    kernel = rig.processor.modules.load(dataclasses.replace(plan, source=source, grid=(1, 1, 1)))
    ends = rig.allocate(16)
    words = [rig.put(starts), rig.put(offsets.ravel("K")), ends, ends + 8]
    submit(rig.queue, "launch", kernel, words)
    low, high = rig.read(ends, INT64, 2)
    assert 2**32 < low < high == math.prod(shape) - 1
