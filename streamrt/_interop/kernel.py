"""Users' own kernels: CUDA C++ on a GPU, and a NumPy function anywhere else."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Sequence
from itertools import combinations
from typing import final

from streamrt._interop.geometry import Dimensions, checked_geometry
from streamrt._interop.loading import KernelPlan, load
from streamrt._interop.signature import Entry, Signature
from streamrt._interop.stand_in import StandIn
from streamrt._model.dtypes import Scalar
from streamrt._model.includes import reads_files
from streamrt._model.site import caller
from streamrt._model.specs import Reading, Source
from streamrt._ops.elementwise import copy
from streamrt._runtime import ambient, submit, waiting
from streamrt._runtime.device import Device, DeviceLike
from streamrt._runtime.signals import FIRED
from streamrt._runtime.stream import Stream
from streamrt._runtime.tensor import Tensor

MAX_SOURCE = 16 << 20

_NAME = re.compile(r"(::)?[^\W\d]\w*(::[^\W\d]\w*)*\s*(<[^;{}#\n\r\\\"]*>)?")


@final
class Kernel:
    """A `__global__` function of `source`, called `name`, such as "scale" or "scale<float>".

    `signature` has an entry for each parameter: `In`, `Out` or `InOut` for a pointer, and a dtype
    for a scalar. On the CPU, `cpu` runs in its place, on NumPy views and NumPy scalars.
    """

    def __init__(
        self,
        source: str,
        name: str,
        signature: Sequence[Entry],
        cpu: Callable[..., object] | None = None,
    ) -> None:
        if not isinstance(source, str):
            raise TypeError(f"source must be CUDA C++ in a string, not {type(source).__name__}")
        if len(source) > MAX_SOURCE:
            raise ValueError(f"source is longer than {MAX_SOURCE:,} characters")
        if "\0" in source:
            raise ValueError("source holds a NUL character; was it read in the wrong encoding?")
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise ValueError(f"name must be a C++ name such as 'f' or 'f<float>', not {name!r}")
        if cpu is not None and (not callable(cpu) or inspect.iscoroutinefunction(cpu)):
            raise TypeError(f"cpu must be a plain function, not {cpu!r}")
        self._name = name
        self._cpu = cpu
        self._signature = Signature(name, signature)
        self._parameters = self._signature.parameters
        reading = Reading() if reads_files(source) else None
        self._spec = Source(source.removeprefix("\ufeff"), name, self._parameters, reading=reading)

    @property
    def name(self) -> str:
        """The name of the function."""
        return self._name

    async def compile(self, device: DeviceLike | None = None) -> None:
        """Compile and load the kernel off the event loop, so that no launch has to wait for it."""
        ambient.refuse_in_capture("compile()")
        device = await waiting.opened_device(device)
        await waiting.park(FIRED)
        if device.type == "cuda":
            await load(device, self._spec, waiting.park)
        else:
            self._stand_in(device)

    def _stand_in(self, device: Device) -> Callable[..., object]:
        if self._cpu is None:
            raise ValueError(
                f"{self._name} is CUDA C++ and cannot run on {device}; "
                "give the Kernel a cpu= function, or use a GPU"
            )
        return self._cpu

    def __call__(
        self,
        *args: Tensor | Scalar,
        grid: Dimensions,
        block: Dimensions,
        shared: int = 0,
        stream: Stream | None = None,
    ) -> None:
        """Enqueue a launch of `grid` blocks of `block` threads, with `shared` dynamic bytes."""
        name, site = self._name, caller()
        values = self._signature.bind(args)
        tensors = {at: x for at, x in enumerate(values) if isinstance(x, Tensor)}
        device = self._device_of(tensors, stream)
        # A grid worked out from the size of an empty tensor comes to 0, and CUDA would refuse it.
        least = 1 if all(x.size for x in tensors.values()) else 0
        geometry = checked_geometry(name, grid, block, shared, least)
        function = None if device.type == "cuda" else self._stand_in(device)
        target = ambient.target_for(device, stream)
        if 0 in geometry[0]:
            return
        for position, x in self._separated(tensors, stream).items():
            values[position] = tensors[position] = x

        if function:
            submit.send(target, StandIn(name, self._parameters, device, function, values, site))
            return
        key = (self, *geometry)
        if not (plan := device._plans.get(key)):
            grid, block, shared = geometry
            spec = dataclasses.replace(self._spec, grid=grid, block=block, shared=shared)
            plan = KernelPlan(name, device, spec).remember(key)
        words = [x._region.address if isinstance(x, Tensor) else x for x in values]
        access = [(self._parameters[at].access, x._region) for at, x in tensors.items()]
        reads = [region for kind, region in access if kind != "out"]
        writes = [region for kind, region in access if kind != "in"]
        submit.launch(target, plan, words, reads, writes, site)

    def _device_of(self, tensors: dict[int, Tensor], stream: Stream | None) -> Device:
        if not tensors:
            return ambient.line_of(stream).device
        lead, first = next(iter(tensors.items()))
        for position, x in tensors.items():
            if x.device is not first.device:
                raise ValueError(
                    f"{self._name}: argument {position} is on {x.device}, but argument {lead} "
                    f"is on {first.device}; move one with .to()"
                )
        return first.device

    def _separated(self, tensors: dict[int, Tensor], stream: Stream | None) -> dict[int, Tensor]:
        """Return copies of the inputs that overlap an output without being exactly that output."""
        written = {
            at: x._region for at, x in tensors.items() if self._parameters[at].access != "in"
        }
        for (i, a), (j, b) in combinations(written.items(), 2):
            if a.overlaps(b):
                raise ValueError(
                    f"{self._name}: arguments {i} and {j} overlap, and the kernel writes both; "
                    "give each its own memory"
                )
        return {
            at: copy(x, stream=stream)
            for at, x in tensors.items()
            if at not in written
            and any(x._region.overlaps(w) and not x._region.same(w) for w in written.values())
        }

    def __repr__(self) -> str:
        return f"<streamrt.Kernel {self._name}({self._signature})>"
