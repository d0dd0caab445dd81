"""The rule by which Caffe2 broadcast before it took NumPy's, which `broadcast=1` asks for."""

import math
from collections.abc import Mapping
from typing import Any

from streamrt._model.errors import FormatError
from streamrt._model.layout import Shape
from streamrt.caffe2._limits import MismatchError, checked_text

ARGUMENTS = {"broadcast": "i", "axis": "i", "axis_str": "s", "order": "s"}
_TRAILING = -1


def legacy_axis(arguments: Mapping[str, Any]) -> int | None:
    """Return the axis of the first input at which the second starts, or None for NumPy's rule."""
    if not arguments.get("broadcast"):
        return None  # Caffe2 then ignores the other arguments, and public nets rely on it.
    axis: int = arguments.get("axis", _TRAILING)
    letter = checked_text(arguments.get("axis_str", ""), "the argument axis_str")
    if not letter:
        if axis < _TRAILING:
            raise FormatError(f"the argument axis is {axis}, and must be -1 or more")
        return axis
    if axis != _TRAILING:
        raise FormatError("it takes the argument axis or axis_str, not both")
    order = checked_text(arguments.get("order", "NCHW"), "the argument order")
    if len(letter) > 1 or letter not in order:
        raise FormatError(
            f"the argument axis_str is {letter[:80]!r}, "
            f"and must be one letter of the order {order[:80]!r}"
        )
    return order.index(letter)


def aligned(first: Shape, second: Shape, axis: int) -> Shape:
    """Return `second` as a shape that NumPy's rule stretches to `first` as the legacy rule does."""
    if math.prod(second) == 1:
        return ()
    spare = len(first) - len(second)
    start = spare if axis == _TRAILING else axis
    # Only the sizes of 1 at either end of the second shape stretch.
    sized = [index for index, size in enumerate(second) if size != 1]
    matched = range(sized[0], sized[-1] + 1)
    if not 0 <= start <= spare or any(first[start + i] != second[i] for i in matched):
        where = "at its end" if axis == _TRAILING else f"from axis {axis} on"
        raise MismatchError(f"with broadcast=1, the second shape must match the first {where}")
    return second + (1,) * (spare - start)
