"""What the CUDA rows are measured against: PyTorch, CuPy and the bare driver."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Self

import numpy as np

from streamrt.backends.cuda.driver import call, cu
from tools.gpucheck import raw

A, B = np.random.default_rng(0).normal(size=(2, 256)).astype("float32")
"""The operands of a small launch."""


@dataclass(frozen=True)
class Library:
    """An array library on the GPU. Each has `maximum` and `add` with `out=`, and `.item()`."""

    module: ModuleType
    upload: Callable[[np.ndarray], object]
    download: Callable[[object], np.ndarray]
    synchronize: Callable[[], object]
    copy: Callable[[object, object], object]
    minmax: Callable[[object], Sequence[object]]
    upload_into: Callable[[object, np.ndarray], object]
    download_into: Callable[[object, np.ndarray], object]
    record: Callable[[], Callable[[], object]]
    """Records an event, and returns the function that waits for it."""

    def tried(self) -> Self:
        """Run a kernel, so that a broken installation costs only its own figures."""
        self.download(self.module.maximum(self.upload(A), self.upload(B)))
        return self


def pytorch() -> Library:
    torch = importlib.import_module("torch")
    if not torch.cuda.is_available():
        raise RuntimeError("it sees no GPU")
    event = torch.cuda.Event()

    def record() -> Callable[[], object]:
        event.record()
        return event.synchronize

    return Library(
        torch,
        upload=lambda array: torch.from_numpy(array).cuda(),
        download=lambda x: x.cpu().numpy(),
        synchronize=torch.cuda.synchronize,
        copy=lambda out, x: out.copy_(x),
        minmax=lambda x: tuple(torch.aminmax(x)),
        upload_into=lambda x, array: x.copy_(torch.from_numpy(array)),
        download_into=lambda x, array: torch.from_numpy(array).copy_(x),
        record=record,
    )


def cupy() -> Library:
    cp = importlib.import_module("cupy")
    event = cp.cuda.Event(disable_timing=True)

    def record() -> Callable[[], object]:
        event.record()
        return event.synchronize

    return Library(
        cp,
        upload=cp.asarray,
        download=cp.asnumpy,
        synchronize=cp.cuda.runtime.deviceSynchronize,
        copy=cp.copyto,
        minmax=lambda x: (x.min(), x.max()),
        upload_into=lambda x, array: x.set(array),
        download_into=lambda x, array: x.get(out=array),
        record=record,
    )


class Driver:
    """The least that Python can do: cuda-bindings, on a stream of its own."""

    def __init__(self) -> None:
        context = raw.Raw()
        self._context = context.context
        call(cu.cuCtxSetCurrent, self._context)  # as PyTorch and CuPy leave it
        self.stream = raw.new_stream()
        self._maximum = context.load("maximum")
        self._event = raw.record(self.stream, int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        self._operands = [self.upload(array) for array in (A, B, A)]
        self._words = np.array(self._operands, "uint64")
        self._pointers = self._words.ctypes.data + 8 * np.arange(3, dtype="uint64")
        self._parameters = self._pointers.ctypes.data

    def upload(self, array: np.ndarray) -> int:
        address = int(call(cu.cuMemAlloc, array.nbytes))
        self.copy(address, array.ctypes.data, array.nbytes)
        self.synchronize()
        return address

    def download(self, address: int, like: np.ndarray) -> np.ndarray:
        array = np.empty_like(like)
        self.copy(array.ctypes.data, address, array.nbytes)
        self.synchronize()
        return array

    def copy(self, target: int, source: int, nbytes: int) -> None:
        call(cu.cuMemcpyAsync, target, source, nbytes, self.stream)

    def synchronize(self) -> None:
        call(cu.cuStreamSynchronize, self.stream)

    def launch(self) -> None:
        cu.cuLaunchKernel(self._maximum, 1, 1, 1, A.size, 1, 1, 0, self.stream, self._parameters, 0)

    def launched(self) -> np.ndarray:
        return self.download(self._operands[-1], A)

    def record(self) -> Callable[[], object]:
        cu.cuEventRecord(self._event, self.stream)
        return self._wait

    def _wait(self) -> None:
        cu.cuCtxSetCurrent(self._context)  # This is a helper thread, which has none.
        call(cu.cuEventSynchronize, self._event)
