"""Starting, faults, forks and exits, each in a process of its own."""

import dataclasses

import pytest

from streamrt.backends import cuda
from streamrt.backends.cuda import compiler, gpus
from streamrt.backends.protocol import UnavailableError
from tests.cuda.rig import simulate
from tests.support import run_python

gpu = pytest.mark.gpu

NO_DRIVER = """
import ctypes, pathlib, sys
from streamrt.backends import cuda
from streamrt.backends.protocol import UnavailableError

def missing(name):
    raise OSError(name)

ctypes.CDLL = missing
pathlib.Path.exists = lambda path: sys.argv[1] == "True"
try:
    cuda.create()
except UnavailableError as error:
    print(error.present, "cuda.bindings" in sys.modules)
"""


@pytest.mark.parametrize("device_file", [False, True])
def test_a_missing_driver_is_found_out_without_the_bindings(device_file):
    assert run_python(NO_DRIVER, str(device_file)) == (0, f"{device_file} False\n", "")


NO_GPU = """
from streamrt.backends import cuda
from streamrt.backends.protocol import UnavailableError
try:
    cuda.create()
except UnavailableError as error:
    print(error.present, error)
"""


@gpu
def test_a_driver_without_a_gpu():
    assert simulate("--gpus 0", NO_GPU)[0].startswith("False the NVIDIA driver shows no GPU")


def no_library():
    raise RuntimeError("not found")


def changed(**fields):
    inspect = gpus._inspect
    return gpus, "_inspect", lambda ordinal: dataclasses.replace(inspect(ordinal), **fields)


@gpu
@pytest.mark.parametrize(
    ("patch", "remedy"),
    [
        ((gpus, "driver_version", lambda: (12, 2)), "only CUDA 12.2; install driver 550"),
        ((compiler, "version", no_library), "NVRTC.* is not installed"),
        ((gpus.cu, "cuInit", lambda _: (gpus.cu.CUresult(803),)), "MISMATCH.*nvidia-smi"),
        (changed(capability=61), "is sm_61; use a GPU of sm_75"),
        (changed(capability=990), "upgrade nvidia-cuda-nvrtc"),
        (changed(has_pools=False), "memory pools"),
    ],
)
def test_an_unusable_gpu_gives_the_remedy(monkeypatch, patch, remedy):
    monkeypatch.setattr(*patch)
    with pytest.raises(UnavailableError, match=remedy) as caught:
        cuda.create()
    assert caught.value.present


SECOND_ONLY = """
import gpusim, numpy as np
from streamrt.backends import cuda
from tests.cuda.rig import Rig, in_thread, start
backend = cuda.create()
assert "NVRTC" in backend.describe() and "sm_90" in backend.describe_device(0)
assert not gpusim.activated_devices()
rig = in_thread(Rig, 1, backend).result()
count, increment = in_thread(rig.counter).result()
run, outcome = start(rig.queue, rig.endless(increment))
run.stop()
assert outcome.result(60).entries[1] == in_thread(rig.read, count).result()
in_thread(rig.tidy).result()
rig.queue.destroy()
backend.shutdown()
print(gpusim.activated_devices())
"""


@gpu
def test_using_the_second_device_never_touches_the_first():
    assert simulate("--gpus 2", SECOND_ONLY) == ("{1}\n", "")


FAULT = """
import threading
import pytest
from streamrt._model.errors import DeviceLostError
from tests.cuda.rig import *

history, runtime_lock = [], threading.RLock()

def on_lost(error):
    with runtime_lock:
        history.append((type(error), "restart the process" in str(error), queues[0].poll(ticket)))

rig = Rig(on_lost=on_lost)
others = [Rig(1, rig.backend, on_lost)] if rig.backend.count() > 1 else []
queues = [rig.processor.create_queue(0) for _ in range(4)]
poke, (count, increment) = rig.own_kernel("poke", 3), rig.counter()
_, outcome = start(rig.processor.create_queue(0), rig.endless(increment))
eventually(lambda: rig.read(count))
with rig.held(queues[0]):
    ticket = submit(queues[0], "launch", poke, [0, 0, 0])
    for queue in queues:
        blocked = submit(queue, "block", queues[0], ticket)
        for _ in range(12):
            queue.notify(blocked, lambda: history.append("woken"))
eventually(lambda: history.count("woken") == 48)
assert history == [(DeviceLostError, True, False)] * (1 + len(others)) + ["woken"] * 48, history
assert isinstance(outcome.result(60), DeviceLostError)
assert queues[0].poll(ticket)
for side in (rig, *others):
    for refused in (
        lambda: side.queue.launch(increment.kernel, increment.words),
        lambda: side.queue.record(),
        lambda: side.processor.allocate(8),
    ):
        pytest.raises(DeviceLostError, refused)
    side.queue.destroy()
rig.processor.free(count, 8)
rig.backend.shutdown()
"""


@gpu
def test_a_fault_loses_every_device_and_then_wakes_every_waiter():
    code, _, errors = run_python(FAULT)
    assert code == 0, errors
    assert "raised" not in errors


FOUND_BY_A_LAUNCH = """
import gpusim, pytest
from streamrt._model.errors import DeviceLostError
from tests.cuda.rig import Rig, submit
lost = []
rig = Rig(on_lost=lost.append)
_, increment = rig.counter()
gpusim.fault_device()
pytest.raises(DeviceLostError, submit, rig.queue, "launch", increment.kernel, increment.words)
print(len(lost))
"""


@gpu
def test_a_launch_raises_only_after_the_loss_was_announced():
    assert simulate("", FOUND_BY_A_LAUNCH)[0] == "1\n"


FORK = """
import os, warnings
import pytest
from streamrt._model.errors import StreamrtError
from tests.cuda.rig import Rig, submit
rig = Rig()
count, increment = rig.counter()
ticket = submit(rig.queue, "launch", increment.kernel, increment.words)
warnings.simplefilter("ignore", DeprecationWarning)
if os.fork() == 0:
    for refused in (
        lambda: rig.queue.launch(increment.kernel, increment.words),
        lambda: rig.queue.notify(ticket, print),
        lambda: rig.queue.poll(ticket),
        lambda: rig.processor.allocate(8),
    ):
        assert "spawn" in str(pytest.raises(StreamrtError, refused).value)
    rig.processor.free(count, 8)
    rig.queue.destroy()
    rig.backend.shutdown()
    os._exit(0)
print(os.wait()[1], rig.read(count))
"""


@gpu
def test_a_forked_child_is_refused_without_a_driver_call():
    assert run_python(FORK) == (0, "0 1\n", "")


EXIT = """
import atexit, sys, threading
from tests.cuda.rig import Rig, eventually, start
rig = Rig()
atexit.register(lambda: print(outcome.result(0).ending, [t.name for t in threading.enumerate()]))
atexit.register(rig.backend.shutdown)
count, increment = rig.counter()
_, outcome = start(rig.processor.create_queue(0), rig.endless(increment))
eventually(lambda: rig.read(count))
sys.exit(3)
"""


@gpu
def test_an_exit_stops_a_running_loop_and_the_poller():
    code, output, errors = run_python(EXIT)
    assert (code, errors) == (3, "")
    assert output.startswith("stopped")
    assert "streamrt-cuda" not in output
