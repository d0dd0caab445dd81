"""What a recording holds, and how it survives kills, full disks, forks and its size cap."""

import contextlib
import gc
import signal
import threading
import time

import anyio.lowlevel
import numpy as np
import pytest
import structlog
import trio

import streamrt as srt
from streamrt._runtime import tap
from streamrt.trace import _pace, _recorder
from streamrt.trace._work import Work
from tests.support import allocated, counter_loop, eventually, explode, python, run_python
from tests.trace.tools import here, lines, recorded

CAP = 256 << 10


def test_the_log_holds_what_happened(device, run, log):
    async def main():
        with structlog.contextvars.bound_contextvars(request_id=42):
            first, second = srt.Stream(name="first"), srt.Stream(name="second")
            x = srt.full(6, 2.0, stream=first)
            first.record().block(second)
            y = srt.add(x[::2], 1, stream=second)
            z = srt.multiply(y, y, stream=first)
            await z.wait()
            return here(-2)

    with srt.trace.record(log):
        source = run(main)
    records = lines(log)
    table = {(each["event"], each.get("id")): each for each in records}
    commands = lines(log, "command")
    full, record, block, add, multiply = commands
    assert (records[0]["event"], records[0]["version"], records[-1]["event"]) == ("trace", 1, "end")
    assert [each["op"] for each in commands] == ["full", "record", "block", "add", "multiply"]
    assert (block["waits"], multiply["added"]) == ([record["id"]], [add["id"]])
    assert "added" not in add
    assert table["stream", add["stream"]]["name"] == "second"
    assert table["context", add["context"]]["fields"] == {"request_id": 42}
    site = table["site", multiply["site"]]
    assert f"{site['file']}:{site['line']}".endswith(source)
    ((allocation, offset, layout),) = add["reads"]
    assert (allocation, offset) == (full["writes"][0][0], 0)
    assert (table["layout", layout]["shape"], table["layout", layout]["strides"]) == ([3], [16])
    assert table["alloc", allocation]["bytes"] == 48
    assert [each["on"] for each in lines(log, "sync")] == [multiply["id"]]
    for command in commands:
        done = table["done", command["id"]]
        assert command["timestamp"] - 1e-6 <= done["start"] <= done["end"]


def test_data_stays_out_unless_asked_for(device, log):
    async def main():
        secret = await srt.upload(np.array([0x5EC2E7], "int64"))
        await srt.add(secret, 0x7ACE).item()

    recorded(log, main, values=False)
    assert [path.name for path in log.parent.iterdir()] == [log.name]
    for record in *lines(log, "command"), *lines(log, "done"):
        assert not {"scalars", "values"} & set(record)


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("count", [4, 1 << 17])
def test_an_upload_takes_its_place_on_the_current_stream(device, log, count, held):
    async def main():
        async with srt.Stream(name="mine") as stream:
            with srt.testing.hold(stream) if held else contextlib.nullcontext():
                x = await srt.upload(np.ones(count))
                y = srt.add(x[:4], 1, stream=device.default_stream)
        return await y.numpy()

    assert recorded(log, main, values=False).tolist() == [2] * 4
    (mine,) = [each["id"] for each in lines(log, "stream") if each["name"] == "mine"]
    commands = {(each["op"], each["stream"] == mine): each for each in lines(log, "command")}
    upload, add = commands["upload", True], commands["add", False]
    assert (upload["kind"], upload["writes"][0][0]) == ("upload", add["reads"][0][0])
    assert add["added"] == [upload["id"]]
    assert upload["id"] in [each["id"] for each in lines(log, "done")]
    assert srt.trace.check(log).clean


def test_polling_is_written_once(log):
    with srt.trace.record(log):
        srt.zeros(1, device="cpu")
        events = [srt.Stream("cpu").record() for _ in range(2)]
        while not all(event.query() for event in events * 1000):
            pass
    assert 2 <= len(lines(log, "sync")) < 100


async def test_a_net_is_written_once_and_forgotten_when_it_goes(log):
    def described():
        return sum(isinstance(each, Work) and each.op == "subtract" for each in gc.get_objects())

    x, before = srt.zeros(1, device="cpu"), described()
    with srt.trace.record(log):
        with srt.capture() as net:
            srt.subtract(x, 1, out=x)
        for launches in 1, 2:
            await net.launch().wait()
            await eventually(lambda count=launches: log.read_text().count('"kind":"net"') == count)
        assert (len(lines(log, "net")), described()) == (1, before + 1)
        del net
        await eventually(lambda: described() <= before)


