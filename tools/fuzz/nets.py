"""Mutate the sample nets and blobs, and load and run them: `python -m tools.fuzz.nets`.

Anything but a result, a FormatError or a LoopLimitError is a finding. So is a net that ends
differently when the host resolves its loops.
"""

import random
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import trio
from google.protobuf import text_format
from google.protobuf.message import Message

import streamrt as srt
from streamrt import caffe2
from streamrt.caffe2._forecast import Forecast
from streamrt.caffe2._operators import SIGNATURES
from streamrt.caffe2._schema import DTYPES, NetProto
from tools.fuzz import campaign

DATA = Path(__file__).parents[2] / "tests/data/caffe2"
NETS = sorted(DATA.glob("nets/*.pb"))
BLOBS = sorted(DATA.glob("*tensor/*.pb"))
NUMBERS = [0, 1, 1, 2, 3, 5, 10, 12, 13, -1, -2, 255, 2**31, 2**40, 2**63 - 1, -(2**63)]
SHAPES = [(), (1,), (3,), (0,), (6, 1), (2, 0, 3), (1,) * 32]

Arrays = dict[str, np.ndarray]


def damage(rng: random.Random, original: bytes) -> bytes:
    data = bytearray(original)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        data[at : at + rng.choice([0, 1, 1, 1, 8])] = rng.choice(
            [b"", rng.randbytes(1), rng.randbytes(1), b"\xff" * 9, data[other : other + 12]]
        )
    return bytes(data)


def subnets(net: Message) -> Iterator[Message]:
    yield net
    for op in net.op:
        for argument in op.arg:
            if argument.HasField("n"):
                yield from subnets(argument.n)


def rewire(rng: random.Random, root: Message) -> None:
    """Make one change that leaves the message well formed."""
    nets = list(subnets(root))
    ops = [op for net in nets for op in net.op]
    if not ops:
        return
    net, op = rng.choice(nets), rng.choice(ops)
    names = [name for each in ops for name in (*each.input, *each.output)]
    match rng.randrange(7):
        case 0 | 1 if side := rng.choice([op.input, op.output]):
            side[rng.randrange(len(side))] = rng.choice(names)
        case 2:
            twin = type(op).FromString(op.SerializeToString())
            net.op.insert(rng.randint(0, len(net.op)), twin)
        case 3 if net.op:
            del net.op[rng.randrange(len(net.op))]
        case 4:
            fits = [k for k, s in SIGNATURES.items() if s.inputs[0] <= len(op.input) <= s.inputs[1]]
            op.type = rng.choice(fits)
            op.ClearField("arg")
        case 5:
            rng.choice([op.input, op.output]).append(rng.choice(names))
        case 6 if arguments := SIGNATURES[op.type].arguments:
            name = rng.choice(list(arguments))
            argument = next((a for a in op.arg if a.name == name), None) or op.arg.add()
            field = rng.choice(arguments[name].split())
            values = {
                "i": rng.choice(NUMBERS),
                "f": rng.choice([*NUMBERS, -0.0, 0.5, np.nan, np.inf]),
                "ints": rng.choices(NUMBERS, k=rng.randrange(4)),
                "strings": [each.encode() for each in rng.choices(names, k=3)],
                "s": rng.choice([b"C", b"N", b"NHWC", b"", b"\xff"]),
                "n": {},
            }
            argument.CopyFrom(type(argument)(name=name, **{field: values[field]}))


def mutant(rng: random.Random, path: Path) -> bytes:
    data = path.read_bytes()
    if rng.random() < 0.15:
        return damage(rng, data)
    net = NetProto.FromString(data)
    for _ in range(rng.choice([0, 1, 1, 2, 3, 6])):
        rewire(rng, net)
    if rng.random() < 0.15:
        return damage(rng, text_format.MessageToString(net).encode())
    return net.SerializeToString()


def inputs_for(rng: random.Random, path: Path) -> Arrays:
    with np.load(path.with_suffix(".npz")) as file:
        arrays = {key[3:]: file[key] for key in file if key.startswith("in.")}
    dtype = rng.choice([*DTYPES.values(), np.uint64, *[None] * 40])
    for name, array in arrays.items():
        array = np.resize(array, rng.choice(SHAPES)) if rng.random() < 0.1 else array
        with np.errstate(invalid="ignore"):
            arrays[name] = array if dtype is None else array.astype(dtype)
    return arrays


async def outcome(net: caffe2.NetDef, inputs: Arrays) -> tuple[str, Arrays]:
    workspace = caffe2.Workspace()
    for name, array in inputs.items():
        await workspace.feed(name, array)
    try:
        await workspace.run(net, max_rounds=12, max_bytes=1 << 24)
    except (srt.FormatError, srt.LoopLimitError) as error:
        return type(error).__name__, {}
    return "ran", {name: await workspace.fetch(name) for name in await workspace.names()}


async def exercise(rng: random.Random) -> str:
    if rng.random() < 0.2:
        name, blob = await caffe2.deserialize(damage(rng, rng.choice(BLOBS).read_bytes()))
        await (srt.dequantize(blob) if isinstance(blob, srt.QTensor) else blob).numpy()
        await caffe2.deserialize(await caffe2.serialize(name, blob))
        return "blob loaded"
    path = rng.choice(NETS)
    net, inputs = caffe2.parse_net(mutant(rng, path)), inputs_for(rng, path)
    ending, blobs = await outcome(net, inputs)
    with mock.patch.object(Forecast, "attempt", return_value=None):
        host_ending, host_blobs = await outcome(net, inputs)
    assert (ending, blobs.keys()) == (host_ending, host_blobs.keys())
    for name, array in blobs.items():
        np.testing.assert_array_equal(array, host_blobs[name], name, strict=True)
    return ending


async def case(rng: random.Random) -> str:
    try:
        with trio.fail_after(campaign.PATIENCE):
            return await exercise(rng)
    except srt.FormatError:
        return "refused at loading"


if __name__ == "__main__":
    campaign.main(lambda rng: trio.run(case, rng), __doc__)
