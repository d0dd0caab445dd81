"""The cost of ordering grows no faster than the work. It is counted in calls, not timed."""

import itertools
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamrt as srt
from streamrt._runtime import ordering
from streamrt.testing import hold


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setenv("STREAMRT_DEVICE", "cpu")


def calls_made_by(work, *args):
    counter = itertools.count()
    sys.setprofile(lambda *_: next(counter))
    try:
        work(*args)
    finally:
        sys.setprofile(None)
    return next(counter)


@pytest.mark.parametrize("heads", [1, 3])
@pytest.mark.parametrize("readers", [1, 2])
def test_a_cache_that_one_stream_appends_to_and_others_read(heads, readers):
    def decode(steps):
        writer, *others = (srt.Stream() for _ in range(1 + readers))
        cache = srt.zeros((heads, steps, 4), "float32")
        for step in range(steps):
            srt.copy(step, out=cache[:, step], stream=writer)
            peaks = [srt.max(cache[:, : step + 1], stream=reader) for reader in others]
        for reader, peak in zip(others, peaks, strict=True):
            reader.call(seen.append, peak).synchronize()

    seen = []
    assert calls_made_by(decode, 500) < 14 * calls_made_by(decode, 50)
    assert seen == [499] * readers + [49] * readers


ROWS = 12
step = st.tuples(st.sampled_from("aaggwp"), st.integers(0, 2), st.integers(0, ROWS - 1))


@given(st.lists(step, min_size=20, max_size=60), st.permutations(range(3)))
def test_readers_of_growing_prefixes_miss_no_write_and_no_writer_misses_them(
    monkeypatch, steps, releases
):
    monkeypatch.setattr(ordering, "_MANY_NEIGHBOURS", 2)
    streams, model = [srt.Stream() for _ in range(3)], np.zeros((2, ROWS), "int64")
    cache, sums, length = srt.zeros(model.shape, "int64"), [], 2
    gates = [hold(stream) for stream in streams]
    for value, (kind, at, row) in enumerate(steps, 1):
        if kind in "gp":
            length = min(length + 1, ROWS) if kind == "g" else row + 1
            sums.append((srt.sum(cache[:, :length], stream=streams[at]), model[:, :length].sum()))
        else:
            row = min(length, ROWS - 1) if kind == "a" else row
            srt.copy(value, out=cache[:, row], stream=streams[at])
            model[:, row] = value
    for at in releases:
        gates[at].release()
    seen = []
    srt.Stream().call(lambda *xs: seen.extend(xs), *(x for x, _ in sums)).synchronize()
    assert seen == [expected for _, expected in sums]
