"""The reductions.

Each reduces over `axis`, which is one axis, several, or by default all, and drops those axes
unless `keepdims`. The same call on the same device gives the same bits every time.
"""
# ruff: noqa: A001

from collections.abc import Sequence

from streamrt._model.layout import ShapeLike
from streamrt._ops.reduce import reduce
from streamrt._runtime.stream import Stream
from streamrt._runtime.tensor import Tensor


def min(
    x: Tensor,
    axis: ShapeLike | None = None,
    *,
    keepdims: bool = False,
    out: Tensor | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return the smallest element. NaN propagates, and -0 < +0."""
    return reduce("min", x, axis, keepdims, out, stream)[0]


def max(
    x: Tensor,
    axis: ShapeLike | None = None,
    *,
    keepdims: bool = False,
    out: Tensor | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return the largest element. NaN propagates, and -0 < +0."""
    return reduce("max", x, axis, keepdims, out, stream)[0]


def minmax(
    x: Tensor,
    axis: ShapeLike | None = None,
    *,
    keepdims: bool = False,
    out: Sequence[Tensor] | None = None,
    stream: Stream | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the smallest and the largest element, in one pass."""
    low, high = reduce("minmax", x, axis, keepdims, out, stream)
    return low, high


def sum(
    x: Tensor,
    axis: ShapeLike | None = None,
    *,
    keepdims: bool = False,
    out: Tensor | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return the sum, taken in `accumulate_type`. Floats keep their dtype, and integers widen."""
    return reduce("sum", x, axis, keepdims, out, stream)[0]


def mean(
    x: Tensor,
    axis: ShapeLike | None = None,
    *,
    keepdims: bool = False,
    out: Tensor | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return the mean. Floats keep their dtype, and integers give float64."""
    return reduce("mean", x, axis, keepdims, out, stream)[0]


def any(
    x: Tensor,
    axis: ShapeLike | None = None,
    *,
    keepdims: bool = False,
    out: Tensor | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return whether any element is not zero."""
    return reduce("any", x, axis, keepdims, out, stream)[0]


def all(
    x: Tensor,
    axis: ShapeLike | None = None,
    *,
    keepdims: bool = False,
    out: Tensor | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return whether no element is zero."""
    return reduce("all", x, axis, keepdims, out, stream)[0]
