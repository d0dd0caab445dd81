"""Stages and items in a recording."""

import json
import sys
from pathlib import Path

import anyio
import pytest
from structlog.contextvars import bound_contextvars

import streamrt as srt
from tests.pipeline.rig import first, plus_one, row, same, through


def test_every_stage_and_item_is_in_the_trace_and_nothing_races(run, device, peer, tmp_path):
    path = tmp_path / "run.trace"
    stages = (
        srt.Stage(row),
        srt.Stage(plus_one, on=device, name="one"),
        srt.Stage(plus_one, on=peer, name="two"),
        srt.Stage(first),
    )

    async def main():
        with bound_contextvars(job="j"), srt.trace.record(path):
            assert await through(stages, range(3)) == [2, 3, 4]

    run(main)
    records = [json.loads(line) for line in path.read_text().splitlines()]
    bound = [record.get("fields", {}) for record in records if record["event"] == "context"]
    labels = {(each["job"], each["stage"], each["item"]) for each in bound if "item" in each}
    assert labels == {("j", stage.name, item) for stage in stages for item in range(3)}
    streams = {record["name"] for record in records if record["event"] == "stream"}
    assert streams >= {"row calls", "one compute a", "two copy a", "first calls"}
    assert srt.trace.check(path).clean


def test_the_pipelines_own_work_is_put_down_to_the_users_lines(run, device, peer, tmp_path):
    path, tensor, line = tmp_path / "run.trace", srt.zeros(4), sys._getframe().f_lineno
    stages = (
        srt.Stage(same),
        srt.Stage(same, on=device),
        srt.Stage(same, on=peer),
        srt.Stage(same),
    )

    async def main():
        with srt.trace.record(path):
            async with srt.Pipeline(*stages) as pipe, pipe.map(iter([row(1), tensor])) as results:
                assert len([result async for result in results]) == 2

    run(main)
    records = [json.loads(text) for text in path.read_text().splitlines()]
    sites = [record for record in records if record["event"] == "site"]
    assert {Path(site["file"]).name for site in sites} == {"test_traces.py"}
    assert {site["line"] - line for site in sites} == {2, 3, 4, 5, 10}


@pytest.mark.parametrize("on_host", [True, False])
def test_a_batched_request_can_be_sliced_out(run, device, tmp_path, on_host):
    path, one = tmp_path / "run.trace", tmp_path / "one.trace"

    def model(numbers):
        srt.full(2, sum(numbers), "int32")  # which no result leads back to
        return numbers

    async def request(pipe, number):
        with bound_contextvars(request_id=f"r{number}"):
            await pipe.submit(number)

    async def main():
        stage = srt.Stage(model, on="host" if on_host else device, batch=2, max_wait=3600)
        with srt.trace.record(path):
            async with srt.Pipeline(stage) as pipe:
                for pair in (0, 1), (2, 3):
                    async with anyio.create_task_group() as tasks:
                        for number in pair:
                            tasks.start_soon(request, pipe, number)

    run(main)
    srt.trace.slice(path, one, {"request_id": "r3"})
    records = [json.loads(line) for line in one.read_text().splitlines()]
    assert [r["op"] for r in records if r["event"] == "command"].count("full") == 1
    assert {r.get("fields", {}).get("request_id") for r in records} == {None, "r3"}
