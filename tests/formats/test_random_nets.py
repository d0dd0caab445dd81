"""Random nets whose blobs change shape and go missing, against a plain NumPy interpreter."""

import itertools
import random

import numpy as np
import pytest

import streamrt as srt
from tests.formats.kit import net, op, repeat, run_net
from tests.support import assert_same

BINARY = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}
SHAPES = [[], [], [3], [3], [2, 1], [2]]


def random_block(rng, depth, counters):
    """Return operators as text, and a function that does the same to a dict of arrays."""
    steps = [random_step(rng, depth, counters) for _ in range(rng.randint(1, 4))]

    def act(blobs):
        for _, step in steps:
            step(blobs)

    return [text for text, _ in steps], act


def random_step(rng, depth, counters):
    a, b = rng.choices("abcd", [5, 5, 5, 1], k=2)
    y = rng.choice("abcd")
    kind = rng.choice([*BINARY, "Copy", "Fill", "Sum", *["If", "While"] * 2 * (depth < 3)])
    if kind in BINARY:
        return op(kind, f"{a} {b}", y), lambda v: v.update({y: BINARY[kind](v[a], v[b])})
    if kind == "Copy":
        return op(kind, a, y), lambda v: v.update({y: v[a]})
    if kind == "Sum":
        return op("ReduceSum", a, y, keepdims=0), lambda v: v.update({y: v[a].sum()})
    if kind == "Fill":
        shape, value = rng.choice(SHAPES), rng.randint(-3, 3)
        text = op("ConstantFill", "", y, shape=shape, value=value)
        return text, lambda v: v.update({y: np.full(shape, value)})
    body, first = random_block(rng, depth + 1, counters)
    if kind == "While":
        times = rng.randint(0, 4)
        text = repeat(times, *body, counter=f"i{next(counters)}")
        return text, lambda v: [first(v) for _ in range(times)]
    other, second = random_block(rng, depth + 1, counters) if rng.random() < 0.5 else ([], len)
    text = op("ReduceMax", a, "p") + op("ReduceMax", b, "q") + op("LT", "p q", "less")
    text += op("If", "less", then_net=body, else_net=other)
    return text, lambda v: (first if v[a].max() < v[b].max() else second)(v)


async def check(seed):
    texts, act = random_block(random.Random(seed), 0, itertools.count())
    inputs = {"a": np.array(1), "b": np.array([2, -1, 0]), "c": np.array(-2)}
    netdef, expected = net(op("CreateScope", "", "d"), repeat(3, *texts)), dict(inputs)
    try:
        for _ in range(3):
            act(expected)
    except (KeyError, ValueError):
        with pytest.raises(srt.FormatError, match=r"holds no tensor|do not broadcast"):
            await run_net(netdef, inputs)
        return
    blobs = await run_net(netdef, inputs)
    assert set(blobs) & set("abcd") == set(expected)
    for name, array in expected.items():
        assert_same(blobs[name], array)


async def test_random_nets(device):
    for seed in range(150 if device.type == "cpu" else 6):
        await check(seed)
