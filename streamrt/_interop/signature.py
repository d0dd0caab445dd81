"""What a user's kernel takes, and what it does with each tensor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeAlias, final

from numpy.typing import DTypeLike

from streamrt._model import dtypes
from streamrt._model.dtypes import DType, Scalar
from streamrt._model.specs import Parameter
from streamrt._ops import checks
from streamrt._runtime.tensor import Tensor

MAX_PARAMETERS = 512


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


Entry: TypeAlias = In | Out | InOut | DTypeLike


class Signature:
    """The parameters of the kernel called `name`."""

    def __init__(self, name: str, entries: Sequence[Entry]) -> None:
        if not isinstance(entries, list | tuple):
            raise TypeError("signature must be a list of In, Out, InOut and scalar dtypes")
        if len(entries) > MAX_PARAMETERS:
            raise ValueError(f"a kernel has at most {MAX_PARAMETERS} parameters")
        self._name = name
        self._entries = tuple(_entry(*pair) for pair in enumerate(entries))
        self.parameters = tuple(map(_parameter, self._entries))

    def bind(self, args: Sequence[Tensor | Scalar]) -> list[Tensor | int]:
        """Check a launch's arguments. Return its tensors as they are, and its scalars as words."""
        if len(args) != len(self._entries):
            raise TypeError(
                f"{self._name} takes {len(self._entries)} arguments [{self}], not {len(args)}"
            )
        return [self._checked(position, arg) for position, arg in enumerate(args)]

    def _checked(self, position: int, arg: Tensor | Scalar) -> Tensor | int:
        entry, where = self._entries[position], f"{self._name}: argument {position}"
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
        if entry.writes and layout.frozen:
            raise ValueError(f"{where} is read-only, but the signature says {entry}")
        if not layout.contiguous:
            remedy = "pass streamrt.copy(x)"
            if entry.writes:
                remedy = "pass y = streamrt.copy(x), and then put it back: streamrt.copy(y, out=x)"
            raise ValueError(
                f"{where} is not contiguous, and the kernel gets only its address; {remedy}"
            )
        return x

    def __str__(self) -> str:
        return ", ".join(map(str, self._entries))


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
