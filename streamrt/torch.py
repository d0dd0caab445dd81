"""PyTorch modules and functions as steps of a stream. Needs the `torch` extra."""

import atexit
import contextvars
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

try:
    import torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "streamrt.torch needs PyTorch; run: pip install 'streamrt[torch]'", name="torch"
    ) from error
from torch.utils import _pytree as pytree
from torch.utils.dlpack import from_dlpack

from streamrt._interop import imports
from streamrt._interop.backend import handle_of, processor_of
from streamrt._interop.exports import Export
from streamrt._interop.external import Foreign
from streamrt._interop.releasing import releaser
from streamrt._model.site import Site, caller
from streamrt._ops.elementwise import copy
from streamrt._runtime import ambient, loops, waiting
from streamrt._runtime.callers import callers
from streamrt._runtime.device import Device
from streamrt._runtime.failure import Failure
from streamrt._runtime.job import Job
from streamrt._runtime.line import Stamp
from streamrt._runtime.regions import Region
from streamrt._runtime.signals import lock, offload
from streamrt._runtime.stains import spoil
from streamrt._runtime.submit import enqueue
from streamrt._runtime.tensor import Tensor
from streamrt.backends.protocol import LEGACY_STREAM, UNKNOWN_STREAM

__all__ = ["call"]

_GRACE = 10.0
"""Seconds that the exit waits for calls that are still running."""