def test_equal_inputs_are_stored_once(device, log):
    async def main():
        for _ in range(3):
            await srt.add(await srt.upload(np.arange(5)), 1).wait()

    recorded(log, main)
    (stored,) = log.with_suffix(".values").iterdir()
    assert stored.read_bytes() == np.arange(5).tobytes()


def test_reused_memory_is_a_new_allocation(device, log):
    async def main():
        for _ in range(5):
            await srt.zeros(100).wait()

    recorded(log, main, values=False)
    assert [each["id"] for each in lines(log, "alloc")] == [1, 2, 3, 4, 5]
    assert len(lines(log, "free")) >= 4


@pytest.mark.parametrize("resolve", ["device", "host"])
def test_rounds_are_counted(device, log, resolve):
    async def main():
        inner, count = counter_loop(3, resolve=resolve)
        turns, going = srt.zeros((), "int64"), srt.full((), True)
        with srt.capture() as body:
            srt.copy(0, out=count)
            inner.launch()
            srt.less(srt.add(turns, 1, out=turns), 4, out=going)
        await srt.While(going, body, resolve=resolve).run()

    recorded(log, main, values=False)
    done = lines(log, "done")[-1]
    assert (done["rounds"], done["inner_rounds"]) == (4, 12)


def test_failures_are_recorded_with_what_they_spoiled(device, log):
    async def main():
        x = srt.zeros(3)
        srt.current_stream().call(explode, x)
        with pytest.raises(srt.StreamError):
            await srt.add(x, 1).wait()

    recorded(log, main)
    failed = srt.trace.show(log).failed
    assert [each.command.op for each in failed] == ["call", "add"]
    assert all("ZeroDivisionError: on purpose" in each.error for each in failed)


def test_whatever_is_bound_becomes_json(log):
    class Hostile:
        def __str__(self):
            raise RuntimeError

    loop = []
    loop.append(loop)
    bound = {
        "a": Hostile(),
        "b": np.arange(3),
        "c": 2**80,
        "d": float("nan"),
        "e": "\ud800",
        "f": loop,
    }

    async def main():
        for array in np.arange(3), np.arange(4):
            with structlog.contextvars.bound_contextvars(**{**bound, "b": array}):
                await srt.zeros(1, device="cpu").wait()

    recorded(log, main, values=False)
    fields = lines(log, "context")[-1]["fields"]
    assert [fields[key] for key in "abcde"] == [
        "<Hostile>",
        "[0 1 2 3]",
        str(2**80),
        "nan",
        "\\ud800",
    ]


def test_threads_are_recorded_under_their_names(log):
    with srt.trace.record(log):
        thread = threading.Thread(target=srt.zeros, args=(1,), name="worker")
        thread.start()
        thread.join()
    assert [each["task"] for each in lines(log, "context")] == ["worker"]


def test_recording_holds_no_memory(device, log):
    async def main():
        async with srt.Stream() as stream:
            stream.call(len, srt.zeros(1000))
            await counter_loop(2)[0].run()

    before = allocated(device)
    with srt.trace.record(log, values=True):
        trio.run(main)
        trio.run(eventually, lambda: allocated(device) <= before)


async def test_recording_does_not_keep_a_failure_from_being_logged(log):
    def logged():
        gc.collect()
        return [entry for entry in logs if "on purpose" in entry.get("failure", "")]

    with srt.trace.record(log), structlog.testing.capture_logs() as logs:
        stream = srt.Stream("cpu")
        stream.call(explode)
        await eventually(lambda: b'"done"' in log.read_bytes())
        stream.close()
        del stream
        await eventually(logged)
    assert len(logged()) == 1


def test_a_trace_is_not_overwritten_unasked(log):
    recorded(log, srt.upload, np.arange(3))
    before = log.read_bytes()
    with pytest.raises(FileExistsError, match="overwrite"), srt.trace.record(log):
        pass
    assert log.read_bytes() == before
    (notes := log.with_suffix(".values") / "notes.txt").write_text("mine")
    with srt.trace.record(log, overwrite=True):
        pass
    assert list(notes.parent.iterdir()) == [notes]


def test_no_value_is_stored_once_the_recording_has_ended(tmp_path):
    store = _recorder.Store(tmp_path / "run.values")
    store.closed = True
    store.put(np.arange(3))
    assert list((tmp_path / "run.values").iterdir()) == []


