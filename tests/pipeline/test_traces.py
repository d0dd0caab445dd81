"""Stages and items in a recording."""

import json

from structlog.contextvars import bound_contextvars

import streamrt as srt
from tests.pipeline.rig import first, plus_one, row, through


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
