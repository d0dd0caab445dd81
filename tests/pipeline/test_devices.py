"""Device stages: data, hand-offs, replicas, and whose fault a failure is."""

import asyncio
import os
import subprocess
import sys
from collections import OrderedDict, namedtuple

import anyio
import numpy as np
import pytest

import streamrt as srt
from streamrt.pipeline import PipelineClosedError, StageError
from tests.pipeline.rig import (
    collect,
    first,
    outline,
    plus_one,
    row,
    rows,
    same,
    spoil_if,
    through,
)
from tests.support import (
    ROOT,
    assert_same,
    assert_waits,
    background,
    eventually,
    explode,
    run_python,
    values,
)

Pair = namedtuple("Pair", "left right")


def test_nested_items_of_changing_shape_cross_every_boundary(run, four):
    def on(device):
        def step(item):
            assert srt.current_device() is srt.current_stream().device is device
            assert item["pair"].left.device is item["more"][0]["x"].device is device
            return {**item, "pair": Pair(plus_one(item["pair"].left), item["pair"].right)}

        return srt.Stage(step, on=device)

    def arrays_only(item):
        assert type(item["pair"].left) is type(item["more"][0]["x"]) is np.ndarray
        return item

    def make(size):
        return {"pair": Pair(row(size, size), "tag"), "more": [OrderedDict(x=np.ones((2, size)))]}

    sizes = [3, 0, 1, 70_000 if four[0].type == "cpu" else 70, 5]
    stages = on(four[0]), on(four[1]), on(four[1]), srt.Stage(arrays_only), on(four[2])
    results = run(through, [*stages, srt.Stage(arrays_only)], map(make, sizes))
    for size, result in zip(sizes, results, strict=True):
        assert_same(result["pair"].left, row(size + 4, size))
        assert (result["pair"].right, type(result["more"][0])) == ("tag", OrderedDict)


def test_a_result_is_a_finished_tensor(run, device):
    gates = []

    def held(x):
        gates.append(srt.testing.hold(srt.current_stream()))
        return plus_one(x)

    async def main():
        pipe = srt.Pipeline(srt.Stage(held, on=device))
        async with pipe, pipe.map(rows(1)) as results:
            await eventually(lambda: gates)
            await assert_waits(results.__anext__)
            gates[0].release()
            result = await anext(results)
        assert result.device is device
        assert await values(result) == [1] * 4

    run(main)


def test_tensors_can_be_submitted_and_made_by_host_stages(run, device, peer):
    def bump(x):
        return srt.add(x, 1, out=x)

    def make(x):
        return srt.full(2, first(x), "int32", device=peer)

    async def main():
        x = await srt.upload(row(1))
        assert await through([srt.Stage(bump, on=device), srt.Stage(first)], [x]) == [2]
        assert await through([srt.Stage(make), srt.Stage(first)], [x]) == [1]
        assert await values(x) == [1] * 4

    run(main)


def test_the_host_does_not_wait_between_device_stages(run, four):
    gates, reached = [], []

    def held(x):
        gates.append(srt.testing.hold(srt.current_stream()))
        return plus_one(x)

    def last(x):
        reached.append(x.device)
        return plus_one(x)

    async def main():
        pipe = srt.Pipeline(
            srt.Stage(held, on=four[0]),
            srt.Stage(plus_one, on=four[1]),
            srt.Stage(last, on=four[2]),
            srt.Stage(first),
        )
        async with pipe, background(collect, pipe, rows(2)) as done:
            await eventually(lambda: len(reached) == 2)
            assert not done
            for gate in gates:
                gate.release()
            await eventually(lambda: done)
        assert done == [[3, 4]]

    run(main)


def test_the_next_copy_overlaps_the_compute(run, device, peer):
    gates, inputs = [], []

    def held(x):
        gates.append(srt.testing.hold(srt.current_stream()))
        inputs.append(x)
        return plus_one(x)

    async def main():
        pipe = srt.Pipeline(srt.Stage(plus_one, on=device), srt.Stage(held, on=peer))
        async with pipe, background(collect, pipe, rows(2)) as done:
            await eventually(lambda: len(inputs) == 2)
            assert await values(inputs[1]) == [2] * 4  # while the first item still holds the stage
            for gate in gates:
                gate.release()
            await eventually(lambda: done)

    run(main)


