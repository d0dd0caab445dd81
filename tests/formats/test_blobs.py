import contextlib
import json
import tracemalloc
from dataclasses import dataclass

import numpy as np
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import streamrt as srt
from streamrt import caffe2
from streamrt.caffe2 import _blobs, _envelope
from streamrt.caffe2._schema import DTYPES, BlobProto
from tests.formats.kit import DATA, cases
from tests.support import assert_same, assert_waits, values

SAMPLES = [path.read_bytes() for path in sorted(DATA.glob("*tensor/*.pb"))]
Q = {"dims": [6], "precision": 3, "scale": 1, "bias": 0, "is_signed": False, "data": [1, 2, 3]}


def quantised(**changes):
    return BlobProto(name="q", type="QTensor", qtensor=Q | changes).SerializeToString()


def plain(**fields):
    return BlobProto(name="t", type="Tensor", tensor=fields).SerializeToString()


@pytest.mark.parametrize("case", cases("qtensor/expected.json"), ids=lambda case: case["file"])
async def test_qtensors_from_caffe2(device, case):
    path = DATA / "qtensor" / case["file"]
    name, q = await caffe2.load_blob(path)
    assert (name, q.shape, q.device) == (case["name"], tuple(case["dims"] or [0]), device)
    for field in "precision", "scale", "bias", "size", "nbytes":
        assert getattr(q, field) == case[field]
    levels = np.array(case["magnitude"], int) * (1 - 2 * np.array(case["sign"], int))
    expected = (case["scale"] * (levels + case["bias"])).astype("f4").reshape(q.shape)
    assert_same(await srt.dequantize(q).numpy(), expected)
    assert await caffe2.serialize(name, q.to("cpu:1")) == path.read_bytes()


@pytest.mark.parametrize("case", cases("tensor/expected.json"), ids=lambda case: case["file"])
async def test_tensors_from_caffe2(device, case):
    data = (DATA / "tensor" / case["file"]).read_bytes()
    name, tensor = await caffe2.deserialize(data)
    assert (name, tensor.dtype, list(tensor.shape)) == (case["name"], case["dtype"], case["dims"])
    assert (await tensor.numpy()).tobytes().hex() == case["little_endian_hex"]
    assert await caffe2.serialize(name, tensor) == data


async def round_trip(name, array):
    with srt.DeviceGuard("cpu"):
        data = await caffe2.serialize(name, await srt.upload(array))
        same_name, tensor = await caffe2.deserialize(data)
    assert same_name == name
    assert_same(await tensor.numpy(), array)
    # The library is the judge of our framing and our varints.
    proto = BlobProto.FromString(data)
    assert proto.SerializeToString() == data
    if array.dtype.kind in "iub":
        assert [*proto.tensor.int32_data, *proto.tensor.int64_data] == array.ravel().tolist()


@given(
    st.text(max_size=8),
    hnp.arrays(st.sampled_from([*DTYPES.values()]), hnp.array_shapes(min_dims=0, min_side=0)),
)
def test_tensors_round_trip(name, array):
    trio.run(round_trip, name, array)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
async def test_tensors_of_many_slices_round_trip(dtype):
    rng = np.random.default_rng(0)
    numbers = rng.integers(-(2**63), 2**63, 700_001) >> rng.integers(0, 64, 700_001)
    await round_trip("big", (numbers % 1000 if dtype.kind == "f" else numbers).astype(dtype))