def test_recordings_do_not_nest(log):
    with srt.trace.record(log), pytest.raises(ValueError, match="do not nest"):  # noqa: SIM117
        with srt.trace.record(log.with_name("other.jsonl")):
            pass
    assert tap.observer is None
    assert [path.name for path in log.parent.iterdir()] == [log.name]


def test_work_from_before_and_after_does_no_harm(device, log):
    async def main():
        stream = srt.Stream()
        early = srt.testing.hold(stream)
        x = srt.full(3, 1, stream=stream)
        with srt.trace.record(log, values=True):
            y = srt.add(x, 1)
            early.release()
            await y.wait()
            late = srt.testing.hold(stream)
            z = srt.add(y, 1, stream=stream)
        late.release()
        return (await z.numpy()).tolist()

    assert trio.run(main) == [3, 3, 3]
    assert [each.command.op for each in srt.trace.show(log).unfinished] == ["hold", "add"]
    report = srt.trace.replay(log)
    assert (report.clean, report.equal, report.unfinished) == (True, 1, 2)


def test_memory_freed_while_the_recording_closes_does_no_harm(log):
    for _ in range(5):
        with srt.trace.record(log, overwrite=True):
            for _ in range(1000):
                srt.zeros(1, device="cpu")
        assert len(lines(log, "command")) == 1000


def test_a_full_queue_loses_no_command(log):
    with srt.trace.record(log):
        stream, x = srt.Stream("cpu"), srt.zeros(1 << 20, "float32", device="cpu")
        for _ in range(1500):
            srt.add(x, 1, out=x, stream=stream)
        stream.synchronize()
    summary = srt.trace.show(log)
    assert (summary.commands, summary.unfinished) == (1501, [])


HANG = """
    import sys, trio, streamrt as srt
    from tests.support import counter_loop

    async def main():
        loop, count = counter_loop(None)
        loop.launch()
        await srt.add(count, 1).wait()

    with srt.trace.record(sys.argv[1]):
        trio.run(main)
"""


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_hang_is_on_disk_when_the_process_dies(device, log, how):
    with python(HANG, str(log)) as process:
        try:
            while process.poll() is None and not (log.exists() and b'"tick"' in log.read_bytes()):
                time.sleep(0.01)
            process.send_signal(how)
            _, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert ("KeyboardInterrupt" in errors) == (how == signal.SIGINT)
    summary = srt.trace.show(log)
    loop, add = summary.unfinished
    assert (loop.command.op, loop.waits_for, add.waits_for) == ("while", [], [loop.command])
    assert [wait.waits_for for wait in summary.host_waits] == [add.command]
    assert summary.closed == (how == signal.SIGINT)


@pytest.mark.parametrize("values", [False, True])
def test_a_full_disk_stops_the_recording_and_not_the_program(log, values):
    code, output, errors = run_python(
        f"""
        import resource, sys, numpy as np, trio, streamrt as srt
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

        async def main():
            x = await srt.upload(np.arange(10_000), "cpu")
            for _ in range(1000):
                srt.add(x, 1, out=x)
            print(await x[0].item())

        with srt.trace.record(sys.argv[1], values={values}):
            trio.run(main)
        """,
        str(log),
    )
    assert (code, output, errors.count("the recording has stopped")) == (0, "1000\n", 1)
    assert not srt.trace.show(log).closed


def test_a_stalled_disk_stops_the_recording(log, monkeypatch):
    warnings, disk = [], threading.Event()
    monkeypatch.setattr(_recorder, "MAX_NOTES", 100)
    monkeypatch.setattr(_recorder.log, "warning", lambda _, **fields: warnings.append(fields))
    monkeypatch.setattr(_recorder.LogFile, "flush", lambda _: disk.wait())
    with srt.trace.record(log):
        for _ in range(300):
            srt.zeros(1, device="cpu")
        assert tap.observer is None
        disk.set()
    assert [each["reason"] for each in warnings] == ["the disk does not keep up"]


