"""How a batch's result is divided, and what a batch sees of its submitters."""

import contextvars
import uuid
from collections import UserDict, namedtuple

import anyio
import numpy as np
import pytest

import streamrt as srt
from streamrt.pipeline import StageError
from tests.pipeline.rig import collect, first, outline, rows, same, through
from tests.support import values

Output = namedtuple("Output", "scores extra")

everywhere = pytest.mark.parametrize("on", ["host", "cpu"])


def batched(fn, on, size):
    return srt.Stage(fn, on=on, batch=size, max_wait=3600, name="model")


@everywhere
@pytest.mark.parametrize("size", [1, 2, 3])
def test_each_item_gets_its_row_of_every_column(run, on, size):
    def model(xs):
        x = np.array(xs)
        return Output(x * 10, UserDict(pair=np.stack([x, -x], 1), name=list(map(str, xs)), no=None))

    for n, (score, extra) in enumerate(run(through, [batched(model, on, size)], range(5))):
        assert type(extra) is UserDict
        assert (score, extra["name"], extra["no"]) == (10 * n, str(n), None)
        assert extra["pair"].tolist() == [n, -n]


def test_columns_may_be_tensors(run, device):
    def model(xs):
        out = srt.empty((len(xs), 4), "int32")
        for x, target in zip(xs, out, strict=True):
            srt.copy(x, out=target)
        return {"same": out, "max": srt.max(out, axis=1)}

    async def main():
        for n, result in enumerate(await through([batched(model, device, 2)], rows(3))):
            assert (await values(result["same"]), await values(result["max"])) == ([n] * 4, n)

    run(main)


@everywhere
def test_columns_may_be_pytorch_tensors(run, on):
    torch = pytest.importorskip("torch")
    stage = batched(lambda xs: torch.tensor([[x, 1] for x in xs]).max(1), on, 2)
    results = run(through, [stage], [0, 5, 7])
    assert [(int(r.values), int(r.indices)) for r in results] == [(1, 1), (5, 0), (7, 0)]


@everywhere
@pytest.mark.parametrize("dtype", ["(2,)i4", "i4,i4"])
def test_a_row_does_not_hold_on_to_its_batch(run, on, dtype):
    buffer = np.zeros(2, dtype)

    def model(xs):
        buffer.view("i4").reshape(2, 2)[:] = np.array(xs)[:, None]
        return buffer

    results = run(through, [batched(model, on, 2)], range(4))
    assert [int(x[0]) for x in results] == [0, 1, 2, 3]
    fresh = run(through, [batched(lambda xs: np.ones((2, 2)), on, 2)], range(2))
    assert [x.base for x in fresh] == [None, None]


@everywhere
@pytest.mark.parametrize(
    ("fn", "text"),
    [
        (tuple, r"not int as result\[0\].*return a list"),
        (lambda xs: {"x": xs, "y": (xs[:1],)}, r"returned 1 as result\['y'\]\[0\]"),
        (lambda xs: (xs, "ab"), "not str"),
        (lambda xs: (None, None), "no column"),
    ],
)
def test_what_is_no_column_is_refused(run, on, fn, text):
    with pytest.raises(StageError, match=text):
        run(through, [batched(fn, on, 2)], [1, 2])


@everywhere
@pytest.mark.parametrize("wrap", [same, lambda column: {"x": column, "n": [0] * 3}])
def test_an_exception_in_a_list_fails_its_item_alone(run, on, wrap):
    def model(xs):
        return wrap([x or KeyError("zero") for x in xs])

    async def main():
        after = srt.Stage(lambda x: x if wrap is same else x["x"], on="cpu")
        async with srt.Pipeline(batched(model, on, 3), after) as pipe:
            got = await collect(pipe, [1, 0, 2], return_exceptions=True)
        assert outline(got) == [1, ("model", 1), 2]
        assert type(got[1].__cause__) is KeyError
        assert [(s.completed, s.failed) for s in pipe.statistics().stages] == [(2, 1), (2, 0)]

    run(main)


@everywhere
def test_an_exception_that_any_stage_returns_fails_its_item_unless_it_is_wrapped(run, on):
    error = KeyError("returned")

    async def main():
        stage = srt.Stage([error, (error,)].__getitem__, on=on, name="pick")
        assert outline(await through([stage], [0, 1], return_exceptions=True)) == [
            ("pick", 0),
            (error,),
        ]

    run(main)


def test_an_input_that_cannot_be_brought_in_fails_alone(run, device):
    async def main():
        bad = srt.zeros(4, "int32")
        srt.current_stream().call(lambda _: 1 / 0, bad)
        stage = batched(lambda xs: list(map(first, xs)), "host", 3)
        results = await through([stage], [*rows(2), bad], return_exceptions=True)
        assert outline(results) == [0, 1, ("model", 2)]

    run(main)


@everywhere
def test_a_batch_sees_only_the_variables_that_all_its_items_share(run, on):
    variables = [contextvars.ContextVar(str(n), default=None) for n in range(5)]
    model, seen = object(), []

    async def request(pipe, n):
        own, only_first, identical, equal, array = variables
        own.set(n)
        if not n:
            only_first.set("first")
        identical.set(model)
        equal.set(uuid.UUID(int=7))
        array.set(np.zeros(2))
        seen.append(await pipe.submit(n))

    async def main():
        stage = batched(lambda xs: [[each.get() for each in variables]] * len(xs), on, 2)
        async with srt.Pipeline(stage) as pipe, anyio.create_task_group() as tasks:
            for n in range(2):
                tasks.start_soon(request, pipe, n)

    run(main)
    assert seen == [[None, None, model, uuid.UUID(int=7), None]] * 2


def test_no_item_keeps_what_a_mapping_lists_for_the_others(run):
    def tokenise(xs):
        output = UserDict(ids=np.array(xs), mask=np.array(xs))
        output.encodings, output.order = [range(x) for x in xs], ["ids", "mask"]
        return output

    for n, row in enumerate(run(through, [batched(tokenise, "host", 2)], range(4))):
        assert (row["ids"], row.encodings, row.order) == (n, [range(n)], ["ids", "mask"])
