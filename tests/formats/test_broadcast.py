"""Caffe2's legacy rule for broadcasting."""

import numpy as np
import pytest

import streamrt as srt
from tests.formats.kit import net, op, repeat, run_net
from tests.support import assert_same

OPERATORS = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply,
    "EQ": np.equal, "NE": np.not_equal, "LT": np.less, "GT": np.greater,
}  # fmt: skip


def numbers(*shape):
    return np.random.default_rng(len(shape)).integers(0, 4, shape).astype("f4")


@pytest.mark.parametrize(
    ("shape", "arguments", "meant"),
    [
        ((3,), {"axis": 1}, (3, 1, 1)),
        ((3,), {"axis": 2}, (3, 1)),
        ((3,), {}, (3,)),
        ((3, 3), {"axis": -1}, (3, 3)),
        ((2, 3), {"axis": 0}, (2, 3, 1, 1)),
        ((1, 3, 1), {"axis": 0}, (3, 1, 1)),
        ((2, 3, 3, 3), {}, (2, 3, 3, 3)),
        ((1, 1, 1, 1, 1), {"axis": 7}, ()),
        ((3,), {"axis_str": "C"}, (3, 1, 1)),
        ((3,), {"axis_str": "C", "order": "NHWC", "axis": -1}, (3,)),
        ((3,), {"axis": 1, "broadcast": 0}, (3,)),
    ],
    ids=str,
)
async def test_the_second_input_lands_on_its_axes(shape, arguments, meant):
    a, b = numbers(2, 3, 3, 3), numbers(*shape)
    text = [op(kind, "a b", kind, **{"broadcast": 1, **arguments}) for kind in OPERATORS]
    with srt.DeviceGuard("cpu"):
        blobs = await run_net(net(*text), {"a": a, "b": b})
    for kind, function in OPERATORS.items():
        assert_same(blobs[kind], function(a, b.reshape(meant)))


async def test_in_place_in_a_loop(device):
    x, bias = numbers(2, 3, 3), numbers(3)
    netdef = net(repeat(4, op("Add", "x bias", "x", broadcast=1, axis=1)))
    assert_same((await run_net(netdef, {"x": x, "bias": bias}))["x"], x + 4 * bias[:, None])


async def test_no_elements():
    inputs = {"a": numbers(2, 0, 3), "b": numbers(0)}
    blobs = await run_net(net(op("Mul", "a b", "c", broadcast=1, axis=1)), inputs)
    assert_same(blobs["c"], inputs["a"])


@pytest.mark.parametrize(
    ("first", "second", "axis"),
    [
        ((2, 3), (3,), 0),
        ((2, 3), (3,), 2),
        ((3,), (1, 3), -1),
        ((2, 1), (3,), -1),
        ((2, 3, 4), (2, 1, 4), -1),
    ],
    ids=str,
)
async def test_shapes_that_the_rule_does_not_fit_are_refused(first, second, axis):
    netdef = net(op("Add", "a b", "c", broadcast=1, axis=axis))
    with pytest.raises(srt.FormatError, match="second shape must match the first"):
        await run_net(netdef, {"a": numbers(*first), "b": numbers(*second)})
