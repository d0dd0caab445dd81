"""Whether anything else can reach a result's memory, so that the result has to be copied.

The answers rest on reference counts. So each function takes a list and an index, and the caller
must first drop its other references to that entry. When in doubt, memory is shared.
"""

import sys
import weakref
from functools import cache
from typing import Any

import numpy as np


def is_torch_tensor(value: object) -> bool:
    """Return whether a value is a PyTorch tensor, without importing PyTorch."""
    # Another thread may be halfway through importing it.
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_referenced(holder: list[Any], index: int) -> bool:
    """Return whether anything but the list refers to the object itself."""
    return _references(holder, index) > _ONLY_THE_LIST


def is_shared(holder: list[Any], index: int) -> bool:
    """Return whether anything but the list can reach the memory of an array or PyTorch tensor."""
    if _references(holder, index) > _ONLY_THE_LIST:
        return True
    if type(holder[index]) is np.ndarray:  # a subclass may keep more, such as a mask
        return not holder[index].flags.owndata and _view_is_shared([holder[index]])
    return not is_torch_tensor(holder[index]) or _tensor_is_shared(holder, index)


def _references(holder: list[Any], index: int) -> int:
    return sys.getrefcount(holder[index]) + weakref.getweakrefcount(holder[index])


_ONLY_THE_LIST = _references([object()], 0)


def _view_is_shared(owner: list[Any]) -> bool:
    while isinstance(owner[0].base, np.ndarray):
        owner[0] = owner[0].base
        if _references(owner, 0) > _ONLY_THE_LIST + 1:  # its view holds it too
            return True
    # Any other base lends memory that it may have lent before: a buffer, a capsule or a tensor.
    return not (owner[0].flags.owndata or type(owner[0].base) is bytes)


def _tensor_is_shared(holder: list[Any], index: int) -> bool:
    torch = sys.modules["torch"]
    if type(holder[index]) is not torch.Tensor or holder[index].is_nested:
        return True
    try:
        return _is_foreign(holder[index]) or _users(holder, index) not in _users_when_private()
    except (RuntimeError, NotImplementedError):  # it has no single storage, as when sparse
        return True


def _is_foreign(tensor: Any) -> bool:
    """Return whether a tensor's memory is borrowed, was lent to NumPy, or is open to processes."""
    storage = tensor.untyped_storage()
    return not storage.resizable() or (tensor.is_cpu and storage.is_shared())


def _users(holder: list[Any], index: int) -> tuple[int, ...]:
    """Count the references, from Python and from C++, to a tensor, its storage and its base."""
    storage, base = [holder[index].untyped_storage()], [holder[index]._base]
    counts = (
        holder[index]._use_count(),
        _references(storage, 0),
        sys.modules["torch"]._C._storage_Use_Count(storage[0]._cdata),
    )
    return counts if base[0] is None else (*counts, _references(base, 0), base[0]._use_count())


@cache
def _users_when_private() -> tuple[tuple[int, ...], ...]:
    """Return the counts of a new tensor and of the only view of one, which vary with versions."""
    torch = sys.modules["torch"]
    with torch.inference_mode(False):
        probes = [torch.empty(2, device="cpu"), torch.empty(2, device="cpu")[1:]]
    return _users(probes, 0), _users(probes, 1)
