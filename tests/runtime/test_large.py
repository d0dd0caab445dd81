"""Arrays whose indices or byte offsets do not fit in 32 bits."""

import pytest

import streamrt as srt
from tests.support import values

pytestmark = [pytest.mark.large, pytest.mark.timeout(900)]


@pytest.mark.parametrize(
    ("dtype", "size"),
    [("int8", 2**31 + 1), ("int8", 2**32 - 127), ("int8", 2**32 + 1), ("float32", 2**29 + 1)],
)
async def test_markers_at_both_ends_survive(device, dtype, size):
    x = srt.full(size, 1, dtype)
    srt.copy(-5, out=x[0])
    srt.copy(9, out=x[-1])
    assert [await each.item() for each in srt.minmax(x)] == [-5, 9]
    if dtype == "int8":
        assert await srt.sum(x).item() == size + 2

    y = srt.maximum(x[::-1], 0)
    assert (await values(y[:2]), await values(y[-2:])) == ([9, 1], [1, 0])
    with srt.capture() as net:
        srt.add(x, y, out=y)
        odd = srt.sum(srt.not_equal(y, 2))
    del x
    net.launch()
    assert (await odd.item(), await values(y[:: size - 1])) == (2, [4, 9])

    del net
    array = await y.numpy()
    assert (array[0], array[size // 2], array[-1]) == (4, 2, 9)
