"""Turns the raw words of a call into the arguments that its annotations ask for.

| Annotation                | The C argument is                     |
|---------------------------|---------------------------------------|
| `int`                     | a size or an address                  |
| `U32`, `I32`              | an unsigned, or an int or enum        |
| `str`                     | a C string                            |
| a ctypes type             | a pointer to one                      |
| a `Resource` or `Device`  | its handle, which has to be live      |
| any of these, or `None`   | allowed to be null                    |
"""

import ctypes
import struct
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any

from gpusim.errors import CudaError, Status, require
from gpusim.machine import Device

U32 = Annotated[int, "I4x"]
I32 = Annotated[int, "i4x"]
Call = Callable[..., None]


def _pointer(name: str, follow: Callable[[int], Any]) -> Callable[[int], Any]:
    def checked(address: int) -> Any:
        require(address, f"{name} is null")
        return follow(address)

    return checked


def _converter(name: str, hint: Any) -> tuple[str, Callable[[int], Any]]:
    if hint is int:
        return "Q", int
    if typing.get_origin(hint) is Annotated:
        return hint.__metadata__[0], int
    if isinstance(hint, types.UnionType):
        code, convert = _converter(name, typing.get_args(hint)[0])
        return code, lambda word: convert(word) if word else None
    if hint is str:
        return "Q", _pointer(name, lambda address: ctypes.string_at(address).decode())
    if hasattr(hint, "from_address"):
        return "Q", _pointer(name, hint.from_address)
    return "i4x" if hint is Device else "Q", hint.find


def decoder(function: Call) -> Callable[[bytes], list[Any]]:
    hints = typing.get_type_hints(function, include_extras=True)
    parameters = [_converter(name, hint) for name, hint in hints.items() if name != "return"]
    unpack = struct.Struct("<" + "".join(code for code, _ in parameters)).unpack_from
    converters = [convert for _, convert in parameters]
    return lambda words: [
        convert(word) for convert, word in zip(converters, unpack(words), strict=True)
    ]


def array(element: Any, address: int, count: int) -> Any:
    """The C array at an address, which may be null if it is empty."""
    require(address or not count, "an array argument is null")
    return (element * count).from_address(address) if count else []


def name_of(enum: Any, number: int, prefix: str = "") -> str:
    """What cuda.h calls a value of one of its enums."""
    try:
        return str(enum(number).name).removeprefix(prefix)
    except ValueError:
        raise CudaError(Status.INVALID_VALUE) from None


def structure(fields: dict[str, Any]) -> list[tuple[str, Any]]:
    """A `_fields_` list, where one key can name several fields of a type.

    The bindings' own structs tell no size to step through an array by, and have no setters for
    what the driver writes.
    """
    return [(name, kind) for names, kind in fields.items() for name in names.split()]
