"""Work that streamrt does for a user's call is put down to that call."""

import json
from pathlib import Path

import numpy as np
import pytest

import streamrt as srt

nothing = srt.Kernel(
    "__global__ void f(const int*, int*) {}",
    "f",
    [srt.In("int32"), srt.InOut("int32")],
    cpu=lambda x, y: None,
)


def files(path):
    records = map(json.loads, path.read_text().splitlines())
    return {Path(record["file"]).name for record in records if record["event"] == "site"}


async def test_a_loan_and_the_copy_of_an_overlapping_input(device, tmp_path):
    with srt.trace.record(tmp_path / "trace"):
        async with srt.StreamPool(1).acquire():
            x = srt.zeros(8, "int32")
            nothing(x[1:], x[:-1], grid=1, block=1)
    assert files(tmp_path / "trace") == {"test_traces.py"}


async def test_the_copy_of_a_view_that_pytorch_cannot_express(cpu, tmp_path):
    torch = pytest.importorskip("torch")
    with srt.trace.record(tmp_path / "trace"):
        await srt.torch.call(torch.neg, (await srt.upload(np.arange(3)))[::-1])
    assert files(tmp_path / "trace") == {"test_traces.py"}
