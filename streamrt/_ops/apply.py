"""How an elementwise operator with one result becomes a launch."""

import sys
from collections.abc import Sequence
from typing import Literal, TypeAlias

from streamrt._model.dtypes import BOOL, DType, Scalar
from streamrt._model.site import Site
from streamrt._model.specs import MAX_OPERANDS, Op, Step
from streamrt._ops import checks
from streamrt._ops.builder import Builder, Source
from streamrt._ops.checks import Operand
from streamrt._runtime.ambient import target_for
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

    Whether arguments are valid depends only on their layouts and device, so a plan cached under
    those has passed every check. Anything unusual takes the general path, which raises or caches.
    """
    frame = sys._getframe(2)
    site = frame.f_code, frame.f_lasti
    key: list[object] = [op, to]
    words, reads = [], []
    device, usual, scalars = None, True, False
    written = out._region if type(out) is Tensor else None
    for x in xs:
        if type(x) is Tensor:
            region = x._region
            key.append(region.layout)
            words.append(region.address)
            reads.append(region)
            if region.device is not device:
                usual = usual and device is None
                device = region.device
            if written and region.start < written.end and written.start < region.end:
                usual = usual and (region is written or not region.overlaps(written))
        else:
            key.append(type(x))
            words.append(0)
            scalars = True
    if written:
        key.append(written.layout)
        usual = usual and written.device is device
    else:
        key.append(out is None)
    cache_key = tuple(key)
    plan = device._plans.get(cache_key) if usual and device else None
    if plan is None:
        return _check_and_apply(op, xs, out, stream, to, site, cache_key)

    if scalars:
        for position, x in enumerate(xs):
            if not isinstance(x, Tensor):
                words[position] = checks.scalar_word(op, position, x, reads[0].layout.dtype)
    target = target_for(plan.device, stream)
    if written is None or out is None:
        written, lease = allocate(target, plan.device, plan.result)  # type: ignore[arg-type]
        out = Tensor(written, lease)
    words.append(written.address)
    launch(target, plan, words, reads, (written,), site)
    return out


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