def test_a_busy_event_loop_gives_way_to_the_writer(run, log, monkeypatch):
    """The writer is starved outright: it gets a turn only while the producer pauses."""
    asked, served, ended = threading.Semaphore(0), threading.Semaphore(0), threading.Event()
    write = _recorder.Scribe.write

    def write_in_turn(scribe, notes):
        if not ended.is_set():
            asked.acquire()
        write(scribe, notes)
        served.release()

    def pause(_):
        asked.release()
        assert served.acquire(timeout=60)

    async def main():
        x = srt.zeros(1, device="cpu")
        for _ in range(1000):
            srt.add(x, 1, out=x)
            await anyio.lowlevel.checkpoint()
        await x.wait()

    monkeypatch.setattr(_recorder.Scribe, "write", write_in_turn)
    monkeypatch.setattr(_recorder, "MAX_NOTES", 400)
    for name, value in {"sleep": pause, "_BEHIND": 100, "_LATEST": 0}.items():
        monkeypatch.setattr(_pace, name, value)
    with srt.trace.record(log):
        try:
            run(main)
        finally:
            ended.set()
            asked.release()
    summary = srt.trace.show(log)
    assert (summary.closed, summary.commands, summary.unfinished) == (True, 1001, [])


def test_quantising_is_recorded_at_the_callers_line(log):
    async def main():
        for x in srt.zeros(4, "int8"), srt.zeros(4)[::2]:
            await srt.quantize(x, 4)

    recorded(log, main, values=False)
    assert {site["function"] for site in lines(log, "site")} == {main.__qualname__}


def test_a_forked_child_leaves_the_trace_alone(log):
    code, _, errors = run_python(
        """
        import os, sys, warnings, streamrt as srt
        warnings.simplefilter("ignore", DeprecationWarning)
        with srt.trace.record(sys.argv[1]):
            child = os.fork()
            srt.full(1, 1, device="cpu") if child else srt.zeros(1, device="cpu")
            if child:
                os.waitpid(child, 0)
        """,
        str(log),
    )
    assert (code, errors) == (0, "")
    assert [each["op"] for each in lines(log, "command")] == ["full"]
    assert len(lines(log, "trace")) == len(lines(log, "end")) == 1


def disk_use(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_the_cap_keeps_the_newest_part_and_the_hang(log):
    async def main():
        stuck, x = srt.Stream("cpu", name="stuck"), srt.zeros(4, device="cpu")
        idle = srt.zeros(7, device="cpu")
        gate = srt.testing.hold(stuck)
        async with srt.Stream("cpu", name="busy"):
            for _ in range(6000):
                srt.add(x, 1, out=x)
            srt.multiply(x, 2)
        return gate, idle, stuck

    gate, *_ = recorded(log, main, values=False, max_bytes=CAP)
    gate.release()
    assert [path.name for path in log.parent.iterdir()] == [log.name]
    assert CAP // 5 < disk_use(log.parent) <= CAP
    summary = srt.trace.show(log)
    assert summary.capped
    assert max(lines(log, "command"), key=lambda each: each["id"])["op"] == "multiply"
    assert [(s.command.op, s.command.stream) for s in summary.unfinished] == [("hold", "stuck")]
    assert 56 in [each["bytes"] for each in lines(log, "alloc")]
    assert srt.trace.check(log).clean
    assert srt.trace.replay(log).clean


def test_the_cap_counts_values_and_replay_names_what_is_gone(log, monkeypatch):
    # A writer that keeps up may start a part just in time for `total` to be stored again.
    for name in "_EARLIEST", "_LATEST":
        monkeypatch.setattr(_pace, name, 3600)

    async def main():
        total = await srt.upload(np.zeros(1000, "int64"), "cpu")
        for number in range(200):
            srt.add(total, await srt.upload(np.full(1000, number), "cpu"), out=total)
            await total.wait()

    recorded(log, main, max_bytes=CAP)
    assert disk_use(log.parent) <= CAP
    report = srt.trace.replay(log)
    assert report.capped
    assert report.difference is None
    assert report.equal
    assert "(int64[1000] on cpu:0) is gone: the size cap dropped" in report.missing[0].what


@pytest.mark.gpu
def test_a_lost_device_is_recorded(log):
    code, _, errors = run_python(
        """
        import sys, streamrt as srt
        source = "__global__ void crash(int* x) { __trap(); }"
        crash = srt.Kernel(source, "crash", [srt.Out("int32")])
        with srt.trace.record(sys.argv[1]):
            stream = srt.Stream("cuda")
            x = srt.zeros(1, "int32", stream=stream)
            stream.synchronize()
            crash(x, grid=1, block=1, stream=stream)
            stream.synchronize()
        """,
        str(log),
    )
    assert code and "DeviceLostError" in errors  # noqa: PT018
    summary = srt.trace.show(log)
    assert [each.command.op for each in summary.unfinished] == ["crash"]
    assert "crash" in summary.lost["cuda:0"]