async def call(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run `fn(*args, **kwargs)` on the current stream, without gradients, and return its result.

    Tensors become PyTorch tensors on the way in and come back as ours, also inside tuples, lists
    and dicts, and without copies. The function runs on a helper thread, so it may synchronise.
    On a GPU this returns once the function has enqueued its work.
    """
    ambient.refuse_in_capture("streamrt.torch.call()")
    site = caller()
    if not callable(fn) or inspect.iscoroutinefunction(fn):
        raise TypeError(f"call() runs a module or a plain function, not {fn!r}")
    leaves, structure = pytree.tree_flatten((args, kwargs))
    device = _device_of([leaf for leaf in leaves if isinstance(leaf, Tensor)])
    if not device._opened:
        await device.prepare()
    await loops.running().raise_if_cancelled()

    command = _TorchCall(site, device, fn, list(map(_presentable, leaves)), structure)
    line = ambient.current_stream(device)._line
    with lock:
        job = enqueue(line, command)
        line.finished(job.stamp).subscribe(partial(releaser.add, command.operands))
        settled = line.settled(job.stamp)
    try:
        await (waiting.park(settled) if device.type == "cuda" else waiting.job_finished(job))
    finally:
        command.withdrawn.fire()
    device._check()
    if job.failure:
        raise job.failure.receive()
    result = command.take_result()
    if device.type == "cuda":
        _announce(result, site, job.stamp)
    return result


def _device_of(tensors: list[Tensor]) -> Device:
    found = list(dict.fromkeys(x.device for x in tensors)) or [ambient.current_device()]
    device = found[0]
    if len(found) > 1:
        raise ValueError(f"the tensors are on both {device} and {found[1]}; move some with .to()")
    if device.type not in {"cpu", "cuda"}:
        raise ValueError(f"PyTorch cannot reach {device}; move the tensors with .to()")
    if device.type == "cuda" and not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        raise ValueError(
            f"this PyTorch was built without CUDA and cannot run on {device}; "
            "install a CUDA build, or use the device 'cpu'"
        )
    return device


def _presentable(leaf: object) -> object:
    """Copy a view that PyTorch cannot express: it has no negative strides and no read-only flag."""
    if isinstance(leaf, Tensor):
        layout = leaf._region.layout
        if layout.frozen or min(layout.strides, default=0) < 0:
            return copy(leaf)
    return leaf


def _announce(result: object, site: Site, stamp: Stamp) -> None:
    """Make whatever uses the results wait for the work that the call enqueued."""
    regions: dict[Device, list[Region]] = {}
    for leaf in pytree.tree_leaves(result):
        if isinstance(leaf, Tensor):
            regions.setdefault(leaf.device, []).append(leaf._region)
    for device, group in regions.items():
        imports.arrive(imports.side_line(device), site, group, [stamp])


class _TorchCall(Foreign):
    """One call. For ordering it writes all its tensors, since it may work in place."""

    def __init__(
        self,
        site: Site,
        device: Device,
        fn: Callable[..., Any],
        leaves: list[object],
        structure: pytree.TreeSpec,
    ) -> None:
        regions = [leaf._region for leaf in leaves if isinstance(leaf, Tensor)]
        super().__init__("torch.call", site, regions, [r for r in regions if r.layout.writable])
        self.operands: list[Any] = [fn, *leaves]
        """Kept until the device is done, or PyTorch's allocator might reuse their memory."""
        self._device = device
        self._structure = structure
        self._context = contextvars.copy_context()
        self._result: object = None
        self._error: BaseException | None = None
        self._changed: list[Region] = []
        self._origin = None
        if device.type == "cuda" and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            self._origin = torch.cuda.current_stream(device.index)

    def take_result(self) -> Any:
        """Return or raise what the function did."""
        try:
            if self._error:
                raise self._error
            return self._result
        finally:
            self._result = self._error = None

    async def work(self, job: Job) -> None:
        """Run the function. If it raises, spoil the tensors that it had begun to change."""
        await offload(callers, partial(self._context.run, self._run, job))
        if self._error:
            what = f"failed: {type(self._error).__name__}: {self._error}"
            spoil(self._changed, Failure(self.name, self.site, what))

    def _run(self, job: Job) -> None:
        job.check(self)  # It may have waited long for a thread.
        if self.withdrawn.fired:
            return
        exports: weakref.WeakSet[Export] = weakref.WeakSet()
        with _running, self._thread_state(job):
            try:
                self._result = self._invoke(exports)
            except BaseException as error:
                self._error = error
        if self._device.type == "cuda":
            for export in exports:  # The function kept these, and could use them on any stream.
                export.consumer = UNKNOWN_STREAM

    @contextmanager
    def _thread_state(self, job: Job) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            if handle := handle_of(job.line):
                index = self._device.index
                # The context comes first, or PyTorch would "restore" GPU 0, and so open it.
                stack.enter_context(processor_of(self._device).current())
                stack.enter_context(torch.cuda.device(index))
                stream = (
                    torch.cuda.default_stream(index)
                    if handle == LEGACY_STREAM
                    else torch.cuda.ExternalStream(handle, index)  # type: ignore[no-untyped-call]
                )
                if self._origin is not None and self._origin != stream:
                    stream.wait_stream(self._origin)  # It may still be loading the weights.
                stack.enter_context(torch.cuda.stream(stream))
            yield

    def _invoke(self, exports: "weakref.WeakSet[Export]") -> object:
        fn, *leaves = self.operands
        twins = {x: _to_torch(x, exports) for x in leaves if isinstance(x, Tensor)}
        converted = [twins[leaf] if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        args, kwargs = pytree.tree_unflatten(converted, self._structure)
        try:
            return pytree.tree_map_only(torch.Tensor, self._from_torch, fn(*args, **kwargs))
        finally:
            self._changed = [x._region for x, twin in twins.items() if twin._version]

    def _from_torch(self, value: torch.Tensor) -> Tensor:
        value = value.detach().resolve_neg()
        device = imports.device_of(value)
        if device.type == "cpu":
            return imports.take(value, self._device if self._device.type == "cpu" else device, None)
        if device is self._device:
            return imports.take(value, device, UNKNOWN_STREAM)
        return imports.from_dlpack(value)


def _to_torch(tensor: Tensor, exports: "weakref.WeakSet[Export]") -> torch.Tensor:
    with lock:
        export = Export(tensor._region, None)  # The command itself covers what the call enqueues.
    exports.add(export)
    return from_dlpack(export.capsule(versioned=False, read_only=False))


class _Running:
    """Counts the calls under way, for the exit to wait for.

    The exiting interpreter kills a thread that asks for the GIL, which inside PyTorch aborts.
    """

    def __init__(self) -> None:
        self._idle = threading.Condition()
        self._count = 0
        self._closed = False

    def __enter__(self) -> None:
        with self._idle:
            self._idle.wait_for(lambda: not self._closed)
            self._count += 1

    def __exit__(self, *exc_info: object) -> None:
        with self._idle:
            self._count -= 1
            self._idle.notify_all()

    def close(self) -> None:
        with self._idle:
            self._closed = True
            self._idle.wait_for(lambda: not self._count, _GRACE)


_running = _Running()
atexit.register(_running.close)
