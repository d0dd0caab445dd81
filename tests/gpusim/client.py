"""Runs a test's body in a process of its own under the simulator, on raw cuda.bindings."""

import ctypes
import functools
import importlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from cuda.bindings import driver as cu
from cuda.bindings import nvrtc
from cuda.pathfinder import find_nvidia_header_directory

ROOT = Path(__file__).parents[2]
RUN = ROOT / "tools" / "gpusim" / "run"
gpusim = importlib.import_module("gpusim") if "GPUSIM" in os.environ else None

KERNELS = """
extern "C" __device__ void cudaGraphSetConditional(unsigned long long, unsigned);
KERNEL fill(int* out, int value) { out[blockIdx.x * blockDim.x + threadIdx.x] = value; }
KERNEL copy(int* out, const int* in) { out[threadIdx.x] = in[threadIdx.x]; }
KERNEL add(int* cell, int amount) { *cell += amount; }
KERNEL spin(volatile int* flag) { while (!*flag) {} }
KERNEL below(unsigned long long handle, volatile int* cell, int limit) {
    cudaGraphSetConditional(handle, *cell < limit);
}
"""


def run(options, *command):
    return subprocess.run(
        [RUN, *options.split(), "--", *command],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )


def run_body(body, options="", **arguments):
    script = (
        f"import runpy; body = runpy.run_path({body.__code__.co_filename!r})[{body.__name__!r}]\n"
        f"getattr(body, '__wrapped__', body)(**{arguments!r})"
    )
    return run(options, sys.executable, "-X", "faulthandler", "-c", script)


def simulated(options="", *, says="", status=0):
    """The body has to end with `status`, and the simulator has to say `says`, or nothing."""

    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            result = run_body(body, options, **arguments)
            assert result.returncode == status, f"exit {result.returncode}\n{result.stderr}"
            assert "Traceback" not in result.stderr, result.stderr
            assert says in result.stderr if says else not result.stderr, result.stderr

        return test

    return decorate


def status(result):
    return result[0].name.removeprefix("CUDA_").removeprefix("ERROR_")


def ok(result):
    assert not int(result[0]), result[0]
    return result[1] if len(result) == 2 else result[1:]


def use(device=0):
    ok(cu.cuInit(0))
    context = ok(cu.cuDevicePrimaryCtxRetain(device))
    ok(cu.cuCtxSetCurrent(context))
    return context


def new_stream():
    return ok(cu.cuStreamCreate(1))


def record(stream):
    event = ok(cu.cuEventCreate(0))
    ok(cu.cuEventRecord(event, stream))
    return event


def pinned(count=1, dtype=np.int32):
    size = count * np.dtype(dtype).itemsize
    address = ok(cu.cuMemHostAlloc(size, 2))
    array = np.frombuffer((ctypes.c_char * size).from_address(address), dtype)
    array.fill(0)
    return array


def hold(stream):
    """Stop the stream until 1 is stored in the array that this returns."""
    gate = pinned()
    ok(cu.cuStreamWaitValue32(stream, gate.ctypes.data, 1, 0))
    return gate


def download(address, count, dtype=np.int32):
    array = np.empty(count, dtype)
    ok(cu.cuMemcpyDtoH(array, address, array.nbytes))
    return array


def cubin(source, *options):
    source = '#define KERNEL extern "C" __global__ void\n' + source
    program = ok(nvrtc.nvrtcCreateProgram(source.encode(), b"test.cu", 0, [], []))
    headers = find_nvidia_header_directory("cudart")
    flags = [flag.encode() for flag in ("-arch=sm_90", "-lineinfo", f"-I{headers}", *options)]
    (failed,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
    log = bytearray(ok(nvrtc.nvrtcGetProgramLogSize(program)))
    ok(nvrtc.nvrtcGetProgramLog(program, log))
    assert not int(failed), log.decode()
    image = b" " * ok(nvrtc.nvrtcGetCUBINSize(program))
    ok(nvrtc.nvrtcGetCUBIN(program, image))
    return image


def load(names, source=KERNELS, *options):
    module = ok(cu.cuModuleLoadData(cubin(source, *options)))
    functions = [ok(cu.cuModuleGetFunction(module, name.encode())) for name in names.split()]
    return functions[0] if len(functions) == 1 else functions


def parameters(*arguments):
    """An array goes by address, a plain int as an int, and a handle or pointer as 64 bits."""

    def convert(argument):
        if isinstance(argument, np.ndarray):
            return argument.ctypes.data, ctypes.c_uint64
        if isinstance(argument, ctypes.Structure):
            return argument, None
        return int(argument), ctypes.c_int if type(argument) is int else ctypes.c_uint64

    return tuple(zip(*map(convert, arguments), strict=True)) or 0


def launch(function, *arguments, stream=0, grid=1, block=1, shared=0):
    grid, block = ((*np.atleast_1d(sizes).tolist(), 1, 1)[:3] for sizes in (grid, block))
    return cu.cuLaunchKernel(function, *grid, *block, shared, stream, parameters(*arguments), 0)


def compute(function, *arguments, **shape):
    """Run a kernel on copies of the arrays among its arguments, and copy them back."""
    arrays = {n: each for n, each in enumerate(arguments) if isinstance(each, np.ndarray)}
    copies = {n: ok(cu.cuMemAlloc(array.nbytes)) for n, array in arrays.items()}
    for n, array in arrays.items():
        ok(cu.cuMemcpyHtoD(copies[n], array.ctypes.data, array.nbytes))
    ok(launch(function, *(copies.get(n, each) for n, each in enumerate(arguments)), **shape))
    for n, array in arrays.items():
        ok(cu.cuMemcpyDtoH(array.ctypes.data, copies[n], array.nbytes))
        ok(cu.cuMemFree(copies[n]))
