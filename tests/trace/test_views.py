"""`show`, the exports and the command line."""

import json
import os
import pty
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from structlog.contextvars import bound_contextvars

import streamrt as srt
from tests.support import ROOT, explode
from tests.trace.tools import TRACES, cli, cli_process, lines, recorded, rewrite

NASTY = '"\\ </text><script>&[red]\x1b[2J\x00\x9b\n\u202e\uffff'


@pytest.fixture
def timed(log):
    """Two streams: a runs #1 from 0 to 4, b runs #2 from 1 to 2, then #3 from 5 to 8."""

    async def main():
        a, b = srt.Stream("cpu", name="a"), srt.Stream("cpu", name="b")
        x, y = srt.zeros(2, stream=a), srt.zeros(2, stream=b)
        await srt.add(x, y, stream=b).wait()

    def retime(record):
        if record["event"] == "done":
            record["start"], record["end"] = {1: (0, 4), 2: (1, 2), 3: (5, 8)}[record["id"]]
        if record["event"] == "command":
            record["timestamp"] = 0
        return record["event"] not in {"wait", "wake"}

    recorded(log, main, values=False)
    rewrite(log, retime)
    return log


def test_busy_time_overlap_and_the_critical_path(timed):
    summary = srt.trace.show(timed, slices=4)
    assert (summary.seconds, summary.busy, summary.overlap) == (8, 7, 1)
    assert [(use.name, use.busy, use.load) for use in summary.streams] == [
        ("a", 4, [1, 1, 0, 0]),
        ("b", 4, [0.5, 0, 0.5, 1]),
    ]
    assert [leg.command.id for leg in summary.critical_path] == [1, 3]


def test_the_critical_path_goes_through_the_host(timed):
    sync = {**lines(timed, "sync")[0], "on": 1, "site": 1}
    rewrite(timed, lambda record: record.pop("added", None))
    third = '{"event": "command", "id": 3'
    timed.write_text(timed.read_text().replace(third, f"{json.dumps(sync)}\n{third}"))
    assert [leg.command.id for leg in srt.trace.show(timed).critical_path] == [1, 3]


