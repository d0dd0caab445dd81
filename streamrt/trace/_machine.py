"""The memory and the operators of a replay.

Nothing recorded reaches a kernel directly. The reader has checked that each region lies in its
allocation, and each launch is made again by calling its operator, which checks the rest.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

import numpy as np

from streamrt._interop.kernel import Kernel
from streamrt._interop.signature import In, InOut, Out
from streamrt._model import dtypes
from streamrt._model.dtypes import FLOATS, UINT8, DType
from streamrt._model.layout import contiguous
from streamrt._model.site import caller
from streamrt._model.specs import Op, Pack, Reduction
from streamrt._ops import creation, elementwise, reductions
from streamrt._ops.builder import Builder
from streamrt._ops.gradients import maximum_grad
from streamrt._quantize.convert import dequantize
from streamrt._quantize.qtensor import QTensor, checked_precision, planes_shape
from streamrt._runtime import submit
from streamrt._runtime.device import Device
from streamrt._runtime.hostmem import Array
from streamrt._runtime.plan import Plan
from streamrt._runtime.stream import Stream
from streamrt._runtime.tensor import Tensor
from streamrt._runtime.transfer import Download, Upload
from streamrt.trace import _records as rec
from streamrt.trace._reader import DTYPES
from streamrt.trace._recording import Recording
from streamrt.trace._values import unrepeated
from streamrt.trace._work import Coverage, View, Work

_ELEMENTWISE: dict[str, Callable[..., object]] = {
    name: getattr(elementwise, name) for name in {"copy", *get_args(Op)} - {"cast", "gradient"}
}
_REDUCTIONS: dict[str, Callable[..., object]] = {
    name: getattr(reductions, name) for name in get_args(Reduction)
}
OPERATORS = frozenset({*_ELEMENTWISE, *_REDUCTIONS, "cast", "gradient", "pack", "unpack"})

_POINTERS = {"in": In, "out": Out, "inout": InOut}
_REPEATS = 16
"""A broadcast operand may have this many elements for each byte of the memory limit."""
_BETWEEN_WAITS = 4096


@dataclass
class Buffer:
    """An allocation. `known` is what was `written` by commands or loaded from stored values."""

    tensor: Tensor
    written: Coverage = field(default_factory=Coverage)
    known: Coverage = field(default_factory=Coverage)


class Machine:
    """Runs launches one after another, on a stream of each device that stands in for another."""

    def __init__(self, trace: Recording, devices: dict[str, Device], max_memory: int) -> None:
        self.buffers: dict[int, Buffer] = {}
        self._trace = trace
        self._devices = devices
        self._max_memory = max_memory
        self._held = 0
        self._launches = 0
        self._streams = {each: Stream(each, name="replay") for each in set(devices.values())}
        self._tensors: dict[int, dict[tuple[int, object], Tensor]] = {}

    def close(self) -> None:
        """Give up the streams and the memory."""
        self.buffers.clear()
        self._tensors.clear()
        for stream in self._streams.values():
            stream.close()

    def allocate(self, number: int) -> None:
        """Make an allocation, of zeros."""
        record = self._trace.allocations[number]
        self._held += record.bytes
        if self._held > self._max_memory:
            raise ValueError(self._too_much(f"its tensors take {self._held:,} bytes"))
        stream = self._streams[self._devices[record.device]]
        self.buffers[number] = Buffer(creation.zeros(record.bytes, UINT8, stream=stream))
        self._tensors[number] = {}

    def free(self, number: int) -> None:
        """Drop an allocation."""
        self._held -= self.buffers.pop(number).tensor.size
        del self._tensors[number]

    def _too_much(self, what: str) -> str:
        return f"{what}, and the limit is {self._max_memory:,} bytes; raise --max-memory"

    def tensor(self, view: View) -> Tensor:
        """Return the tensor of a region."""
        layout, tensors = view.layout, self._tensors[view.allocation]
        if (found := tensors.get((view.address, layout))) is None:
            if view.address % layout.dtype.itemsize:
                raise ValueError(f"a {layout.dtype} region is at the odd offset {view.address}")
            most = self._max_memory
            if layout.size > _REPEATS * most or unrepeated(layout).nbytes > most:
                raise ValueError(self._too_much(f"a region has the shape {layout.shape}"))
            whole = self.buffers[view.allocation].tensor
            found = whole._view(view.address if layout.size else 0, layout)
            tensors[view.address, layout] = found
        return found

    def _move(self, command: Upload | Download, device: Device) -> None:
        stream = self._streams[device]
        submit.enqueue(stream._line, command)
        stream.synchronize()

    def read(self, view: View) -> Array:
        """Return a copy of a region, without its broadcasting."""
        layout = unrepeated(view.layout)
        tensor = self.tensor(view)._view(0, layout)
        array = np.empty(layout.shape, layout.dtype)
        self._move(Download(caller(), tensor._region, array), tensor.device)
        return array

    def write(self, view: View, array: Array, spare: Coverage | None = None) -> None:
        """Fill a region from an array such as `read` gives, but for the bytes in `spare`."""
        tensor, layout = self.tensor(view), unrepeated(view.layout)
        if not layout.size:
            return
        if layout.writable and not (spare and spare.meets(view)):
            self._move(Upload(caller(), tensor._view(0, layout)._region, array), tensor.device)
            return
        if (gaps := (spare or Coverage()).gaps(view)) is None:
            return
        span = View(view.allocation, view.start, contiguous(UINT8, (view.end - view.start,)))
        old = self.read(span)
        new = old.copy()
        np.ndarray(layout.shape, layout.dtype, new, -layout.low, layout.strides)[...] = array
        edges = np.zeros(len(old) + 1, np.int8)
        edges[gaps.starts - view.start] += 1
        edges[gaps.ends - view.start] -= 1
        self.write(span, np.where(edges[:-1].cumsum(dtype=np.int8) > 0, new, old))

    def lacking(self, views: Iterable[View]) -> View | None:
        """Return a region that is not wholly known."""
        return next((v for v in views if self.buffers[v.allocation].known.gaps(v)), None)

    def define(self, views: Iterable[View]) -> None:
        """Mark regions as written."""
        for view in views:
            self.buffers[view.allocation].written.add(view)
            self.buffers[view.allocation].known.add(view)

    def forget(self, views: Iterable[View]) -> None:
        """Mark regions as holding nothing that the recording had."""
        for view in views:
            self.tensor(view)
            self.buffers[view.allocation].written.remove(view)
            self.buffers[view.allocation].known.remove(view)

    def launch(self, work: Work[View], words: Sequence[int]) -> None:
        """Call the operator of a launch. Raise ValueError or TypeError if it refuses."""
        plan: rec.Plan = work.plan
        xs, outs = list(map(self.tensor, work.reads)), list(map(self.tensor, work.writes))
        if len(words) != len(plan.scalars):
            raise ValueError("its scalars do not match its plan")
        if not (outs or plan.operator == "kernel"):
            raise ValueError("it has no output")
        if not (outs or xs):
            return
        stream = self._streams[(outs or xs)[0].device]
        if plan.operator == "kernel":
            self._user_kernel(plan, xs, words, outs, stream)
        elif plan.operator in _REDUCTIONS:
            _reduce(plan, _only(xs), outs, stream)
        elif plan.operator == "pack":
            _pack(plan, _only(xs), words, _only(outs), stream)
        elif plan.operator == "unpack":
            scale, bias = (float(_scalar(word, dtypes.FLOAT64)) for word in words)
            out = _only(outs)
            packed = QTensor(_only(xs), out.shape, plan.precision, scale, bias, plan.signed)
            dequantize(packed, out=out, stream=stream)
        else:
            _elementwise(plan, xs, words, outs, stream)
        self._launches += 1
        if not self._launches % _BETWEEN_WAITS:
            for each in self._streams.values():
                each.synchronize()

    def _user_kernel(
        self,
        plan: rec.Plan,
        xs: list[Tensor],
        words: Sequence[int],
        outs: list[Tensor],
        stream: Stream,
    ) -> None:
        if plan.kernel is None:
            raise ValueError("its kernel has no source")
        record = self._trace.kernels[plan.kernel]
        signature, args = list[Any](), list[Any]()
        supply: dict[str, list[Any]] = {"scalar": [*words], "in": xs, "out": outs}
        for name, access in record.parameters:
            sources = [supply["in"], supply["out"]] if access == "inout" else [supply[access]]
            if name not in DTYPES or not all(sources):
                raise ValueError("its operands do not match its kernel's signature")
            arg = [source.pop(0) for source in sources][-1]
            dtype = DTYPES[name]
            signature.append(dtype if access == "scalar" else _POINTERS[access](dtype))
            args.append(_scalar(arg, dtype) if access == "scalar" else arg)
        kernel = Kernel(record.source, record.name, signature)
        kernel(*args, grid=plan.grid, block=plan.block, shared=plan.shared, stream=stream)


def _only(tensors: Sequence[Tensor]) -> Tensor:
    if len(tensors) != 1:
        raise ValueError(f"it has {len(tensors)} tensors where its operator takes one")
    return tensors[0]


def _scalar(word: int, dtype: DType) -> Any:
    if word >> 8 * dtype.itemsize:
        raise ValueError(f"a scalar has more bits than {dtype}")
    return np.array(word, f"u{dtype.itemsize}").view(dtype)[()]


def _elementwise(
    plan: rec.Plan,
    tensors: list[Tensor],
    words: Sequence[int],
    outs: list[Tensor],
    stream: Stream,
) -> None:
    dtype, shape = (tensors or outs)[0].dtype, outs[0].shape
    xs: list[Any] = list(tensors)
    for place, word in zip(plan.scalars, words, strict=True):
        xs.insert(place, _scalar(word, dtype))
    # An operator with very many inputs is split, and a piece may be left with no full tensor.
    if xs and not tensors and plan.operator != "copy":
        xs[0] = creation.full((), xs[0], dtype, stream=stream)
    if plan.operator == "gradient":
        xs = [x.broadcast_to(shape) if isinstance(x, Tensor) else x for x in xs]
        maximum_grad(*xs, out=outs, stream=stream)
    elif plan.operator == "cast":
        elementwise.cast(_only(xs), outs[0].dtype, out=_only(outs), stream=stream)
    else:
        _ELEMENTWISE[plan.operator](*xs, out=_only(outs), stream=stream)


def _apart(x: Tensor, outs: Sequence[Tensor]) -> None:
    if any(x._region.overlaps(out._region) for out in outs):
        raise ValueError("its output overlaps its input")


def _reduce(plan: rec.Plan, x: Tensor, outs: list[Tensor], stream: Stream) -> None:
    _apart(x, outs)
    out = outs if plan.operator == "minmax" else _only(outs)
    keepdims = outs[0].ndim == x.ndim
    _REDUCTIONS[plan.operator](x, plan.axes, keepdims=keepdims, out=out, stream=stream)


def _pack(plan: rec.Plan, x: Tensor, words: Sequence[int], planes: Tensor, stream: Stream) -> None:
    """Pack with a given scale and bias, for which there is no public operator."""
    precision = checked_precision(plan.precision)
    shape = planes_shape(x.size, precision, plan.signed)
    fits = planes._region.layout.contiguous and (planes.dtype, planes.shape) == (UINT8, shape)
    takes = x.size and x.dtype in FLOATS and x._region.layout.contiguous and len(words) == 2
    if not (fits and takes and x.device is planes.device):
        raise ValueError(f"{x} cannot be packed into {planes}")
    _apart(x, [planes])
    builder = Builder("quantize", x.device, stream, caller())
    spec = Pack(x.dtype, x.size, precision, plan.signed)
    builder.add(Plan("quantize", x.device, spec), [x, *words], [planes])
    builder.send()