@given(hnp.array_shapes(min_dims=0, min_side=0), st.integers(1, 16), st.booleans(), st.data())
def test_qtensors_round_trip(shape, precision, signed, data):
    planes = data.draw(hnp.arrays("u1", (precision + signed, -(-int(np.prod(shape)) // 8))))

    async def main():
        q = srt.QTensor(await srt.upload(planes, "cpu"), shape, precision, 0.1, -3, signed)
        written = await caffe2.serialize("q", q)
        assert list(BlobProto.FromString(written).qtensor.dims) == list(shape or [1])
        _, back = await caffe2.deserialize(written, "cpu")
        assert (back.shape, back.scale, back.bias, back.signed) == (shape, 0.1, -3, signed)
        assert_same(await back.planes.numpy(), planes)

    trio.run(main)


@given(st.sampled_from(SAMPLES), st.integers(0, 250), st.integers(0, 3), st.binary(max_size=12))
def test_damage_raises_nothing_but_format_error(sample, at, cut, junk):
    at %= len(sample)
    with contextlib.suppress(srt.FormatError):
        _, blob = trio.run(caffe2.deserialize, sample[:at] + junk + sample[at + cut :], "cpu")
        assert blob.nbytes <= 8 * len(sample)


async def test_every_truncation_is_refused():
    for sample in SAMPLES:
        for length in range(len(sample)):
            with pytest.raises(srt.FormatError, match=r"^cut\.pb: .*(truncated|missing)"):
                await caffe2.deserialize(sample[:length], source="cut.pb")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        *((quantised(**{f: None}), f"qtensor.{f} is missing") for f in [*Q][1:5]),
        *((quantised(precision=p), f"qtensor.precision is {p}") for p in (0, -1, 17, 257)),
        (quantised(scale=np.inf), "qtensor.scale is inf"),
        (quantised(is_multiparam=True, scales=[1, 2], biases=[0, 0]), "is_multiparam is set"),
        (plain(dims=[2], data_format=1, raw_data=b"1234"), "data_format is 1"),
        (quantised(dims=[-2, -3]), "qtensor.dims .* negative"),
        (quantised(dims=[2**40]), "qtensor.data has the wrong length"),
        (quantised(dims=[0, 2**62], data=[]), "qtensor.dims .* limit"),
        (quantised(dims=[1] * 33), "qtensor.dims has 33"),
        (quantised(data=[1, 2, 3, 4]), "qtensor.data has the wrong length"),
        (plain(dims=[2**40], float_data=[1]), "tensor.float_data has the wrong length"),
        (plain(dims=[1], data_type=2, float_data=[1]), "belongs in tensor.int32_data"),
        (plain(dims=[1], float_data=[1], raw_data=b"1234"), "float_data and tensor.raw_data"),
        (plain(dims=[1], data_type=4), "data_type is STRING"),
        (plain(dims=[1], data_type=99, float_data=[1]), "data_type is 99"),
        (plain(dims=[1], storage_type=3), "storage_type"),
        (plain(dims=[2], float_data=[1], segment={"begin": 0, "end": 1}), "element 1 of 2"),
        (plain(dims=[2], segment={"begin": 0, "end": 3}), "segment runs from 0 to 3"),
        (BlobProto(type="QTensor", tensor={}).SerializeToString(), "qtensor is missing"),
        (BlobProto(type="std::string").SerializeToString(), "type is 'std::string'"),
        (quantised() + b"\x0a\x01\xff", "name .* not UTF-8"),
        (quantised() + b"\x78\x00" * 5000, "limit of 4,096 fields"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_errors_name_the_file_and_field(tmp_path, data, message):
    (tmp_path / "bad.pb").write_bytes(data)
    with pytest.raises(srt.FormatError, match=rf"bad\.pb: .*{message}"):
        await caffe2.load_blob(tmp_path / "bad.pb")


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (plain(dims=[2], data_type=9, storage_type=2, raw_data=b"\1\0\xff\xff"), np.int16([1, -1])),
        (plain(dims=[2], data_type=5, raw_data=b"\0\7"), np.array([False, True])),
        (plain(dims=[2], data_type=3, byte_data=b"\1\xff"), np.uint8([1, 255])),
        (plain(dims=[1], data_type=12, byte_data=b"\0\x3c"), np.float16([1])),
        (plain(dims=[2], data_type=6, int32_data=[257, -1]), np.uint8([1, 255])),
        (plain(dims=[1], data_type=5, int32_data=[256]), np.array([True])),
        (plain(dims=[2], data_type=2) + b"\x1a\x04\x20\x05\x20\x06", np.int32([5, 6])),  # unpacked
    ],
    ids=range(7),
)
async def test_other_spellings_of_the_elements(data, expected):
    assert_same(await (await caffe2.deserialize(data))[1].numpy(), expected)


async def test_chunks_join_in_any_order():
    def chunk(begin, end):
        return plain(
            dims=[2, 2], float_data=range(begin, end), segment={"begin": begin, "end": end}
        )

    assert await values((await caffe2.deserialize([chunk(3, 4), chunk(0, 3)]))[1]) == [
        [0, 1],
        [2, 3],
    ]
    with pytest.raises(srt.FormatError, match="two chunks hold element 2"):
        await caffe2.deserialize([chunk(0, 3), chunk(2, 4)])


def test_serialising_waits_for_pending_writes(device, run):
    async def main():
        x, writer = srt.zeros(2, "i4"), srt.Stream()
        with srt.testing.hold(writer):
            srt.copy(7, x, stream=writer)
            await assert_waits(caffe2.serialize, "x", x)
        assert BlobProto.FromString(await caffe2.serialize("x", x)).tensor.int32_data == [7, 7]

    run(main)


async def test_no_python_object_per_element():
    x = await srt.upload(np.arange(1 << 21, dtype="f4"), "cpu")
    tracemalloc.start()
    try:
        await caffe2.deserialize(await caffe2.serialize("x", x), "cpu")
        assert tracemalloc.get_traced_memory()[1] < 4 * x.nbytes  # a list of floats takes 8 times
    finally:
        tracemalloc.stop()


async def test_too_large_for_one_message(tmp_path, monkeypatch):
    with pytest.raises(srt.FormatError, match="too large"):
        await caffe2.serialize("x", srt.zeros((), "f4").broadcast_to(1 << 29))
    with (tmp_path / "huge.pb").open("wb") as file:
        file.truncate(1 << 31)
    with pytest.raises(srt.FormatError, match=r"huge\.pb: .*limit"):
        await caffe2.load_blob(tmp_path / "huge.pb")
    monkeypatch.setattr(_envelope, "MAX_BLOB_BYTES", 500)
    with pytest.raises(srt.FormatError, match="too large"):  # which only encoding can tell
        await caffe2.save_blob(tmp_path / "x.pb", "x", srt.full(100, -1, "i1"))
    assert not (tmp_path / "x.pb").exists()


async def test_what_cannot_be_serialised():
    with pytest.raises(TypeError, match=r"uint32.*cast"):
        await caffe2.serialize("x", srt.zeros(1, "u4"))
    with pytest.raises(TypeError, match="upload"):
        await caffe2.serialize("x", np.zeros(1))
    with pytest.raises(TypeError, match="load_blob"):
        await caffe2.deserialize("x.pb")


async def test_a_registered_type(monkeypatch):
    @dataclass
    class Labels:
        names: list

    monkeypatch.setattr(_blobs, "_registry", dict(_blobs._registry))
    functions = (lambda x: json.dumps(x.names).encode(), lambda data: Labels(json.loads(data)))
    caffe2.register_blob_type("Labels", Labels, *functions)
    data = await caffe2.serialize("l", Labels(["cat"]))
    assert await caffe2.deserialize(data) == ("l", Labels(["cat"]))
    with pytest.raises(ValueError, match="already"):
        caffe2.register_blob_type("Tensor", dict, *functions)
    caffe2.register_blob_type("Floats", list, np.array, np.frombuffer)
    with pytest.raises(TypeError, match="'Floats' must return bytes, not ndarray"):
        await caffe2.serialize("f", [1.0, 2.0])
