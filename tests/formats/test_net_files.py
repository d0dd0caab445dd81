import contextlib

import pytest
import trio
from google.protobuf import text_format
from hypothesis import given
from hypothesis import strategies as st

import streamrt as srt
from streamrt import caffe2
from streamrt.caffe2._limits import MAX_NET_BYTES, MAX_OPERATORS
from streamrt.caffe2._schema import NetProto
from tests.formats.kit import DATA, cases, net, op, recorded, run_net
from tests.support import assert_same, run_python

NAMES = [case["name"] for case in cases("nets/index.json")]


async def check(path, name):
    inputs, outputs = recorded(name)
    netdef = caffe2.load_net(path)
    assert (netdef.name, set(netdef.external_output)) == (name, set(outputs))
    blobs = await run_net(netdef, inputs)
    for blob, expected in outputs.items():
        assert_same(blobs[blob] + expected.dtype.type(0), expected + expected.dtype.type(0))


@pytest.mark.parametrize("suffix", ["pb", "pbtxt"])
@pytest.mark.parametrize("name", NAMES)
def test_nets_give_caffe2s_outputs(device, run, name, suffix):
    """To the bit, but for the sign of zero, which Caffe2's CPU and CUDA gradients disagree on."""
    run(check, DATA / f"nets/{name}.{suffix}", name)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
async def test_text_as_editors_save_it(tmp_path, newline, encoding):
    text = "# café\n" + (DATA / "nets/while_nested.pbtxt").read_text()
    (tmp_path / "net").write_text(text, encoding, newline=newline)
    await check(tmp_path / "net", "while_nested")


async def test_unicode_names_plain_or_escaped():
    blobs = await run_net(net(op("Copy", "é", r"\346\250\241")), {"é": 3})
    assert blobs == {"é": 3, "模": 3}


@pytest.mark.parametrize(
    "fields",
    [
        "device_option { device_type: 1 cuda_gpu_id: 3 random_seed: 7 }",
        "device_option { device_type: 6 hip_gpu_id: 1 node_name: 'a' numa_node_id: -1 }",
        "device_option { device_type: 20901701 device_id: 1 extra_info: 'a' }",
        "device_option { device_type: CUDA } net_type: 'dag'",
        "type: 'async_scheduling' num_workers: 4 arg { name: 'model_id' i: 5 }",
        """partition_info { name: 'p' device_id: 0 device_id: 1 extra_info: 'a'
            backend_options { backend_name: 'b' option { key: 'k' val: 'v' } } }""",
        """arg { name: 'shapes' qtensors { data_type: UINT8 scales: 1 biases: 0 axis: 1 }
            tensors { storage_type: EXTERNAL external_data { source_type: SIMPLE_FILE } } }""",
    ],
    ids=range(7),
)
async def test_fields_that_only_place_or_label_a_net_change_nothing(fields):
    text = op("Add", "x x", "y") + fields
    for data in text, text_format.Parse(text, NetProto()).SerializeToString():
        assert await run_net(caffe2.parse_net(data), {"x": 3}) == {"x": 3, "y": 6}


