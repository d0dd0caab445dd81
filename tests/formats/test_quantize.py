import numpy as np
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import streamrt as srt
from streamrt._model.dtypes import ALL
from tests.support import assert_same, assert_waits, explode, values


def planes_by_numpy(array, q):
    top = 2**q.precision - 1
    levels = np.rint(array.astype(float).ravel() / q.scale - q.bias)
    levels = np.clip(levels, -top * q.signed, top).astype(int)
    bits = [abs(levels) >> bit & 1 for bit in range(q.precision)] + [levels < 0] * q.signed
    return np.packbits(np.array(bits, bool), axis=1)


async def check(array, precision, signed):
    q = await srt.quantize(await srt.upload(array), precision, signed)
    assert (q.shape, q.precision, q.signed) == (array.shape, precision, signed)
    assert_same(await q.planes.numpy(), planes_by_numpy(array, q))
    restored = await srt.dequantize(q).numpy()
    assert (restored.shape, restored.dtype) == (array.shape, np.float32)
    if array.size:
        exact = array.astype(float)
        step = np.ptp(exact) / (2**precision - 1) / (1 + signed)
        assert abs(restored - exact).max() <= step / 2 + abs(exact).max() * 2**-23 + 2**-149


@given(
    hnp.arrays(
        "float32",
        hnp.array_shapes(min_dims=0, min_side=0),
        elements=st.floats(allow_nan=False, allow_infinity=False, width=32),
    ),
    st.integers(1, 16),
    st.booleans(),
)
def test_error_is_at_most_half_a_step(array, precision, signed):
    with srt.DeviceGuard("cpu"):
        trio.run(check, array, precision, signed)


@pytest.mark.parametrize(
    ("size", "precision", "signed"),
    [(1, 1, False), (13, 3, True), (1031, 9, False), (600, 16, True)],
)
def test_every_device_gives_the_same_bytes(device, run, size, precision, signed):
    run(check, np.random.default_rng(size).normal(3, 2, size).astype("f4"), precision, signed)


@pytest.mark.parametrize("dtype", ALL, ids=str)
async def test_any_dtype(device, dtype):
    await check(np.arange(21).astype(dtype), 5, False)


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("value", [0, -7.25, 1e-45, 3.4e38])
async def test_a_constant_comes_back_exactly(device, value, signed):
    array = np.full(5, value, "f4")
    q = await srt.quantize(await srt.upload(array), 2, signed)
    assert_same(await srt.dequantize(q).numpy(), array)


async def test_empty_and_extreme_ranges(device):
    await check(np.zeros((2, 0, 3), "f4"), 4, True)
    await check(np.float32([-3.4028235e38, 0, 3.4028235e38]), 4, True)
    await check(np.float64([0, 5e-324]), 4, False)


async def test_views_in_and_out(device):
    array = np.arange(16, dtype="f4").reshape(4, 4)
    q = await srt.quantize((await srt.upload(array)).transpose(), 4)
    out = srt.zeros((4, 4), "f4")
    srt.dequantize(q, out=out.transpose())
    assert_same(await out.numpy(), array)


@pytest.mark.parametrize(
    ("value", "name"),
    [(np.nan, "NaN"), (np.inf, "infinity"), (-np.inf, "infinity"), (1e39, "1e.39")],
)
async def test_what_float32_cannot_hold_is_refused(device, value, name):
    with pytest.raises(ValueError, match=name):
        await srt.quantize(await srt.upload([0, value, 1]), 4)


@pytest.mark.parametrize(
    ("precision", "error"), [(0, ValueError), (17, ValueError), (4.0, TypeError), (True, TypeError)]
)
async def test_bad_precision(precision, error):
    with pytest.raises(error, match="precision"):
        await srt.quantize(srt.zeros(3), precision)


async def test_built_from_planes_and_moved(device, peer):
    planes = await srt.upload(np.uint8([0xB4, 0x88, 0x8C]))
    q = srt.QTensor(planes, (2, 3), 3, scale=2, bias=1)
    assert q.to(device) is q
    for target in peer, srt.device("cpu:2"):
        moved = q.to(target)
        assert (moved.device, moved.nbytes, moved.size) == (target, 3, 6)
        assert await values(srt.dequantize(moved)) == [[16, 2, 4], [4, 14, 12]]


def test_bad_planes():
    planes = srt.zeros(4, "u1")
    with pytest.raises(ValueError, match=r"shape \(3, 1\)"):
        srt.QTensor(planes, 6, 3)
    with pytest.raises(ValueError, match="contiguous"):
        srt.QTensor(planes[::2], 6, 2)
    with pytest.raises(ValueError, match="finite"):
        srt.QTensor(planes, 6, 4, scale=np.nan)
    with pytest.raises(TypeError, match="uint8"):
        srt.QTensor(srt.zeros(4, "i1"), 6, 4)


async def test_unpacking_follows_a_write_on_another_stream(device):
    q = srt.QTensor(srt.zeros(1, "u1"), 3, 1)
    writer = srt.Stream()
    with srt.testing.hold(writer):
        srt.copy(0xA0, q.planes, stream=writer)
        restored = srt.dequantize(q)
        await assert_waits(restored.numpy)
    assert await values(restored) == [1, 0, 1]


async def test_unpacking_can_be_captured(device):
    q = await srt.quantize(await srt.upload(np.float32([0, 1, 3])), 2)
    with srt.capture() as net:
        doubled = srt.multiply(srt.dequantize(q), 2)
    net.launch()
    assert await values(doubled) == [0, 2, 6]


async def test_a_spoiled_input_raises(device):
    x = srt.zeros(3, "f4")
    srt.current_stream().call(explode, x)
    with pytest.raises(srt.StreamError, match="on purpose"):
        await srt.quantize(x, 4)
