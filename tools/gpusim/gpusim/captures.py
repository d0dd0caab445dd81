"""Stream captures, as far as another library's can be broken by the client under test."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

from gpusim.errors import CudaError, Status
from gpusim.machine import Resource, thread

GLOBAL, THREAD_LOCAL, RELAXED = range(3)

# NVIDIA gives no list of the calls that are "potentially unsafe". These are known or likely to be.
UNSAFE = {
    *("cuEventQuery", "cuEventSynchronize", "cuStreamQuery", "cuStreamSynchronize"),
    *("cuMemAlloc", "cuMemFree", "cuMemAllocHost", "cuMemHostAlloc", "cuMemFreeHost"),
    *("cuMemAllocAsync", "cuMemAllocFromPoolAsync", "cuMemFreeAsync", "cuMemPoolCreate"),
    *("cuMemPoolGetAttribute", "cuMemPoolSetAttribute", "cuMemPoolSetAccess", "cuMemPoolTrimTo"),
}


@dataclass
class Capture:
    mode: int
    thread: int
    launches: list[Any] = field(default_factory=list)
    invalidated: bool = False

    def invalidate(self, reason: str) -> NoReturn:
        self.invalidated = True
        raise CudaError(Status.STREAM_CAPTURE_UNSUPPORTED, f"{reason}, which invalidates it")


captures: dict[Resource, Capture] = {}  # By stream.


def check_unsafe_call() -> None:
    for capture in captures.values():
        if capture.thread == thread.identity:
            prohibited = RELAXED not in (capture.mode, thread.capture_mode)
        else:
            prohibited = capture.mode == thread.capture_mode == GLOBAL
        if prohibited:
            capture.invalidate("the thread's capture mode prohibits this call during a capture")
