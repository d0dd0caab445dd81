"""Primary contexts: who may call the driver when, and what a fatal fault does to all of them."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVarTuple

from streamrt._model.errors import DeviceLostError, StreamrtError
from streamrt._support import log
from streamrt.backends.cuda import driver
from streamrt.backends.cuda.driver import Handle, call, cu

_Arguments = TypeVarTuple("_Arguments")

_PATIENCE = 0.005
"""Seconds to wait for another thread's quick call before taking it to be stuck in the driver."""

_get_current = cu.cuCtxGetCurrent
_set_current = cu.cuCtxSetCurrent


class Contexts:
    """The contexts of all opened devices. A sticky error is the whole process's, so they share it.

    A `fault` is first only noted, and submitting answers "try later". The poller then announces
    it, from when on the devices are `lost` and submitting raises.
    """

    def __init__(self) -> None:
        self.fault: Exception | None = None
        self.lost = False
        self.on_fault: Callable[[], object] = lambda: None
        self.forked = False
        self._opened: list[tuple[Context, Callable[[Exception], object]]] = []
        self._idle = threading.Condition()
        self._busy: list[bool] = []  # for each slow call under way, whether it is a compile
        self._exiting = False
        os.register_at_fork(after_in_child=self._disown)

    def _disown(self) -> None:
        self.forked = True
        self.fault = StreamrtError(
            "a forked process cannot use CUDA once its parent has, even if only to look a GPU up; "
            "choose devices after the fork, or start the process with the 'spawn' method"
        )

    def open(self, device: Handle, on_lost: Callable[[Exception], object]) -> "Context":
        """Retain a device's primary context, for the life of the process. Blocks."""
        with self.busy(), self.exclusive():
            context = Context(self, call(cu.cuDevicePrimaryCtxRetain, device))
        self._opened.append((context, on_lost))
        return context

    def note(self, fault: Exception) -> None:
        """Note a fatal fault. The caller may hold any lock."""
        if self.fault is None:
            self.fault = fault
            self.on_fault()

    def announce(self) -> None:
        """Tell every device's owner of the fault. The caller holds no lock."""
        for _, on_lost in self._opened:
            try:
                on_lost(self.refusal())
            except Exception as error:
                log.warning("the handler for a lost device raised", exc_info=error)
        self.lost = True

    @property
    def finished(self) -> bool:
        """Whether the driver is out of use for good, so that nothing needs releasing."""
        return self._exiting or self.fault is not None

    def refusal(self) -> StreamrtError:
        """Return a new exception for the fault, so that threads share no traceback."""
        return (StreamrtError if self.forked else DeviceLostError)(str(self.fault))

    @contextmanager
    def busy(self, *, compiling: bool = False) -> Iterator[None]:
        """Mark a slow call into NVIDIA's libraries, which must not be unloaded under it at exit."""
        if self.fault:
            raise self.refusal()
        with self._idle:
            if self._exiting:
                raise StreamrtError("CUDA is shut down, because the interpreter is exiting")
            self._busy.append(compiling)
        try:
            yield
        except DeviceLostError as error:
            self.note(error)
            raise
        finally:
            with self._idle:
                self._busy.remove(compiling)
                self._idle.notify_all()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Turn quick calls away on every device, around a call that may lock them all."""
        with ExitStack() as stack:
            for context, _ in self._opened:
                stack.enter_context(context.exclusive())
            yield

    def close(self, timeout: float, compile_timeout: float) -> None:
        """Refuse new slow calls, and give those under way some time to end."""
        with self._idle:
            self._exiting = True
            self._idle.wait_for(lambda: not self._busy, timeout)
            self._idle.wait_for(lambda: not any(self._busy), compile_timeout)


class Context:
    """One device's primary context, with a way in for quick calls and one for slow calls.

    Other libraries on the thread rely on its current context, so both ways leave it as it was.
    """

    def __init__(self, family: Contexts, handle: Handle) -> None:
        self.family = family
        self.handle = handle
        self._address = int(handle)
        self._lock = threading.RLock()
        self._exclusions: list[None] = []  # a counter that needs no lock
        self._stuck = False

    def attempt(self, action: Callable[[*_Arguments], int], *arguments: *_Arguments) -> int:
        """Run quick driver calls, one thread at a time, or return 0 if they might block now."""
        family = self.family
        if family.fault:
            if family.lost or family.forked:
                raise family.refusal()
            return 0
        lock = self._lock
        # The lock is taken inside the `try`, or Ctrl-C could come between the two and strand it.
        try:
            if not (lock.acquire(False) or self._wait_for_lock()) or self._exclusions:
                return 0
            self._stuck = False
            status, previous = _get_current()
            if status:
                raise driver.error_for(_get_current, status)
            if int(previous) == self._address:
                return action(*arguments)
            try:
                if status := _set_current(self.handle)[0]:
                    raise driver.error_for(_set_current, status)
                return action(*arguments)
            finally:
                _set_current(previous)
        except DeviceLostError as error:
            family.note(error)
            return 0
        finally:
            try:  # noqa: SIM105 (a call to `suppress` could be interrupted too)
                lock.release()
            except RuntimeError:
                pass

    def _wait_for_lock(self) -> bool:
        # Another library's module load can hold a thread in the driver, and we get no warning.
        self._stuck = self._stuck or not self._lock.acquire(timeout=_PATIENCE)
        return not self._stuck

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make the context current for calls that may block this thread."""
        with self.family.busy(), ExitStack() as stack:
            previous = call(_get_current)
            if int(previous) != self._address:
                stack.callback(_set_current, previous)
                call(_set_current, self.handle)
            mode = driver.allow_calls_during_capture()
            stack.callback(cu.cuThreadExchangeStreamCaptureMode, mode)
            yield

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Turn quick calls away, around a call that holds the driver's lock on the context."""
        self._exclusions.append(None)
        try:
            with self._lock:
                pass  # Whoever was let in has now left.
            yield
        finally:
            self._exclusions.pop()
