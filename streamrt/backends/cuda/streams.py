"""The driver's streams, and the hardware queues that they share."""

import os

from streamrt.backends.cuda import driver
from streamrt.backends.cuda.driver import Handle, call, cu

_MOST_HARDWARE_QUEUES = 32


def ask_for_hardware_queues() -> None:
    """Have the driver use all the hardware queues that it can, unless the choice has been made.

    Streams that share one can hold each other up, and by default there are only eight.
    """
    if cu.cuDeviceGetCount()[0] == driver.NOT_INITIALIZED:
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", str(_MOST_HARDWARE_QUEUES))


def create_stream(priority: int = 0) -> Handle:
    """Make a stream in the current context that has no ties to the legacy default stream."""
    flags = int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
    return call(cu.cuStreamCreateWithPriority, flags, priority)


class Streams:
    """The streams of one device's queues. Call its methods with the context current.

    A stream whose handle was given out is never destroyed, because nothing tells when the other
    library is done with it. PyTorch, for one, records on it when it frees a pinned tensor. Such
    streams serve later queues, so there are never more than were once open together.
    """

    def __init__(self) -> None:
        self._exposed: set[int] = set()
        self._spare: dict[int, list[Handle]] = {}

    def take(self, priority: int) -> Handle:
        """Return a stream that no queue has."""
        status, least, greatest = cu.cuCtxGetStreamPriorityRange()
        if status:
            raise driver.error_for(cu.cuCtxGetStreamPriorityRange, status)
        priority = max(greatest, min(priority, least))
        try:
            return self._spare[priority].pop()
        except LookupError:
            return create_stream(priority)

    def expose(self, stream: Handle) -> int:
        """Return a stream's handle, for another library to keep. Makes no driver call."""
        self._exposed.add(int(stream))
        return int(stream)

    def give_back(self, stream: Handle) -> None:
        """Take back a stream whose queue has ended."""
        if int(stream) in self._exposed:
            self._spare.setdefault(call(cu.cuStreamGetPriority, stream), []).append(stream)
        else:
            call(cu.cuStreamDestroy, stream)
