"""Stream capture, and the calls that invalidate one."""

import itertools
from concurrent.futures import ThreadPoolExecutor

from cuda.bindings import driver as cu

from tests.gpusim.client import launch, load, new_stream, ok, pinned, simulated, status, use

GLOBAL, THREAD_LOCAL, RELAXED = MODES = [cu.CUstreamCaptureMode(number) for number in range(3)]


@simulated()
def test_captured_launches_run_in_order_when_their_graph_does():
    use()
    (fill, add), cell, stream = load("fill add"), pinned(), new_stream()
    ok(cu.cuStreamBeginCapture(stream, GLOBAL))
    ok(launch(fill, cell, 40, stream=stream))
    ok(launch(add, cell, 2, stream=stream))
    assert ok(cu.cuStreamIsCapturing(stream)).name.endswith("ACTIVE")
    executable = ok(cu.cuGraphInstantiate(ok(cu.cuStreamEndCapture(stream)), 0))
    ok(cu.cuCtxSynchronize())
    assert cell[0] == 0
    ok(cu.cuGraphLaunch(executable, stream))
    ok(cu.cuStreamSynchronize(stream))
    assert cell[0] == 42


def survives(stream, mode, call):
    ok(cu.cuStreamBeginCapture(stream, mode))
    outcome = status(call()), status(cu.cuStreamEndCapture(stream))
    broken = "STREAM_CAPTURE_UNSUPPORTED", "STREAM_CAPTURE_INVALIDATED"
    assert outcome in [("SUCCESS", "SUCCESS"), broken]
    return outcome != broken


@simulated(says="which invalidates it")
def test_the_modes_decide_whether_an_unsafe_call_breaks_a_capture():
    use()
    stream, event = new_stream(), ok(cu.cuEventCreate(0))
    with ThreadPoolExecutor(1, initializer=use) as other:
        for capture, caller in itertools.product(MODES, MODES):
            ok(cu.cuThreadExchangeStreamCaptureMode(caller))
            ok(other.submit(cu.cuThreadExchangeStreamCaptureMode, caller).result())
            here = survives(stream, capture, lambda: cu.cuEventQuery(event))
            there = survives(stream, capture, lambda: other.submit(cu.cuEventQuery, event).result())
            assert here == (RELAXED in (capture, caller))
            assert there == ((capture, caller) != (GLOBAL, GLOBAL))


@simulated(says="which invalidates it")
def test_no_mode_allows_waiting_for_a_capturing_stream():
    use()
    stream = new_stream()
    assert not survives(stream, RELAXED, cu.cuCtxSynchronize)
    assert not survives(stream, RELAXED, lambda: cu.cuStreamQuery(stream))
