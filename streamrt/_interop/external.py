"""Foreign work on our streams, and our work on foreign streams."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar

from streamrt._interop import handles, keeping, shared
from streamrt._interop.backend import fence, handle_of, processor_of
from streamrt._model.site import Site, describe
from streamrt._ops import checks
from streamrt._runtime import ambient, loops, ordering, waiting
from streamrt._runtime.command import Command
from streamrt._runtime.device import Device
from streamrt._runtime.failure import Failure
from streamrt._runtime.job import Job
from streamrt._runtime.line import Line, Ordering, Stamp
from streamrt._runtime.regions import Region
from streamrt._runtime.signals import Signal, lock
from streamrt._runtime.stains import spoil, spoiler
from streamrt._runtime.stream import Stream
from streamrt._runtime.submit import enqueue
from streamrt._runtime.tensor import Tensor


class Foreign(Command):
    """Work that another library does in a stream's order. Its `inputs` have to hold results.

    It is always awaited, and its caller hears if it never started. So it spoils only what it
    may have written part of, and since it may write any part, it mends nothing.
    """

    def __init__(
        self, name: str, site: Site, reads: Sequence[Region], writes: Sequence[Region]
    ) -> None:
        super().__init__(name, site, reads, writes)
        self.inputs = reads
        self.withdrawn = Signal()
        """Fires when the caller is done with the command, or has stopped waiting for it."""

    async def attempt(self, job: Job) -> Failure | None:
        """Run the work, unless nobody wants it any more or an input is spoiled."""
        if self.withdrawn.fired:
            return None
        return spoiler(*self.inputs) or await self.guarded(job)

    async def perform(self, job: Job) -> None:
        """Lend the queue. On the CPU, where foreign work runs at once, that takes a drain."""
        await fence(job.line)  # It also keeps a wait for earlier work from taking this in.
        keeping.note_foreign_work(job.stamp)
        try:
            await self.work(job)
        finally:
            await fence(job.line)

    async def work(self, job: Job) -> None:
        """Wait until the other library has enqueued all of its work."""
        raise NotImplementedError


class External(Foreign):
    """The body of an `async with stream.external()`."""

    endless = True

    def __init__(self, site: Site, reads: Sequence[Region], writes: Sequence[Region]) -> None:
        super().__init__("external", site, reads, writes)
        self.entered = Signal()
        self.wrapped = False
        """Whether the stream is another library's, which may use it outside blocks too."""

    async def work(self, job: Job) -> None:
        """Stand still until the block is left."""
        self.entered.fire()
        await self.withdrawn


_blocks: ContextVar[tuple[tuple[Stamp, External], ...]] = ContextVar("external", default=())


def _open_blocks() -> list[tuple[Stamp, External]]:
    """Return the blocks that this task is inside. A child task may outlive one."""
    return [(stamp, block) for stamp, block in _blocks.get() if not block.withdrawn.fired]


def holding(line: Line) -> bool:
    """Whether this task is inside `external()` on a line."""
    return any(stamp.line is line for stamp, _ in _open_blocks())


@asynccontextmanager
async def external(
    stream: Stream, tensors: Sequence[Tensor], reads: Sequence[Tensor] | None, site: Site
) -> AsyncIterator[Stream]:
    """Do the work of `Stream.external`."""
    ambient.refuse_in_capture("external()")
    line = ambient.line_of(stream)
    await loops.running().raise_if_cancelled()
    with lock:
        if tensors or reads is not None:
            written = _regions(line, tensors)
            touched = [*written, *_regions(line, [reads] if isinstance(reads, Tensor) else reads)]
            command = External(site, touched, [r for r in written if r.layout.writable])
        else:
            # Only a guess, so it orders work but carries no failure, in or out.
            guessed = shared.within_reach(line)
            command = External(site, list(guessed), [r for r in guessed if r.layout.writable])
            command.inputs = written = []
        command.wrapped = stream._wrapped
        job = enqueue(line, command)
        line.settled(job.stamp).subscribe(command.entered.fire)
    try:
        await waiting.park(command.entered)
        line.device._check()
        if job.failure:
            raise job.failure.receive()
        _blocks.set((*_open_blocks(), (job.stamp, command)))
        line.screen = _refuse_own_work
        try:
            yield stream
        except BaseException as error:
            failure = Failure(command.name, site, f"was left by {type(error).__name__}")
            with lock:
                spoil([region for region in written if region.layout.writable], failure)
            raise
        finally:
            line.screen = None
    finally:
        command.withdrawn.fire()
        _blocks.set(tuple(_open_blocks()))


def _regions(line: Line, tensors: Sequence[Tensor] | None) -> list[Region]:
    regions = [checks.tensor("external", "each argument", x)._region for x in tensors or ()]
    for region in regions:
        if region.device is not line.device:
            raise ValueError(
                f"external: a tensor is on {region.device}, but the stream is on {line.device}; "
                "move it with .to()"
            )
    return regions


def _refuse_own_work(line: Line, name: str, site: Site) -> None:
    """Raise if a command comes from inside the block that is open on its line.

    Other tasks' commands just wait for the block. The block's own would too, and so fall behind
    foreign work that comes after them in the source.
    """
    if holding(line):
        raise ValueError(
            f"{name} at {describe(site)} is inside external() on stream {line.name!r}, which "
            "takes only foreign work until the block ends; move it after the block"
        )


def refuse_stream_wait(line: Line) -> None:
    """Raise if waiting for a line would mean waiting for a block that this task is inside."""
    if _blocks.get() and holding(line):
        raise ValueError(
            f"stream {line.name!r} cannot finish inside its own external(); wait after the block"
        )


def refuse_tensor_wait(region: Region) -> None:
    """Raise if waiting for a region would mean waiting for a block that this task is inside."""
    for stamp, _ in _blocks.get() and _open_blocks():
        with lock:
            writers = ordering.writers(region)
        if any(w.line is stamp.line and w.position >= stamp.position for w in writers):
            raise ValueError(
                "the external() block around this wait may write the tensor; "
                "wait after the block, or list the tensor under reads="
            )


def covers(region: Region, consumer: int | None) -> bool:
    """Whether an open block of this task has put a region's writers before a consumer's stream."""
    for stamp, block in _open_blocks():
        listed = (each for each in block.reads if each.device is region.device)
        if consumer == handle_of(stamp.line) and any(each.covers(region) for each in listed):
            return spoiler(region) is None
    return False


def lends(device: Device, consumer: int | None) -> bool:
    """Whether a consumer's stream is one of our own, and lent by a block of this task."""
    lines = (stamp.line for stamp, block in _open_blocks() if not block.wrapped)
    return consumer is not None and any(
        line.device is device and handle_of(line) == consumer for line in lines
    )


def handle(line: Line) -> int:
    """Do the work of `Stream.__cuda_stream__`."""
    if (found := handle_of(line)) is None:
        raise TypeError(f"stream {line.name!r} is on {line.device}, so it has no CUDA handle")
    if not holding(line):
        raise ValueError(
            f"work put on stream {line.name!r} by its handle could overtake commands that are "
            "still waiting to be submitted; take the handle inside `async with stream.external():`"
        )
    return found


def wrap(foreign: object, name: str, mode: Ordering) -> Line:
    """Do the work of `Stream.wrap`."""
    found = handles.stream(foreign)
    if found is None:
        raise TypeError(
            f"wrap takes a PyTorch, CuPy or cuda.core stream on a GPU, not {type(foreign).__name__}"
        )
    device = found.device._open()
    queue = processor_of(device).wrap_queue(found.handle, foreign)
    with lock:
        return Line(device, queue, name, mode)
