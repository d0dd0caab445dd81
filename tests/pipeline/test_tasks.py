"""Blocks that one task enters and another leaves."""

import contextlib
import gc
import itertools

import anyio
import pytest

import streamrt as srt
from streamrt.pipeline import PipelineClosedError
from tests.pipeline.rig import collect, same, settle
from tests.support import eventually, run_python


def pipeline():
    return srt.Pipeline(srt.Stage(same), srt.Stage(same, on="cpu", batch=2, max_wait=0.001))


async def results(pipe, ended):
    try:
        async with pipe, pipe.map(itertools.count()) as each:
            async for result in each:
                yield result
    finally:
        ended.append(True)


async def cell(function, *args):
    """Run a function in a task of its own, which then ends."""
    done = []

    async def main():
        done.append(await function(*args))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(main)
    return done[0]


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # trio's, for any abandoned generator
@pytest.mark.parametrize("closer", ["collector", "another task", "the loop's end"])
def test_a_generator_that_is_left_does_not_touch_its_consumer(run, caplog, closer):
    pipe, ended, kept = pipeline(), [], []

    async def main():
        kept.append(results(pipe, ended))
        with anyio.fail_after(60):  # a scope that ends while the pipeline's block is open
            assert await anext(kept[0]) == 0
        if closer == "another task":
            await cell(kept[0].aclose)
        elif closer == "collector":
            kept.clear()
            gc.collect()
            await eventually(lambda: ended)
        await settle()

    run(main)
    assert ended
    assert not caplog.records
    with pytest.raises(PipelineClosedError):
        run(pipe.submit, 0)


def test_each_step_may_be_a_notebooks_cell(run):
    async def main():
        pipe, stack = pipeline(), contextlib.AsyncExitStack()
        await cell(stack.enter_async_context, pipe)
        assert await cell(pipe.submit, 1) == 1
        each = await cell(stack.enter_async_context, pipe.map(range(99)))
        assert [await cell(each.__anext__), await cell(each.__anext__)] == [0, 1]
        assert await cell(collect, pipe, range(3)) == [0, 1, 2]
        await cell(stack.aclose)
        assert pipe.statistics().in_flight == 0
        await settle()

    run(main)


def test_a_pipeline_that_is_never_left_ends_with_its_loop(run):
    pipe = pipeline()
    run(pipe.__aenter__)
    run(pipe.__aexit__, None, None, None)

    async def main():
        async with pipe:
            assert await pipe.submit(1) == 1

    run(main)


def test_what_no_stage_should_raise_ends_the_block(run):
    class Panic(BaseException):
        pass

    def panic(_):
        raise Panic

    async def main():
        with pytest.raises(Panic):
            async with srt.Pipeline(srt.Stage(panic, on="cpu")) as pipe:
                await pipe.submit(0)

    run(main)


def test_ctrl_c_inside_a_stage_reaches_trios_main_task():
    code, output, errors = run_python("""
        import signal, streamrt as srt, trio

        async def main():
            stage = srt.Stage(signal.raise_signal, on="cpu")
            async with srt.Pipeline(stage) as pipe, pipe.map([signal.SIGINT]):
                await trio.sleep_forever()

        try:
            trio.run(main)
        except KeyboardInterrupt:
            print("interrupted")
    """)
    assert (code, output.strip()) == (0, "interrupted"), errors
