"""Users' own kernels: CUDA C++ on a GPU, and a NumPy function anywhere else."""

import inspect
import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import ClassVar, TypeAlias, final

import numpy as np
from numpy.typing import DTypeLike

from streamrt._model import dtypes
from streamrt._model.dtypes import DType, Scalar
from streamrt._model.layout import strided
from streamrt._model.site import Site, caller
from streamrt._model.specs import Parameter, Source
from streamrt._ops import checks
from streamrt._ops.elementwise import copy
from streamrt._runtime import ambient, submit, waiting
from streamrt._runtime import device as devices
from streamrt._runtime.call import Call
from streamrt._runtime.device import Device, DeviceLike
from streamrt._runtime.plan import Plan
from streamrt._runtime.signals import FIRED
from streamrt._runtime.stream import Stream
from streamrt._runtime.tensor import Tensor
from streamrt._support.threads import compilers

Dimensions: TypeAlias = int | Sequence[int]

MAX_PARAMETERS = 512
MAX_SOURCE = 16 << 20

# Every GPU that CUDA 13 supports has these limits.
_MAX_GRID = (2**31 - 1, 65_535, 65_535)
_MAX_BLOCK = (1024, 1024, 64)
_MAX_THREADS = 1024

_NAME = re.compile(r"(::)?[^\W\d]\w*(::[^\W\d]\w*)*\s*(<[^;{}#\n\r\\\"]*>)?")


@dataclass(frozen=True, init=False, repr=False)
class _Pointer:
    dtype: DType
    reads: ClassVar[bool] = True
    writes: ClassVar[bool] = True

    def __init__(self, dtype: DTypeLike) -> None:
        object.__setattr__(self, "dtype", _dtype(dtype))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dtype})"


@final
class In(_Pointer):
    """A pointer to a tensor that the kernel only reads."""

    writes = False


@final
class Out(_Pointer):
    """A pointer to a tensor of which the kernel writes every element, whatever it held before."""

    reads = False


@final
class InOut(_Pointer):
    """A pointer to a tensor that the kernel reads and writes, or writes only in part."""


def _dtype(spec: DTypeLike) -> DType:
    if spec is None:  # NumPy would take it for float64.
        raise TypeError("expected a dtype, not None")
    return dtypes.resolve(spec)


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
        signature: Sequence[In | Out | InOut | DTypeLike],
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
        if not isinstance(signature, list | tuple):
            raise TypeError("signature must be a list of In, Out, InOut and scalar dtypes")
        if len(signature) > MAX_PARAMETERS:
            raise ValueError(f"a kernel has at most {MAX_PARAMETERS} parameters")
        if cpu is not None and (not callable(cpu) or inspect.iscoroutinefunction(cpu)):
            raise TypeError(f"cpu must be a plain function, not {cpu!r}")
        self._text = source.removeprefix("\ufeff")
        self._name = name
        self._cpu = cpu
        self._signature = tuple(_entry(*pair) for pair in enumerate(signature))
        self._parameters = tuple(map(_parameter, self._signature))

    @property
    def name(self) -> str:
        """The name of the function."""
        return self._name

    async def compile(self, device: DeviceLike | None = None) -> None:
        """Compile and load the kernel off the event loop, so that no launch has to wait for it."""
        ambient.refuse_in_capture("compile()")
        device = ambient.current_device() if device is None else devices.device(device)
        if device.type == "cuda":
            await waiting.in_thread(compilers, partial(self._load, device))
        else:
            self._stand_in(device)
            await waiting.park(FIRED)

    def _load(self, device: Device) -> None:
        device._open()._processor.load(Source(self._text, self._name, self._parameters))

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
        if len(args) != len(self._signature):
            raise TypeError(
                f"{name} takes {len(self._signature)} arguments {list(self._signature)}, "
                f"not {len(args)}"
            )
        values = [self._checked(position, arg) for position, arg in enumerate(args)]
        tensors = {at: x for at, x in enumerate(values) if isinstance(x, Tensor)}
        device = self._device_of(tensors, stream)
        # A grid worked out from the size of an empty tensor comes to 0, and CUDA would refuse it.
        least = 1 if all(x.size for x in tensors.values()) else 0
        geometry = _geometry(name, grid, block, shared, least)
        function = None if device.type == "cuda" else self._stand_in(device)
        target = ambient.target_for(device, stream)
        if 0 in geometry[0]:
            return
        for position, x in self._separated(tensors, stream).items():
            values[position] = tensors[position] = x

        if function:
            submit.send(target, _StandIn(self, device, function, values, site))
            return
        key = (self, *geometry)
        if not (plan := device._plans.get(key)):
            spec = Source(self._text, name, self._parameters, *geometry)
            plan = Plan(name, device, spec).remember(key)
        words = [x._region.address if isinstance(x, Tensor) else x for x in values]
        access = [(self._parameters[at].access, x._region) for at, x in tensors.items()]
        reads = [region for kind, region in access if kind != "out"]
        writes = [region for kind, region in access if kind != "in"]
        submit.launch(target, plan, words, reads, writes, site)

    def _checked(self, position: int, arg: Tensor | Scalar) -> Tensor | int:
        """Return a tensor argument as it is, and a scalar as its word."""
        entry, where = self._signature[position], f"{self._name}: argument {position}"
        if not isinstance(entry, _Pointer):
            if not isinstance(arg, Scalar):
                raise TypeError(f"{where} must be a {entry} scalar, not {type(arg).__name__}")
            try:
                return checks.scalar_word(self._name, position, arg, entry)
            except (TypeError, ValueError):
                raise ValueError(f"{where} is {arg!r}, which {entry} cannot hold") from None
        x = checks.tensor(self._name, f"argument {position}", arg)
        layout = x._region.layout
        if layout.dtype is not entry.dtype:
            raise TypeError(
                f"{where} has dtype {layout.dtype}, but the signature says {entry}; "
                "convert it with streamrt.cast"
            )
        if not layout.contiguous:
            raise ValueError(
                f"{where} is not contiguous, and the kernel gets only its address; "
                "pass streamrt.copy(x)"
            )
        if entry.writes and layout.frozen:
            raise ValueError(f"{where} was imported read-only, but the signature says {entry}")
        return x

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
        return f"<streamrt.Kernel {self._name}({', '.join(map(str, self._signature))})>"


