"""How a tensor's elements lie in memory, and the views that rearrange them."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, SupportsIndex, TypeAlias

from streamrt._model.dtypes import DType
from streamrt._model.specs import MAX_DIMS

Shape: TypeAlias = tuple[int, ...]
ShapeLike: TypeAlias = SupportsIndex | Sequence[SupportsIndex]


class Layout:
    """A dtype, a shape and strides in bytes. Make one with `strided` or `contiguous`.

    Equal layouts are nearly always one object, so caches can key on identity, which is cheap.
    """

    __slots__ = (
        "contiguous", "dense", "dtype", "frozen", "high", "low", "nbytes", "shape", "size",
        "strides", "writable",
    )  # fmt: skip

    def __init__(self, dtype: DType, shape: Shape, strides: Shape, frozen: bool) -> None:
        if len(shape) > MAX_DIMS:
            raise ValueError(f"a tensor has at most {MAX_DIMS} dimensions, not {len(shape)}")
        self.dtype = dtype
        self.shape = shape
        self.strides = strides
        self.frozen = frozen
        """Whether the view is read-only, by the program's choice or because it was lent so."""
        self.size = math.prod(shape)
        if max(shape, default=0) >> 63 or self.size >> 63:
            raise ValueError(f"shape {shape} has more elements than a 64-bit index can count")
        self.nbytes = self.size * dtype.itemsize
        spans = [(count - 1) * stride for count, stride in zip(shape, strides, strict=True)]
        self.low = sum(span for span in spans if span < 0) if self.size else 0
        self.high = sum(span for span in spans if span > 0) + dtype.itemsize if self.size else 0
        """The bytes touched lie from `low` up to `high`, counted from the first element."""
        distinct = not self.size or _distinct(dtype.itemsize, shape, strides)
        self.writable = distinct and not frozen
        self.dense = distinct and self.high - self.low == self.nbytes
        """Whether the elements fill that range, in whatever order."""
        self.contiguous = not self.size or strides == _row_major(dtype, shape)

    def _view(self, shape: Sequence[int], strides: Sequence[int]) -> "Layout":
        return strided(self.dtype, tuple(shape), tuple(strides), self.frozen)

    def index(self, key: object) -> "tuple[int, Layout]":
        """Return the byte offset and layout of a basic index."""
        items = list(key) if isinstance(key, tuple) else [key]
        dots = [place for place, item in enumerate(items) if item is ...]
        spare = len(self.shape) - sum(item is not None and item is not ... for item in items)
        if len(dots) > 1:
            raise IndexError("an index can hold only one ellipsis")
        if spare < 0:
            raise IndexError(f"too many indices for a tensor of shape {self.shape}")
        place = dots[0] if dots else len(items)
        items[place : place + 1] = [slice(None)] * spare

        offset, shape, strides = 0, [], []
        axes = zip(self.shape, self.strides, strict=True)
        for item in items:
            count, stride = (1, 0) if item is None else next(axes)
            if item is None or isinstance(item, slice):
                taken = range(count)[item or slice(None)]
                offset += taken.start * stride if taken else 0
                shape.append(len(taken))
                strides.append(taken.step * stride)
            else:
                offset += _position(item, count) * stride
        return offset, self._view(shape, strides)

    def reshape(self, shape: ShapeLike) -> "Layout":
        """Return the same elements, in row-major order, in a shape of which one size may be -1."""
        sizes = list(_integers(shape))
        known = math.prod(size for size in sizes if size != -1)
        if sizes.count(-1) == 1 and known > 0:
            sizes[sizes.index(-1)] = self.size // known
        if min(sizes, default=0) < 0 or math.prod(sizes) != self.size:
            raise ValueError(f"cannot reshape a tensor of shape {self.shape} into {shape}")
        if self.contiguous:
            return self._view(sizes, _row_major(self.dtype, tuple(sizes)))
        # Each new axis has to be cut from one run of evenly spaced elements.
        counts, (steps,) = merge_axes(self.shape, [self.strides])
        runs = list(zip(counts, steps, strict=True))
        strides, left, stride = [], 1, 0
        for size in reversed(sizes):
            if left == 1 and size > 1:
                left, stride = runs.pop()
            if left % size:
                raise ValueError(
                    f"this view cannot take shape {tuple(sizes)} without moving its elements; "
                    "reshape streamrt.copy(x) instead"
                )
            strides.append(stride)
            left, stride = left // size, stride * size
        return self._view(sizes, strides[::-1])

    def transpose(self, axes: ShapeLike | None) -> "Layout":
        """Return the layout with its axes permuted, or reversed."""
        rank = len(self.shape)
        order = tuple(reversed(range(rank))) if axes is None else resolve_axes(axes, rank)
        if len(order) != rank:
            raise ValueError(f"transpose needs each of the {rank} axes once, not {axes}")
        return self._view([self.shape[a] for a in order], [self.strides[a] for a in order])

    def broadcast_to(self, shape: Shape) -> "Layout":
        """Return the layout repeated to fill `shape`, by NumPy's rule."""
        extra = len(shape) - len(self.shape)
        pairs = zip(self.shape, shape[extra:], strict=True)
        if extra < 0 or any(old not in {1, new} for old, new in pairs):
            raise ValueError(f"cannot broadcast a tensor of shape {self.shape} to {shape}")
        return self._view(shape, (0,) * extra + self.strides)


