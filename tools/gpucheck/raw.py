"""The CUDA driver as another library in the process would use it, with no runtime in between."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from streamrt.backends.cuda import compiler
from streamrt.backends.cuda.driver import Handle, attribute, call, cu

SIMULATED = "GPUSIM" in os.environ

# Every parameter is 64 bits wide, so that `launch` needs no signatures.
_KERNELS = r"""
#define KERNEL extern "C" __global__ void
KERNEL nothing() {}
KERNEL store(long long* cell, long long value) { *cell = value; }
KERNEL increment(long long* cell) { ++*cell; }
KERNEL spin(volatile long long* flags) {
    flags[1] = 1;
    __threadfence_system();
    while (!flags[0]) __nanosleep(1000);
}
KERNEL read_clock(volatile unsigned long long* readings) {
    unsigned long long first, next;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(first));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(next)); while (next == first);
    readings[0] = first;
    readings[1] = next;
}
KERNEL maximum(const float* a, const float* b, float* out) {
    out[threadIdx.x] = fmaxf(a[threadIdx.x], b[threadIdx.x]);
}
"""


class Raw:
    """One device's primary context. All methods but `current` need it to be current."""

    def __init__(self, ordinal: int = 0) -> None:
        call(cu.cuInit, 0)
        self.device = call(cu.cuDeviceGet, ordinal)
        self.context = call(cu.cuDevicePrimaryCtxRetain, self.device)
        major, minor = (
            attribute(self.device, f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR")
        )
        self._image = compiler.cubin(compiler.Source("raw", _KERNELS), 10 * major + minor)

    @contextmanager
    def current(self) -> Iterator[None]:
        call(cu.cuCtxPushCurrent, self.context)
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()

    def load(self, name: str) -> Handle:
        """Return a kernel from a module of its own, so that each call really loads code."""
        module = call(cu.cuModuleLoadData, self._image)
        function = call(cu.cuModuleGetFunction, module, name.encode())
        call(cu.cuFuncLoad, function)
        return function


def _parameters(words: tuple[int, ...]) -> object:
    return (tuple(map(int, words)), (ctypes.c_uint64,) * len(words)) if words else 0


def launch(function: Handle, stream: Handle, *words: int, threads: int = 1) -> None:
    call(cu.cuLaunchKernel, function, 1, 1, 1, threads, 1, 1, 0, stream, _parameters(words), 0)


def add_kernel(graph: Handle, after: list[Handle], function: Handle, *words: int) -> Handle:
    node = cu.CUDA_KERNEL_NODE_PARAMS()
    node.func, node.kernelParams = function, _parameters(words)
    node.gridDimX = node.gridDimY = node.gridDimZ = 1
    node.blockDimX = node.blockDimY = node.blockDimZ = 1
    return call(cu.cuGraphAddKernelNode, graph, after, len(after), node)


def new_stream() -> Handle:
    return call(cu.cuStreamCreate, int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))


def record(stream: Handle, flags: int = 0) -> Handle:
    event = call(cu.cuEventCreate, flags)
    call(cu.cuEventRecord, event, stream)
    return event


def pinned(count: int, dtype: str = "int64") -> np.ndarray:
    """Return zeros that the host and every device reach at one address. They are never freed."""
    nbytes = count * np.dtype(dtype).itemsize
    flags = cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP
    address = int(call(cu.cuMemHostAlloc, nbytes, flags))
    array = np.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype)
    array.fill(0)
    return array


class Spinner:
    """A kernel that runs until the host releases it."""

    def __init__(self, raw: Raw) -> None:
        self._function = raw.load("spin")
        self._flags = pinned(2)

    def start(self, stream: Handle) -> None:
        self._flags.fill(0)
        launch(self._function, stream, self._flags.ctypes.data)

    def add_to(self, graph: Handle) -> Handle:
        return add_kernel(graph, [], self._function, self._flags.ctypes.data)

    def running(self) -> bool:
        return bool(self._flags[1])

    def release(self) -> None:
        self._flags[0] = 1