def test_perfetto_gets_a_track_for_each_stream_and_an_arrow_for_each_wait(timed):
    srt.trace.export(timed, timed.with_suffix(".json"))
    events = json.loads(timed.with_suffix(".json").read_text())["traceEvents"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    drawn = [(e["ph"], e["name"], tracks[e["tid"]], e["ts"]) for e in events if e["ph"] != "M"]
    assert drawn == [
        ("X", "zeros", "a", 0),
        ("X", "zeros", "b", 1e6),
        ("X", "add", "b", 5e6),
        ("s", "added wait", "a", 0),
        ("f", "added wait", "b", 5e6),
    ]


def test_a_picture_of_many_commands_stays_small(log):
    with srt.trace.record(log):
        streams, x = [srt.Stream("cpu") for _ in range(2)], srt.zeros(1, device="cpu")
        for count in range(20_000):
            srt.add(x, 1, out=x, stream=streams[count // 10 % 2])
    srt.trace.export(log, log.with_suffix(".svg"))
    assert log.with_suffix(".svg").stat().st_size < 400_000


def test_names_and_labels_stay_text(log):
    async def main():
        with bound_contextvars(**{NASTY: NASTY}):
            stream = srt.Stream("cpu", name=NASTY, ordering="manual")
            stream.call(explode, srt.add(srt.zeros(2, device="cpu"), 1, stream=stream))
            with pytest.raises(srt.StreamError):
                await stream.drain()

    recorded(log, main)
    rewrite(
        log, lambda r: r.update(dict.fromkeys({"op", "file", "error", "device"} & set(r), NASTY))
    )
    for command in "show", "check", "replay":
        output = cli(command, log)[1]
        assert "</text><script>&[red]\\x1b[2J\\x00" in output
        assert output.replace("\n", "").isprintable()
    assert NASTY in [use["name"] for use in json.loads(cli("show", "--json", log)[1])["streams"]]

    srt.trace.export(log, log.with_suffix(".json"))
    events = json.loads(log.with_suffix(".json").read_text())["traceEvents"]
    assert {NASTY: NASTY} in [event["args"].get("context") for event in events if "args" in event]
    srt.trace.export(log, log.with_suffix(".svg"))
    picture = ElementTree.parse(log.with_suffix(".svg")).getroot()
    assert not [each for each in picture.iter() if each.tag.endswith("script")]
    assert "</text><script>" in "".join(picture.itertext())


def test_export_refuses_an_unknown_format_and_the_trace_itself(tmp_path):
    trace = shutil.copy(TRACES / "hang.jsonl", tmp_path / "run.json")
    with pytest.raises(ValueError, match=r"name it \.json or \.svg"):
        srt.trace.export(trace, tmp_path / "run.png")
    with pytest.raises(ValueError, match="the trace itself"):
        srt.trace.export(trace, trace)


@pytest.mark.parametrize(
    ("command", "code", "words"),
    [
        ("check main_job", 0, "0 races"),
        ("check race", 1, "Fix: record an event on 'compute' after traces/race.py"),
        ("show hang", 0, "on 'report' waits for #3 while"),
        ("check hang", 0, "The recording has no end"),
        ("replay hang", 0, "The recording has no end"),
        ("replay main_job", 0, "0 different"),
        ("replay nan", 1, "First NaN: #4 subtract at traces/nan.py"),
        ("replay race --schedules 20", 1, "With --seed"),
        ("replay hang", 0, "only its schedule was replayed"),
    ],
)
def test_exit_codes_and_reports(command, code, words):
    verb, name, *options = command.split()
    result = cli(verb, TRACES / f"{name}.jsonl", *options)
    assert (result[0], result[2]) == (code, "")
    assert words in result[1]
    as_json = cli(verb, TRACES / f"{name}.jsonl", *options, "--json")
    assert (as_json[0], json.loads(as_json[1]).get("clean", True)) == (code, not code)


@pytest.mark.parametrize(
    "command",
    [
        "check README.md",
        "show nowhere.jsonl",
        "replay traces",
        "replay traces/nan.jsonl --device tpu",
        "replay traces/hang.jsonl --until 1 --dump OUT",
        "slice traces/nan.jsonl --where request_id -o OUT",
        "slice . --where a=1 -o OUT",
        "record -o OUT nowhere.py",
        "record -o OUT -m nowhere.main",
        "record -o OUT/run.jsonl traces/nan.py",
    ],
)
def test_bad_input_is_one_line_and_exit_code_2(command, tmp_path):
    code, output, errors = cli(*command.replace("OUT", str(tmp_path / "out")).split())
    assert (code, output, errors.count("\n")) == (2, "", 1)
    assert "PosixPath" not in errors
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "command",
    [
        "record --overwrite -o app.py app.py",
        "record --overwrite -o app.py -m app",
        "record --overwrite -o run.jsonl -m ap",
        "replay run.jsonl --until 1 --dump run.jsonl",
    ],
)
def test_a_slip_of_the_hand_destroys_no_file(command, tmp_path):
    files = {"app.py": b"raise SystemExit", "run.jsonl": (TRACES / "nan.jsonl").read_bytes()}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    assert cli(*command.split(), cwd=tmp_path)[0] == 2
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == files


def test_an_id_that_is_not_there_gets_its_neighbours():
    assert "the nearest ids are [5, 6]" in cli("replay", TRACES / "nan.jsonl", "--until", 9)[2]


def test_dump_slice_and_export(tmp_path):
    assert cli("replay", TRACES / "nan.jsonl", "--until", 2, "--dump", tmp_path / "at.npz")[0] == 0
    assert np.load(tmp_path / "at.npz")["out0"].tolist() == [0.25, 9, np.inf, 144]
    one = tmp_path / "one.jsonl"
    assert cli("slice", TRACES / "main_job.jsonl", "--where", "request_id=42", "-o", one)[0] == 0
    assert srt.trace.replay(one).equal == 5
    assert cli("export", one, "-o", tmp_path / "one.svg") == (0, "", "")


@pytest.mark.skipif(
    (3, 12) <= sys.version_info < (3, 12, 3),
    reason="early 3.12 releases start no thread once the main thread has ended",
)
def test_record_runs_a_program_as_python_would(tmp_path):
    (tmp_path / "sibling.py").write_text("SIZE = 3")
    (tmp_path / "app.py").write_text(
        "import sys, threading, sibling, streamrt as srt\n"
        "print(__name__, sys.argv, __file__)\n"
        "late = lambda: (threading.main_thread().join(), srt.zeros(sibling.SIZE, device='cpu'))\n"
        "threading.Thread(target=late).start()\n"
        "sys.exit(7) if sys.argv[1:] else open('missing')\n"
    )
    result = cli_process(
        "record", "-o", "run.jsonl", "app.py", "-o", "--values", "--help", cwd=tmp_path
    )
    assert result == (7, f"__main__ ['app.py', '-o', '--values', '--help'] {tmp_path}/app.py\n", "")
    assert [site["file"] for site in lines(tmp_path / "run.jsonl", "site")] == ["app.py"]
    assert cli("record", "-o", "run.jsonl", "app.py", cwd=tmp_path)[:2] == (2, "")
    code, _, errors = cli_process(
        "record", "-o", "run.jsonl", "--overwrite", "-m", "app", cwd=tmp_path
    )
    assert (code, errors.count('File "'), "FileNotFoundError" in errors) == (1, 1, True)


def test_long_work_shows_progress_on_a_terminal():
    ours, theirs = pty.openpty()
    source = "from streamrt.cli import main, trace; trace._QUICK = 0; main()"
    command = [sys.executable, "-c", source, "replay", TRACES / "race.jsonl", "--json"]
    try:
        environment = {**os.environ, "TERM": "xterm"}
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=theirs, env=environment)
        os.write(theirs, b"\n")
        assert b"replaying" in os.read(ours, 1 << 16)
    finally:
        os.close(ours)
        os.close(theirs)
    assert json.loads(result.stdout)["clean"]


def test_the_shipped_traces_match_their_programs(tmp_path):
    subprocess.run(
        [sys.executable, TRACES / "remake.py", tmp_path], check=True, capture_output=True
    )

    def sources(path):
        return {(site["file"], site["line"]) for site in lines(path, "site")}

    for shipped in TRACES.glob("*.jsonl"):
        fresh = tmp_path / shipped.name
        assert sources(fresh) == sources(shipped)
        assert str(ROOT) not in shipped.read_text()
        assert srt.trace.check(fresh).clean == srt.trace.check(shipped).clean
