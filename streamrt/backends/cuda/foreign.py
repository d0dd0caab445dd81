"""Other libraries' streams and events."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from streamrt._model.errors import DeviceLostError, StreamrtError
from streamrt._support.threads import Workers, chores
from streamrt.backends.cuda import driver
from streamrt.backends.cuda.driver import DriverError, Handle, call, cu
from streamrt.backends.cuda.modules import Kernel
from streamrt.backends.cuda.queue import CudaQueue
from streamrt.backends.protocol import Callback

if TYPE_CHECKING:
    from streamrt.backends.cuda.processor import CudaProcessor

LEGACY, PER_THREAD = 1, 2

_RETRY = 0.1


def ordinal_of(stream: int) -> int:
    """Return the device of a stream that is not a default one."""
    try:
        return int(call(cu.cuStreamGetDevice, stream))
    except DriverError as error:
        raise ValueError(f"{stream:#x} is not a live CUDA stream ({error})") from None


def current_ordinal() -> int | None:
    """Return the device of this thread's context, if it has one."""
    return int(call(cu.cuCtxGetDevice)) if int(call(cu.cuCtxGetCurrent)) else None


def _check_context(processor: "CudaProcessor", stream: int) -> None:
    if int(call(cu.cuStreamGetCtx, stream)) != int(processor.context.handle):
        raise ValueError("the stream is not in its device's primary context, as ours are")


class _Watch:
    """One wait, which the poller takes for a queue with a single ticket."""

    def __init__(self, processor: "CudaProcessor") -> None:
        self._processor = processor
        self._over = False
        self._cancelled = False
        self._error: Exception | None = None

    def _pending(self) -> bool:
        """Ask the driver, from inside `Context.attempt`."""
        raise NotImplementedError

    def _release(self) -> None:
        """Let go of what the wait held, from inside `Context.attempt`."""

    def start(self, callback: Callback) -> None:
        self._processor.poller.watch(self, 1, callback)

    def look(self, ticket: int, /) -> bool:
        context = self._processor.context
        return context.family.lost or bool(context.attempt(self._look))

    def _look(self) -> int:
        try:
            self._over = self._cancelled or not self._pending()
        except DeviceLostError:
            raise
        except Exception as error:  # The fault is the other library's, and spares the device.
            self._over, self._error = True, error
        if self._over:
            self._release()
        return 1

    def completed(self) -> int:
        return int(self._over)

    def cancel(self) -> None:
        self._cancelled = True

    def result(self) -> bool:
        if self._error:
            raise self._error
        return True


def _is_pending(event: Handle) -> bool:
    (status,) = cu.cuEventQuery(event)
    if status and status != driver.NOT_READY:
        raise driver.error_for(cu.cuEventQuery, status)
    return bool(status)


class EventWatch(_Watch):
    """A wait for a foreign event. Its handle is read afresh for each look, in case it closes."""

    def __init__(self, processor: "CudaProcessor", event: Callable[[], int]) -> None:
        super().__init__(processor)
        self._event = event

    def _pending(self) -> bool:
        if not (handle := self._event()):
            raise ValueError("the event was closed during the wait; keep it until the wait ends")
        return _is_pending(handle)


class StreamWatch(_Watch):
    """A wait for the work so far on a foreign stream.

    If the driver is busy, nothing is recorded: the wait ends with False when it is free again.
    """

    def __init__(self, processor: "CudaProcessor", stream: int) -> None:
        super().__init__(processor)
        self._event: Handle | None = None
        self.recorded = bool(processor.context.attempt(self._record, stream))

    def _record(self, stream: int) -> int:
        _check_context(self._processor, stream)
        if call(cu.cuStreamIsCapturing, stream):
            raise ValueError("the stream is capturing a graph, so nothing runs; wait afterwards")
        self._event = self._processor.events.record(stream, timed=False)
        return 1

    def _pending(self) -> bool:
        return self._event is not None and _is_pending(self._event)

    def _release(self) -> None:
        if self._event is not None:
            self._processor.events.retire(self._event, None)
            self._event = None

    def result(self) -> bool:
        """Return whether the work was seen to finish."""
        return super().result() and self.recorded


class Consumers:
    """Tells when the work that a DLPack consumer has enqueued so far is over.

    Only the legacy stream can be asked. Any other may have been destroyed by now with its work
    still running, or belong to another thread, so for those the whole context is waited for.
    """

    def __init__(self, processor: "CudaProcessor") -> None:
        self._processor = processor
        self._worker = Workers("consumers", 1)
        self._lock = threading.Lock()
        self._waiting: list[Callback] = []

    def after(self, stream: int, callback: Callback) -> None:
        """Call back once."""
        if stream == LEGACY:
            with suppress(ValueError, StreamrtError):
                if (watch := StreamWatch(self._processor, stream)).recorded:
                    watch.start(callback)
                    return
        with self._lock:
            self._waiting.append(callback)
            if len(self._waiting) == 1:
                self._worker.submit(self._synchronize)

    def _synchronize(self) -> None:
        with self._lock:
            callbacks, self._waiting = self._waiting, []
        try:
            with self._processor.context.current():
                call(cu.cuCtxSynchronize)
        except DriverError:
            # Somebody is capturing a graph. Without an answer, the memory has to stay.
            time.sleep(_RETRY)
            for callback in callbacks:
                self.after(0, callback)
        except StreamrtError:
            pass  # The device is lost or the interpreter is exiting: nothing is reused any more.
        else:
            for callback in callbacks:
                callback()


class WrappedQueue(CudaQueue):
    """A queue on a stream that somebody else owns, and may add work to at any time.

    So each ticket gets its event at once, and `record` always takes a new one.
    """

    def __init__(self, processor: "CudaProcessor", stream: int, owner: object) -> None:
        if stream == PER_THREAD:
            raise ValueError(
                "the per-thread default stream is a different stream on each thread, and "
                "streamrt submits from several; wrap a stream that was created"
            )
        with processor.context.current():
            _check_context(processor, stream)
        super().__init__(processor, 0)
        self._stream = cu.CUstream(stream)
        self._owner = owner

    def _launch(self, kernel: Kernel, words: Sequence[int]) -> int:
        return super()._launch(kernel, words) and self._mark()

    def _submit(self, lengthy: bool, function: Callable[..., Any], arguments: Sequence[Any]) -> int:
        return super()._submit(lengthy, function, arguments) and self._mark()

    def _wait_for(self, other: CudaQueue, ticket: int) -> int:
        return super()._wait_for(other, ticket) and self._mark()

    def record(self) -> int:
        """Return a ticket for all work so far, the owner's included."""
        return self.fence()

    def idle(self) -> bool:
        """Ask whether all work so far is done, the owner's included."""
        return bool(self._attempt(self._idle))

    def _idle(self) -> int:
        mode = driver.allow_calls_during_capture()
        (status,) = cu.cuStreamQuery(self._stream)
        cu.cuThreadExchangeStreamCaptureMode(mode)
        if status and status != driver.NOT_READY:
            raise driver.error_for(cu.cuStreamQuery, status)
        return not status

    def destroy(self) -> None:
        """Let go of the stream without touching it, since its owner may destroy it at once."""
        if self._scratch:
            chores.submit(partial(self._processor.pool.free, self._scratch))
        self._scratch = self._scratch_size = 0
        self._stream = self._owner = None
