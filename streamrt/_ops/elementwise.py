"""The elementwise operators.

Each enqueues and returns at once. Tensor inputs share a device, a dtype and a shape; Python
scalars and 0-d tensors go with any shape. The result goes to `out`, which may overlap the inputs,
or to a new tensor. The work runs on `stream`, or on the current stream of the tensors' device.
"""

from numpy.typing import DTypeLike

from streamrt._model import dtypes
from streamrt._model.site import caller
from streamrt._ops import checks
from streamrt._ops.apply import apply
from streamrt._ops.checks import Operand
from streamrt._runtime.ambient import target_for
from streamrt._runtime.stream import Stream
from streamrt._runtime.tensor import Tensor
from streamrt._runtime.transfer import copy_across


def maximum(*xs: Operand, out: Tensor | None = None, stream: Stream | None = None) -> Tensor:
    """Return the largest of any number of inputs, in one pass. NaN propagates, and -0 < +0."""
    return apply("maximum", xs, out, stream)


def minimum(*xs: Operand, out: Tensor | None = None, stream: Stream | None = None) -> Tensor:
    """Return the smallest of any number of inputs, in one pass. NaN propagates, and -0 < +0."""
    return apply("minimum", xs, out, stream)


def copy(x: Operand, out: Tensor | None = None, *, stream: Stream | None = None) -> Tensor:
    """Return a copy. `out` may be on another device, and the copy then runs on a stream there."""
    if not (isinstance(x, Tensor) and isinstance(out, Tensor) and x.device is not out.device):
        return apply("copy", (x,), out, stream)
    checks.outputs("copy", [out], checks.Common(out.device, x.dtype, x.shape or out.shape))
    source = x.broadcast_to(out.shape)._region
    copy_across(target_for(out.device, stream), source, out._region, caller())
    return out


def cast(
    x: Tensor, dtype: DTypeLike, *, out: Tensor | None = None, stream: Stream | None = None
) -> Tensor:
    """Return `x` as another dtype. Float to integer truncates and saturates, and NaN gives 0."""
    return apply("cast", (x,), out, stream, dtypes.resolve(dtype))


def add(
    a: Operand, b: Operand, *, out: Tensor | None = None, stream: Stream | None = None
) -> Tensor:
    """Return a + b. Integers wrap."""
    return apply("add", (a, b), out, stream)


def subtract(
    a: Operand, b: Operand, *, out: Tensor | None = None, stream: Stream | None = None
) -> Tensor:
    """Return a - b. Integers wrap."""
    return apply("subtract", (a, b), out, stream)


def multiply(
    a: Operand, b: Operand, *, out: Tensor | None = None, stream: Stream | None = None
) -> Tensor:
    """Return a * b. Integers wrap."""
    return apply("multiply", (a, b), out, stream)


def equal(
    a: Operand, b: Operand, *, out: Tensor | None = None, stream: Stream | None = None
) -> Tensor:
    """Return a == b, as bool."""
    return apply("equal", (a, b), out, stream)


def not_equal(
    a: Operand, b: Operand, *, out: Tensor | None = None, stream: Stream | None = None
) -> Tensor:
    """Return a != b, as bool. NaN differs from everything, itself included."""
    return apply("not_equal", (a, b), out, stream)


def less(
    a: Operand, b: Operand, *, out: Tensor | None = None, stream: Stream | None = None
) -> Tensor:
    """Return a < b, as bool."""
    return apply("less", (a, b), out, stream)


def less_equal(
    a: Operand, b: Operand, *, out: Tensor | None = None, stream: Stream | None = None
) -> Tensor:
    """Return a <= b, as bool."""
    return apply("less_equal", (a, b), out, stream)


def greater(
    a: Operand, b: Operand, *, out: Tensor | None = None, stream: Stream | None = None
) -> Tensor:
    """Return a > b, as bool."""
    return apply("greater", (a, b), out, stream)


def greater_equal(
    a: Operand, b: Operand, *, out: Tensor | None = None, stream: Stream | None = None
) -> Tensor:
    """Return a >= b, as bool."""
    return apply("greater_equal", (a, b), out, stream)


def logical_and(
    a: Operand, b: Operand, *, out: Tensor | None = None, stream: Stream | None = None
) -> Tensor:
    """Return whether both are true, which all but zero is."""
    return apply("logical_and", (a, b), out, stream)


def logical_or(
    a: Operand, b: Operand, *, out: Tensor | None = None, stream: Stream | None = None
) -> Tensor:
    """Return whether either is true, which all but zero is."""
    return apply("logical_or", (a, b), out, stream)


def logical_not(x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None) -> Tensor:
    """Return whether `x` is zero."""
    return apply("logical_not", (x,), out, stream)