def do(inputs, outputs, inner, indices, *body):
    return op("Do", inputs, outputs, net=body, inner_blobs=inner, outer_blobs_idx=indices)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (op("Relu", "x", "y"), "operator 'Relu' is unknown"),
        (op("If", "c", then_net=[op("Relu", "x", "y")]), r"op\[0\].then_net.op\[0\]: .*'Relu'"),
        (op("Max", "x x", "y", broadcast=1), "argument 'broadcast' is unknown"),
        (op("Add", "x x", "y", broadcast=1, axis=-2), "axis is -2"),
        (op("Add", "x x", "y", broadcast=1, axis=1, axis_str="C"), "axis or axis_str, not both"),
        (op("Add", "x x", "y", broadcast=1, axis_str="CH"), "one letter of the order 'NCHW'"),
        (op("Add", "x x", "y", broadcast=1, axis_str="D"), "one letter of the order 'NCHW'"),
        ("op { type: 'Conv' arg { t { data_type: STRING string_data: 'a' } } }", "'Conv' is unk"),
        ("op { }", "type is missing"),
        (op("Add", "x", "y"), "1 inputs"),
        (op("Add", "x x", "y z"), "2 outputs"),
        (op("MaxGradient", "y d a b", "g"), "call for 2 outputs"),
        (op("MaxGradient", "y d a", "d"), "must differ"),
        (op("While", "c"), "loop_net is missing"),
        (op("If", "c", else_net=[]), "then_net is missing"),
        (op("ReduceSum", "x", "y", axes=1), "axes needs the field ints, but has i"),
        (op("ConstantFill", "", "y", shape=[-1]), "shape .* negative"),
        (op("ConstantFill", "x", "y", shape=[1]), "not both"),
        (op("ConstantFill", "", "y", dtype=4), "dtype is 4"),
        (op("ConstantFill", "", "y", dtype=7, value=200), "int8 cannot hold"),
        (do("x s", "t", ["x"], [0]), "same scope blob"),
        (do("x s", "s", ["x"], [1]), "outer_blobs_idx has 1"),
        (do("x s", "s", ["x"], []), "inner_blobs must"),
        (do("x s", "s", ["a"], [0], op("Copy", "x", "y")), "'x' is neither in inner_blobs"),
        ('external_output: "y"', "'y' is made by no operator"),
        (op("Copy", r"\000", "y"), "NUL"),
        (op("Copy", r"\377", "y"), "UTF-8|utf-8"),
        ("op { inptu: 'x' }", "inptu"),
        ("", "empty"),
    ],
    ids=lambda value: "" if "{" in value else value,
)
def test_faults_are_refused_by_name_at_loading(text, message):
    with pytest.raises(srt.FormatError, match=rf"^case\.pbtxt: .*({message})"):
        net(text)


def test_files_that_are_no_net(tmp_path):
    (tmp_path / "wide").write_text(op("Copy", "x", "y"), "utf-16")
    (tmp_path / "cut").write_bytes((DATA / "nets/while_nested.pb").read_bytes()[:300])
    (tmp_path / "long").write_bytes(b" " * (MAX_NET_BYTES + 1))
    for name, message in ("wide", "save it as UTF-8"), ("cut", "truncated"), ("long", "limit"):
        with pytest.raises(srt.FormatError, match=f"{name}: .*{message}"):
            caffe2.load_net(tmp_path / name)
    with pytest.raises(srt.FormatError, match="NetDef"):
        caffe2.load_net(DATA / "qtensor/p3_u_6.pb")


@pytest.mark.parametrize("depth", [33, 2000])
def test_nesting_is_bounded(depth):
    text = 'op { type: "If" input: "c" arg { name: "then_net" n { ' * depth + "}}}" * depth
    with pytest.raises(srt.FormatError, match="limit of 32"):
        net(text)


def test_operators_are_bounded():
    one = NetProto(op=[{"type": "CreateScope", "output": ["s"]}]).SerializeToString()
    with pytest.raises(srt.FormatError, match="50,000 operators"):
        caffe2.parse_net(one * (MAX_OPERATORS + 1))


@given(
    st.sampled_from(NAMES),
    st.sampled_from(["pb", "pbtxt"]),
    st.integers(0, 4000),
    st.binary(min_size=1, max_size=2),
)
def test_damage_raises_only_our_errors(name, suffix, at, junk):
    data = bytearray((DATA / f"nets/{name}.{suffix}").read_bytes())
    at %= len(data)
    data[at : at + len(junk)] = junk

    async def main():
        with srt.DeviceGuard("cpu"), contextlib.suppress(srt.FormatError, srt.LoopLimitError):
            await run_net(caffe2.parse_net(data), recorded(name)[0], max_rounds=100)

    trio.run(main)


def test_protobuf_loads_only_with_caffe2():
    code, _, errors = run_python("""
        import sys, streamrt, streamrt.cli
        assert "google.protobuf" not in sys.modules
        assert streamrt.caffe2.Workspace and "google.protobuf" in sys.modules
    """)
    assert code == 0, errors
