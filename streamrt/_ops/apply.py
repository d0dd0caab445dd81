"""How an elementwise operator with one result becomes a launch."""

import sys
from collections.abc import Sequence
from typing import Literal, TypeAlias

from streamrt._model.dtypes import BOOL, DType, Scalar
from streamrt._model.site import OURS, Site, caller
from streamrt._model.specs import MAX_OPERANDS, Op, Step
from streamrt._ops import checks
from streamrt._ops.builder import Builder, Source
from streamrt._ops.checks import Operand
from streamrt._runtime.ambient import target_for
from streamrt._runtime.device import Device
from streamrt._runtime.regions import Region
from streamrt._runtime.stream import Stream
from streamrt._runtime.submit import allocate, launch
from streamrt._runtime.tensor import Tensor

Name: TypeAlias = Op | Literal["copy"]

_ARITHMETIC = {"add", "subtract", "multiply"}
_KEEP_DTYPE = {"copy", "maximum", "minimum", *_ARITHMETIC}


def apply(
    op: Name,
    xs: Sequence[Operand],
    out: Tensor | None,
    stream: Stream | None,
    to: DType | None = None,
) -> Tensor:
    """Enqueue an operator for a public function, whose caller is the command's site.

    There are three ways, each quicker than the next. A call may repeat the last one into `out`.
    Its layouts may have a cached plan, which has then passed every check. Or it is new, or unusual.
    """
    frame = sys._getframe(2)
    written = out._region if type(out) is Tensor else None
    reads = []
    for x in xs:
        if type(x) is Tensor:
            reads.append(x._region)
    if written and written.last_call:
        last_op, last_reads, plan, words = written.last_call
        if last_op is op and last_reads == reads and len(reads) == len(xs) and to is None:
            site = frame.f_code, frame.f_lasti
            launch(target_for(plan.device, stream), plan, words, reads, (written,), site)
            return out  # type: ignore[return-value]

    site = caller() if frame.f_code.co_filename.startswith(OURS) else (frame.f_code, frame.f_lasti)
    key: list[object] = [op, to, written.layout if written else out is None]
    words = []
    for x in xs:
        if type(x) is Tensor:
            key.append(x._region.layout)
            words.append(x._region.address)
        else:
            key.append(type(x))
            words.append(0)
    cache_key = tuple(key)
    found = reads[0].device._plans.get(cache_key) if reads else None
    if found is None or not _usual(found.device, reads, written):
        return _check_and_apply(op, xs, out, stream, to, site, cache_key)

    target = target_for(found.device, stream)
    if len(reads) < len(xs):
        for position, x in enumerate(xs):
            if not isinstance(x, Tensor):
                words[position] = checks.scalar_word(op, position, x, reads[0].layout.dtype)
    if written is None or out is None:
        written, lease = allocate(target, found.device, found.result)  # type: ignore[arg-type]
        out = Tensor(written, lease)
        words.append(written.address)
    else:
        words.append(written.address)
        if len(reads) == len(xs) and site[0] is frame.f_code:
            written.last_call = op, reads, found, words
    launch(target, found, words, reads, (written,), site)
    return out


def _usual(device: Device, reads: Sequence[Region], written: Region | None) -> bool:
    """Whether all is on one device, and no input has to be saved from the output first."""
    for region in reads:
        if region.device is not device:
            return False
        near = written and region.start < written.end and written.start < region.end
        if near and written and region is not written and region.overlaps(written):
            return False
    return written is None or written.device is device


def _check_and_apply(
    op: Name,
    xs: Sequence[Operand],
    out: Tensor | None,
    stream: Stream | None,
    to: DType | None,
    site: Site,
    cache_key: tuple[object, ...],
) -> Tensor:
    if op == "copy" and isinstance(xs[0], Scalar) and isinstance(out, Tensor):
        device, dtype, shape = out.device, out.dtype, out.shape
    else:
        device, dtype, shape = checks.inputs(op, xs)
    if dtype is BOOL and op in _ARITHMETIC:
        raise TypeError(f"{op} is not defined on bool; use the logical operators, or cast first")
    result = to if to is not None else dtype if op in _KEEP_DTYPE else BOOL
    sources = sources_of(op, xs, dtype)
    if out is not None:
        shape = shape or checks.tensor(op, "out", out).shape
        checks.outputs(op, [out], checks.Common(device, result, shape))

    builder = Builder(op, device, stream, site)
    if out is None:
        out = builder.new(result, shape)
    while len(sources) >= MAX_OPERANDS:  # only a maximum or minimum has so many
        partial = builder.new(dtype, shape)
        _map(builder, op, dtype, sources[: MAX_OPERANDS - 1], partial)
        sources[: MAX_OPERANDS - 1] = [partial]
    _map(builder, op, dtype, [builder.read_first(x, [out]) for x in sources], out)
    builder.send()
    if len(builder.launches) == 1:
        builder.launches[0].plan.remember(cache_key)
    return out


def _map(builder: Builder, op: Name, dtype: DType, xs: Sequence[Source], out: Tensor) -> None:
    count = len(xs)
    if op == "copy" or (count == 1 and op != "logical_not" and out.dtype is dtype):
        builder.map(dtype, xs, [], [(0, out)])
    else:
        builder.map(dtype, xs, [Step(op, tuple(range(count)), out.dtype)], [(count, out)])


def sources_of(name: str, xs: Sequence[Operand], dtype: DType) -> list[Source]:
    """Return checked inputs with each scalar turned into its word."""
    return [
        x if isinstance(x, Tensor) else checks.scalar_word(name, position, x, dtype)
        for position, x in enumerate(xs)
    ]