def test_replicas_have_their_own_state_and_are_chosen_by_load(run, four):
    gates = []

    async def setup():
        return await srt.upload(row(srt.current_device().index))

    def model(x, weights):
        if weights.device is four[0]:
            gates.append(srt.testing.hold(srt.current_stream()))
        return srt.maximum(x, weights)

    async def main():
        stage = srt.Stage(model, on=four[:2], setup=setup)
        pipe = srt.Pipeline(stage, srt.Stage(first))
        async with pipe, background(collect, pipe, [row(0), row(0)]) as stuck:
            await eventually(lambda: gates and pipe.statistics().completed)
            assert [await pipe.submit(row(0)) for _ in range(6)] == [1] * 6
            gates[0].release()
            await eventually(lambda: stuck)
        assert sorted(stuck[0]) == [0, 1]

    run(main)


def test_a_stage_may_return_its_state_a_view_or_a_reused_buffer(run, device, peer):
    def produce(x, state):
        constant, buffer = state
        srt.add(x, constant, out=buffer)
        return constant, buffer, buffer[::2], x

    def scribble(item):
        return [srt.add(x, 1, out=x) for x in item]

    async def main():
        def setup():
            return srt.full(4, 100, "int32"), srt.empty(4, "int32")

        for following in (device, peer):
            stages = srt.Stage(produce, on=device, setup=setup), srt.Stage(scribble, on=following)
            for added, chain in enumerate([stages[:1], stages]):
                for n, item in enumerate(await through(chain, rows(6))):
                    got = [(await values(x))[0] - added for x in item]
                    assert got == [100, 100 + n, 100 + n, n]

    run(main)


def test_one_replica_takes_items_in_order_and_one_at_a_time(run, device, peer):
    async def running_total(x, total):
        before = await total.item()
        return srt.add(x[:1], before, out=total)

    stages = (
        srt.Stage(same, on=peer),
        srt.Stage(running_total, on=device, setup=lambda: srt.zeros(1, "int32")),
        srt.Stage(lambda x, seen: seen.append(first(x)) or list(seen), setup=list),
    )
    source = [row(n, 1 if n % 2 else 300_000) for n in range(8)]  # large ones upload more slowly
    assert run(through, stages, source)[-1] == np.cumsum(range(8)).tolist()


async def peek(x):
    await x.wait()
    return x


def ignore(_):
    return srt.zeros(1, "int32")


def overwrite(x):
    return srt.copy(srt.zeros(4, "int32"), out=x)


@pytest.mark.parametrize("following", [plus_one, peek, ignore, overwrite, explode])
@pytest.mark.parametrize("across", [0, 1])
def test_a_late_failure_is_pinned_on_its_own_stage_and_item(run, four, following, across):
    async def main():
        stages = (
            srt.Stage(spoil_if(2), on=four[0]),
            srt.Stage(following, on=four[across], name="next"),
            srt.Stage(same, on=four[2]),
        )
        results = await through(stages, rows(5), return_exceptions=True)
        error = results.pop(2)
        assert (error.stage, error.item) == ("checked", 2)
        assert type(error.__cause__.__cause__) is ZeroDivisionError
        if following is explode:
            assert outline(results) == [("next", n) for n in (0, 1, 3, 4)]
        else:
            assert all(isinstance(result, srt.Tensor) for result in results)

    run(main)


def test_a_later_stage_that_spoils_its_input_takes_the_blame(run, device):
    async def main():
        stages = srt.Stage(same, on=device), srt.Stage(spoil_if(1), on=device), srt.Stage(first)
        assert outline(await through(stages, rows(3), return_exceptions=True)) == [
            0,
            ("checked", 1),
            2,
        ]

    run(main)


def test_failures_that_spoil_nothing_stay_with_their_item(run, device):
    async def noisy(number):
        if number == 1:
            srt.current_stream().call(explode)
            srt.current_stream().call(explode)
        else:
            await srt.current_stream().drain()
        return number

    async def main():
        results = await through([srt.Stage(noisy, on=device)], range(6), return_exceptions=True)
        assert outline(results) == [0, ("noisy", 1), 2, 3, 4, 5]

    run(main)


def test_in_a_batch_only_the_bad_items_fail(run, device):
    def model(xs):
        return list(map(spoil_if(1), xs))

    async def main():
        stages = srt.Stage(model, on=device, batch=4, max_wait=3600), srt.Stage(first)
        results = await through(stages, rows(4), return_exceptions=True)
        assert outline(results) == [0, ("model", 1), 2, 3]

    run(main)


