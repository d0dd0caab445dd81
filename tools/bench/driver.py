"""Our own cost per CUDA launch, beside cuda.core's, over a native driver that does nothing.

No GPU is involved, and the figures leave out what a real driver would add to both sides. The
stand-in has to be the process's only libcuda, so the races run in a child.
"""

import ctypes
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import streamrt as srt
from tools.bench.harness import OURS, Contender, Race, Timed, race

CALLS = 20_000

SOURCE = """extern "C" __global__ void maximum(const float* a, const float* b, float* out) {
    out[threadIdx.x] = fmaxf(a[threadIdx.x], b[threadIdx.x]); }"""


def counted(work: Callable[[], object]) -> Contender:
    """Time some work, whose result is the number of launches that reached the driver."""
    launches = ctypes.c_uint64.in_dll(ctypes.CDLL("libcuda.so.1"), "launches")

    def contender() -> Timed:
        before, start = launches.value, time.perf_counter()
        work()
        return Timed(time.perf_counter() - start, launches.value - before)

    return contender


def with_cuda_core() -> Contender:
    from cuda import core
    from cuda.bindings import driver

    device = core.Device()
    device.set_current()
    stream, config = device.create_stream(), core.LaunchConfig(grid=1, block=256)
    program = core.Program(SOURCE, "c++", core.ProgramOptions(arch=f"sm_{device.arch}"))
    kernel = program.compile("cubin").get_kernel("maximum")
    a, b, out = 1 << 20, 2 << 20, 3 << 20  # Plain addresses are its quickest arguments.

    def work() -> None:
        device.set_current()
        for _ in range(CALLS):
            core.launch(stream, config, kernel, a, b, out)
        # A program that uses streamrt alone has no current context, so each launch must set one.
        driver.cuCtxSetCurrent(0)

    return counted(work)


def measure() -> list[Race]:
    a, b, out = (srt.empty(256, "float32", device="cuda") for _ in range(3))
    stream = srt.current_stream("cuda")
    for _ in range(2):  # The first call loads the kernel, and the second leaves its plan behind.
        srt.maximum(a, b, out=out)
        stream.synchronize()
    *_, plan, words = out._region.last_call
    kernel, queue = plan.kernel, stream.device._processor.create_queue(0)

    def operator() -> None:
        for _ in range(CALLS):
            srt.maximum(a, b, out=out)
        stream.synchronize()

    def back_end() -> None:
        for _ in range(CALLS):
            queue.launch(kernel, words)

    peer = {"cuda.core launch": with_cuda_core()}
    names = {
        "A CUDA operator, over a driver that does nothing": operator,
        "The CUDA back end's launch alone, over the same driver": back_end,
    }
    return [
        race(name, {OURS: counted(work), **peer}, target=1.0, units=CALLS, repeats=15)
        for name, work in names.items()
    ]


def rows() -> Iterator[Race]:
    here = Path(__file__)
    with tempfile.TemporaryDirectory() as folder:
        build = ["cc", "-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
        source, library = here.with_name("null_driver.c"), Path(folder, "libcuda.so.1")
        subprocess.run([*build, source, "-o", library], check=True)
        path = os.pathsep.join(filter(None, [folder, os.getenv("LD_LIBRARY_PATH")]))
        child = subprocess.run(
            [sys.executable, "-m", __name__],
            cwd=here.parents[2],
            env=os.environ | {"LD_LIBRARY_PATH": path},
            stdout=subprocess.PIPE,
            check=True,
        )
    yield from pickle.loads(child.stdout)


if __name__ == "__main__":
    pickle.dump(measure(), sys.stdout.buffer)