class _StandIn(Call):
    """A kernel's `cpu` function, which reads and writes what the signature says."""

    def __init__(
        self,
        kernel: Kernel,
        device: Device,
        function: Callable[..., object],
        values: Sequence[Tensor | int],
        site: Site,
    ) -> None:
        pairs = list(zip(kernel._parameters, values, strict=True))
        args = [_host_argument(*pair) for pair in pairs]
        super().__init__(device, function, args, site)
        self.name = kernel.name
        self.reads = [x._region for p, x in pairs if isinstance(x, Tensor) and p.access != "out"]


def _host_argument(parameter: Parameter, value: Tensor | int) -> object:
    if not isinstance(value, Tensor):
        return np.array(value, f"u{parameter.dtype.itemsize}").view(parameter.dtype)[()]
    if parameter.access != "in":
        return value
    layout = value._region.layout
    return value._view(0, strided(layout.dtype, layout.shape, layout.strides, frozen=True))


def _entry(position: int, entry: _Pointer | DTypeLike) -> _Pointer | DType:
    if isinstance(entry, _Pointer):
        return entry
    try:
        return _dtype(entry)
    except TypeError:
        raise TypeError(
            f"signature[{position}] must be In(dtype), Out(dtype), InOut(dtype) or a scalar's "
            f"dtype, not {entry!r}"
        ) from None


def _parameter(entry: _Pointer | DType) -> Parameter:
    if not isinstance(entry, _Pointer):
        return Parameter(entry, "scalar")
    return Parameter(entry.dtype, "out" if not entry.reads else "inout" if entry.writes else "in")


_Triple: TypeAlias = tuple[int, int, int]


def _geometry(
    name: str, grid: Dimensions, block: Dimensions, shared: int, least: int
) -> tuple[_Triple, _Triple, int]:
    blocks = _triple(f"{name}: grid", grid, least, _MAX_GRID)
    threads = _triple(f"{name}: block", block, 1, _MAX_BLOCK)
    if math.prod(threads) > _MAX_THREADS:
        raise ValueError(f"{name}: block {block} has more than {_MAX_THREADS} threads")
    if not isinstance(shared, int | np.integer):
        raise TypeError(f"{name}: shared must be a number of bytes, not {shared!r}")
    if not 0 <= shared < 2**31:
        raise ValueError(f"{name}: shared must be a number of bytes that a block has, not {shared}")
    return blocks, threads, int(shared)


def _triple(what: str, given: Dimensions, least: int, limits: _Triple) -> _Triple:
    try:
        sizes = [*map(operator.index, given if isinstance(given, Sequence) else [given])]
    except TypeError:
        raise TypeError(f"{what} must be one to three integers, not {given!r}") from None
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"{what} must be one to three integers, not {given!r}")
    x, y, z, *_ = *sizes, 1, 1
    if not (least <= x <= limits[0] and least <= y <= limits[1] and least <= z <= limits[2]):
        raise ValueError(f"{what} must be from 1 to {limits} along each axis, not {given!r}")
    return x, y, z
