"""Caffe2's sample files, and a short way to write nets."""

import json

import numpy as np

from streamrt import caffe2
from tests.support import ROOT

DATA = ROOT / "tests/data/caffe2"


def cases(index):
    return json.loads((DATA / index).read_text(encoding="utf-8"))["cases"]


def recorded(name):
    """Return the inputs of a sample net, and the outputs that Caffe2 gave."""
    with np.load(DATA / f"nets/{name}.npz") as file:
        return [
            {key.removeprefix(side): file[key] for key in file if key.startswith(side)}
            for side in ("in.", "out.")
        ]


def op(kind, inputs="", outputs="", **arguments):
    """Return an operator as text. An argument whose name ends in "net" is a list of operators."""
    fields = [f'input: "{name}"' for name in inputs.split()]
    fields += [f'output: "{name}"' for name in outputs.split()]
    for name, value in arguments.items():
        if name.endswith("net"):
            held = f"n {{ {' '.join(value)} }}"
        elif isinstance(value, list):
            held = " ".join(
                f'strings: "{v}"' if isinstance(v, str) else f"ints: {v}" for v in value
            )
        elif isinstance(value, str):
            held = f's: "{value}"'
        else:
            held = f"{'f' if isinstance(value, float) else 'i'}: {value}"
        fields.append(f'arg {{ name: "{name}" {held} }}')
    return f'op {{ type: "{kind}" {" ".join(fields)} }}'


def net(*ops):
    return caffe2.parse_net("\n".join(ops), source="case.pbtxt")


def repeat(times, *body, counter="i"):
    """Return operators that run a body a number of times."""
    i = counter
    return " ".join(
        [
            op("ConstantFill", "", i, value=0),
            op("ConstantFill", "", "one", value=1),
            op("ConstantFill", "", f"{i}_end", value=times),
            op("ConstantFill", "", f"{i}_going", value=1, dtype=5),
            op(
                "While",
                f"{i}_going",
                cond_net=[op("LT", f"{i} {i}_end", f"{i}_going")],
                loop_net=[*body, op("Add", f"{i} one", i)],
            ),
        ]
    )


async def run_net(netdef, inputs=None, **options):
    """Return all the blobs that a net leaves."""
    workspace = caffe2.Workspace()
    for name, array in (inputs or {}).items():
        await workspace.feed(name, array)
    await workspace.run(netdef, **options)
    return {name: await workspace.fetch(name) for name in await workspace.names()}
