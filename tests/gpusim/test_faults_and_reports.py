"""Injected faults, and what the simulator reports about its client."""

import asyncio
import atexit
import threading

import pytest
import trio
from cuda.bindings import driver as cu

from tests.gpusim.client import (
    download,
    gpusim,
    hold,
    launch,
    load,
    new_stream,
    ok,
    pinned,
    record,
    run_body,
    simulated,
    status,
    use,
)


def fault_spreads_through_one_context():
    use(1)
    healthy = new_stream()
    use(0)
    (add, fill), stream, held, cell = load("add fill"), new_stream(), new_stream(), pinned()
    hold(held)
    stuck, gate = record(held), hold(stream)
    for function in add, fill, add:
        ok(launch(function, cell, 1, stream=stream))
    gate[0] = 1
    assert status(cu.cuEventSynchronize(stuck)) == "ILLEGAL_ADDRESS"
    assert cell[0] == 1
    assert status(launch(add, cell, 1)) == "ILLEGAL_ADDRESS"
    ok(cu.cuStreamSynchronize(healthy))


@simulated("--gpus 2 --fault-kernel fill")
def test_a_kernel_fault_by_option():
    fault_spreads_through_one_context()


@simulated("--gpus 2")
def test_a_kernel_fault_from_python():
    gpusim.fault_kernel("fill")
    fault_spreads_through_one_context()


@simulated()
def test_a_device_fault_ends_a_running_kernel():
    use()
    ok(launch(load("spin"), pinned()))
    threading.Thread(target=gpusim.fault_device, args=(0, 719)).start()
    assert status(cu.cuCtxSynchronize()) == "LAUNCH_FAILED"


@simulated("--memory-mib 16")
def test_out_of_memory_is_not_sticky():
    use()
    assert status(cu.cuMemAlloc(17 << 20)) == "OUT_OF_MEMORY"
    plenty = gpusim.set_free_memory(1024)
    assert status(cu.cuMemAlloc(2048)) == status(cu.cuMemAllocAsync(2048, 0)) == "OUT_OF_MEMORY"
    gpusim.set_free_memory(plenty)
    ok(cu.cuMemAllocAsync(2048, 0))


def copy_between_devices():
    there = use(1)
    target = ok(cu.cuMemAlloc(4))
    ok(cu.cuMemsetD32(target, 0, 1))
    ok(cu.cuCtxSynchronize())
    here = use(0)
    source = ok(cu.cuMemAlloc(4))
    ok(cu.cuMemsetD32(source, 7, 1))
    ok(cu.cuMemcpyPeerAsync(target, there, source, here, 4, 0))
    return ok(cu.cuDeviceCanAccessPeer(0, 1)), download(target, 1)[0]


@simulated("--gpus 2")
def test_a_sound_peer_link():
    assert copy_between_devices() == (1, 7)


@simulated("--gpus 2 --no-peer-access")
def test_no_peer_access():
    assert copy_between_devices() == (0, 7)
    peer = ok(cu.cuDevicePrimaryCtxRetain(1))
    assert status(cu.cuCtxEnablePeerAccess(peer, 0)) == "PEER_ACCESS_UNSUPPORTED"


@simulated("--gpus 2 --drop-peer-writes")
def test_a_link_that_drops_writes():
    assert copy_between_devices() == (1, 0)
    peer, target = use(1), ok(cu.cuMemAlloc(4))
    use(0)
    ok(cu.cuCtxEnablePeerAccess(peer, 0))
    ok(launch(load("fill"), target, 7))
    assert download(target, 1) != 7


@simulated("--no-conditional-nodes")
def test_a_driver_without_conditional_nodes():
    context = use()
    graph = ok(cu.cuGraphCreate(0))
    assert status(cu.cuGraphConditionalHandleCreate(graph, context, 0, 0)) == "NOT_SUPPORTED"


@simulated("--gpus 0")
def test_no_device():
    assert status(cu.cuInit(0)) == "NO_DEVICE"


@simulated("--report-leaks", says="leaked 1 Stream\ngpusim: leaked 12 bytes", status=70)
def test_leaks_are_reported():
    use()
    new_stream()
    ok(cu.cuMemAlloc(12))


@simulated("--report-leaks")
def test_what_an_exit_handler_frees_is_no_leak():
    atexit.register(lambda: cu.cuStreamDestroy(stream))
    use()
    stream = new_stream()


@pytest.mark.parametrize("loop", ["trio", "asyncio"])
@simulated("--report-blocking", says="cuStreamSynchronize on an event loop", status=70)
def test_blocking_on_an_event_loop_is_reported(loop):
    use()
    add, cell, stream = load("add"), pinned(), new_stream()

    async def main():
        ok(launch(add, cell, 1, stream=stream))
        cu.cuEventQuery(record(stream))
        ok(cu.cuStreamSynchronize(stream))

    trio.run(main) if loop == "trio" else asyncio.run(main())
    (blocked,) = gpusim.blocking_calls()
    assert blocked.stack.splitlines()[0].endswith("in main")


def run_kernel(name):
    use()
    ok(launch(load(name), pinned(), 1))
    ok(cu.cuCtxSynchronize())
    print(sorted(gpusim.read_coverage().kernels), "cuLaunchKernel" in gpusim.read_coverage().calls)


def test_coverage_adds_up_across_processes(tmp_path):
    options = f"--coverage {tmp_path / 'coverage'}"
    assert run_body(run_kernel, options, name="fill").stdout == "['fill'] True\n"
    assert run_body(run_kernel, options, name="add").stdout == "['add', 'fill'] True\n"
