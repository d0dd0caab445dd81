"""Loading users' kernels, whose compiles may take any time, without holding up other work."""

from collections.abc import Awaitable, Callable
from functools import partial

from streamrt._model.specs import Source
from streamrt._runtime.device import Device
from streamrt._runtime.plan import Plan
from streamrt._runtime.signals import Errand, Signal, lock
from streamrt._support.threads import Workers

_loaders = Workers("kernel", 4)
"""Not the `compilers`, which operators, graphs and `prepare` need."""

_under_way: dict[tuple[object, ...], Signal] = {}


async def load(device: Device, spec: Source, wait: Callable[[Signal], Awaitable[None]]) -> object:
    """Return a kernel of an open device. All who wait for one function share one thread."""
    processor, key = device._processor, (device, spec.text, spec.name, spec.parameters)
    while True:
        errand = None
        with lock:
            device._check()
            if kernel := processor.find(spec):
                return kernel
            ended = _under_way.get(key)
            if not ended or ended.fired:
                ended = errand = _under_way[key] = Errand(_loaders, partial(processor.load, spec))
                errand.subscribe(partial(_under_way.pop, key))
        await wait(ended)
        if errand:
            return errand.result()


class KernelPlan(Plan):
    """The plan of a user's kernel."""

    __slots__ = ()
    spec: Source

    async def loaded(self) -> object:
        """From a backlog job, return the kernel."""
        if self.kernel is None:
            self.kernel = await load(self.device, self.spec, lambda signal: signal)
        return self.kernel