_intern = lru_cache(maxsize=8192)(Layout)


def strided(dtype: DType, shape: Shape, strides: Shape, frozen: bool = False) -> Layout:
    """Return a layout. An axis of one element gets stride 0, so that equal views compare equal."""
    strides = tuple(0 if n == 1 else stride for n, stride in zip(shape, strides, strict=True))
    return _intern(dtype, shape, strides, frozen)


@lru_cache(maxsize=8192)
def contiguous(dtype: DType, shape: Shape) -> Layout:
    """Return the row-major layout."""
    return strided(dtype, shape, _row_major(dtype, shape))


def resolve_shape(shape: ShapeLike) -> Shape:
    """Return a shape given as one integer or several."""
    sizes = _integers(shape)
    if min(sizes, default=0) < 0:
        raise ValueError(f"shape {sizes} has a negative size")
    return sizes


def resolve_axes(axes: ShapeLike, rank: int) -> Shape:
    """Return distinct axes counted from the front."""
    given = _integers(axes)
    if not all(-rank <= axis < rank for axis in given):
        raise ValueError(f"axis {axes} is out of range for a tensor of {rank} dimensions")
    resolved = tuple(axis % rank for axis in given)
    if len(set(resolved)) < len(resolved):
        raise ValueError(f"axis {axes} names an axis twice")
    return resolved


def merge_axes(shape: Shape, strides: Sequence[Shape]) -> tuple[Shape, list[Shape]]:
    """Drop axes of one element, and join neighbours that every operand walks as one."""
    counts: list[int] = []
    merged: list[list[int]] = [[] for _ in strides]
    for axis, count in enumerate(shape):
        if count == 1:
            continue
        pairs = list(zip(merged, strides, strict=True))
        if counts and all(new[-1] == old[axis] * count for new, old in pairs):
            counts[-1] *= count
            for new, old in pairs:
                new[-1] = old[axis]
        else:
            counts.append(count)
            for new, old in pairs:
                new.append(old[axis])
    return tuple(counts), [tuple(new) for new in merged]


def cut(shape: Shape, itemsize: int, limit: int) -> Iterator[tuple[Any, ...]]:
    """Yield indices that cut an array into pieces of at most `limit` bytes, in row-major order."""
    axis, inner = len(shape), itemsize
    while axis and inner * shape[axis - 1] <= limit:
        axis -= 1
        inner *= shape[axis]
    if not axis:
        yield (...,)
        return
    rows = limit // inner
    for outer in itertools.product(*map(range, shape[: axis - 1])):
        for start in range(0, shape[axis - 1], rows):
            yield (*outer, slice(start, start + rows))


def _integers(sizes: ShapeLike) -> Shape:
    try:
        if isinstance(sizes, Sequence) or getattr(sizes, "ndim", False):
            return tuple(map(operator.index, sizes))  # type: ignore[arg-type]
        return (operator.index(sizes),)
    except TypeError:
        raise TypeError(f"expected an integer or a sequence of integers, not {sizes!r}") from None


def _position(item: object, count: int) -> int:
    if (
        isinstance(item, bool)
        or not isinstance(item, SupportsIndex)
        or getattr(item, "ndim", False)
    ):
        raise TypeError(
            f"a tensor takes integers, slices, ... and None as indices, not {type(item).__name__}"
        )
    index = operator.index(item)
    if not -count <= index < count:
        raise IndexError(f"index {index} is out of range for an axis of size {count}")
    return index % count


def _row_major(dtype: DType, shape: Shape) -> Shape:
    strides, step = [], dtype.itemsize
    for count in reversed(shape):
        strides.append(0 if count == 1 else step)
        step *= count
    return tuple(reversed(strides))


def _distinct(itemsize: int, shape: Shape, strides: Shape) -> bool:
    """Whether no two elements share a byte: each axis must step over all the finer ones."""
    reach = itemsize
    for stride, count in sorted(zip(map(abs, strides), shape, strict=True)):
        if count > 1 and stride < reach:
            return False
        reach += (count - 1) * stride
    return True
