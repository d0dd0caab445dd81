"""What `launch` returns."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Generic, TypeVar, cast, final

from streamrt._control.execute.compound import Compound
from streamrt._model.errors import CaptureError, LoopLimitError
from streamrt._runtime import ambient, submit, waiting
from streamrt._runtime.device import Device
from streamrt._runtime.job import Job
from streamrt._runtime.signals import lock
from streamrt._runtime.stream import Stream

T = TypeVar("T")

on_loop_launch: "ContextVar[Callable[[Handle[Any]], None] | None]" = ContextVar(
    "streamrt loop launch", default=None
)
"""Is told of each launch that holds a loop, so that a pipeline can stop a cancelled item's."""


@final
class Handle(Generic[T]):
    """One launch of a net, a loop or a branch. Dropping it does not stop the work."""

    def __init__(self, job: Job | None, command: Compound) -> None:
        self._launched = job
        self._cancelled = False
        self._is_loop = command.is_loop
        self._stop_may_spoil = command.stop_may_spoil

    @property
    def _job(self) -> Job:
        if self._launched is None:
            raise CaptureError("this launch was captured; use the handle of the net around it")
        return self._launched

    async def wait(self) -> T:
        """Wait for the launch, and raise if it failed. For a loop, return the number of rounds.

        Cancelling this wait does not stop the work.
        """
        ambient.refuse_in_capture("await")
        job = self._job
        if failure := await waiting.job_finished(job):
            error = failure.receive()
            if isinstance(failure.cause, LoopLimitError) and failure.origin == job.stamp.position:
                raise LoopLimitError(str(failure.cause))
            raise error
        return cast("T", job.result)

    def stop(self) -> None:
        """End a loop after its current round. Of a net or a branch, abandon what is left."""
        with lock:
            if self._is_loop:
                self._job.stopping.fire()
            else:
                self._job.abandon()

    def _cancel(self) -> None:
        """Stop for a cancelled task, which thereby knows that the work may be cut short."""
        with lock:
            self._cancelled = True
            self.stop()
            self._job.cancel()  # which abandons no loop that is stopping in good order


def start(command: Compound, devices: Sequence[Device], stream: Stream | None) -> Handle[T]:
    """Launch on a stream of one of `devices`: by default, the current stream of the first."""
    device = devices[0]
    if stream is not None and ambient.line_of(stream).device in devices:
        device = stream.device
    job = submit.send(ambient.target_for(device, stream), command)
    handle: Handle[T] = Handle(job, command)
    if job and command.endless and (tell := on_loop_launch.get()):
        tell(handle)
    return handle