def test_cancelling_an_item_stops_its_async_stage_and_no_other(run, device):
    entered = []

    async def stuck(number):
        entered.append(number)
        if not number:
            srt.current_stream().call(explode)
            await anyio.sleep_forever()
        return number

    async def main():
        async with srt.Pipeline(srt.Stage(stuck, on=device)) as pipe:
            async with background(pipe.submit, 0):
                await eventually(lambda: entered)
            assert await collect(pipe, [1, 2, 3]) == [1, 2, 3]

    run(main)


def test_a_stage_that_awaits_a_cancelled_future_fails_its_item():
    async def unlucky(number):
        future = asyncio.get_running_loop().create_future()
        future.set_result(number) if number else future.cancel()
        return await future

    stages = [srt.Stage(unlucky, on="cpu")]
    results = asyncio.run(through(stages, range(3), return_exceptions=True))
    assert outline(results) == [("unlucky", 0), 1, 2]


def test_an_abort_does_not_wait_for_the_device(run, device, peer):
    gates = []

    def held(x):
        gates.append(srt.testing.hold(srt.current_stream()))
        return plus_one(x)

    async def fill_and_fail():
        pipe = srt.Pipeline(srt.Stage(held, on=device), srt.Stage(plus_one, on=peer))
        async with pipe, pipe.map(rows(9)):
            await eventually(lambda: len(gates) == 2)
            explode()

    async def main():
        with pytest.raises(ZeroDivisionError):
            await fill_and_fail()
        for gate in gates:
            gate.release()
        await eventually(lambda: not (device.status().pending or peer.status().pending))

    run(main)


@pytest.mark.parametrize(
    ("on", "setup"),
    [
        ("host", explode),
        ("cpu", explode),
        ("cpu", lambda: sys.exit("on purpose")),
        ("cpu", lambda: srt.current_stream().call(explode)),
    ],
)
def test_a_failed_setup_is_raised_on_entry(run, on, setup):
    async def main():
        pipe = srt.Pipeline(srt.Stage(same, workers=2), srt.Stage(max, on=on, setup=setup))
        with pytest.raises(StageError, match=r"stage 'max' failed in its setup: .*on purpose"):
            await pipe.__aenter__()
        with pytest.raises(PipelineClosedError):
            await pipe.submit(1)

    run(main)


def test_routes_are_reported(run, device, peer):
    async def main():
        stages = [srt.Stage(plus_one, on=place) for place in (device, device, peer)]
        async with srt.Pipeline(*stages, srt.Stage(first)) as pipe:
            assert await pipe.submit(row(0)) == 3
        link = os.environ.get("STREAMRT_TEST_ROUTE") or await peer.route_from(device)
        assert [stage.routes for stage in pipe.statistics().stages] == [
            {("host", str(device)): "upload"},
            {(str(device), str(device)): "same"},
            {(str(device), str(peer)): link},
            {(str(peer), "host"): "download"},
        ]

    run(main)


@pytest.mark.gpu
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("machine", "chosen"),
    [
        ("--no-peer-access", ["tests/pipeline", "-k", "not link"]),
        ("--drop-peer-writes", [__file__, "-k", "routes or nested"]),
    ],
    ids=["no link", "lossy link"],
)
def test_the_same_holds_without_a_working_link(machine, chosen):
    pytest.importorskip("gpusim")
    tests = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", *chosen]
    done = subprocess.run(
        [ROOT / "tools/gpusim/run", "--gpus", "4", machine, "--", *tests],
        cwd=ROOT,
        env={**os.environ, "STREAMRT_TEST_ROUTE": "host"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed" in done.stdout


@pytest.mark.gpu
def test_a_lost_device_fails_its_items_and_hangs_nothing():
    pytest.importorskip("gpusim")
    code, output, errors = run_python("""
        import gpusim, numpy as np, streamrt as srt, trio
        from tests.pipeline.rig import collect, plus_one, rows

        async def main():
            stages = srt.Stage(plus_one, on="cuda:0"), srt.Stage(plus_one, on="cpu")
            async with srt.Pipeline(*stages) as pipe:
                await collect(pipe, rows(2))
                gpusim.fault_kernel()
                for error in await collect(pipe, rows(6), return_exceptions=True):
                    print(error.stage, error.item, type(error.__cause__).__name__)

        trio.run(main)
    """)
    assert code == 0, errors
    assert output.splitlines() == [f"plus_one[0] {n} DeviceLostError" for n in range(6)]
