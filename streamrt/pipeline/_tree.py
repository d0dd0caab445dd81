"""The arrays and tensors inside an item's tuples, lists and dicts."""

import asyncio
import copy
import sys
from collections.abc import Callable
from typing import Any

import anyio.to_thread
import numpy as np

from streamrt._ops import elementwise
from streamrt._runtime.tensor import Tensor

ATOMS = frozenset({bool, bytes, complex, float, int, str, type(None)})
"""Types with nothing inside, for which callers may skip the walk."""

_LOOP_COPY = 256 << 10
"""Bytes that the event loop may copy itself. More would take longer than a trip to a thread."""


class _Hole:
    """Stands where a leaf was taken out."""


class Tree:
    """A value taken apart. Change `leaves` in place, then `build` it again in new containers."""

    __slots__ = ("_frame", "leaves")

    def __init__(self, value: object) -> None:
        self.leaves: list[Any] = []
        self._frame = _rebuild(value, (np.ndarray, Tensor), self._take)

    def _take(self, leaf: object) -> _Hole:
        self.leaves.append(leaf)
        return _Hole()

    def build(self) -> Any:
        """Return the value, with the leaves as they are now."""
        if not self.leaves:
            return self._frame
        leaves = iter(self.leaves)
        return _rebuild(self._frame, (_Hole,), lambda _: next(leaves))

    @property
    def tensors(self) -> list[Tensor]:
        """The leaves that are on a device."""
        return [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]

    def detach(self) -> None:
        """Copy every leaf that its maker might write again, such as a reused buffer.

        An array is spared if this tree alone refers to it, so drop the original value first.
        Nothing tells who else has a view of a tensor, so tensors are always copied.
        """
        self._copy_tensors()
        self._copy_arrays(self._shared_arrays())

    async def detach_on_loop(self) -> None:
        """Like `detach`, with large arrays left to a thread."""
        self._copy_tensors()
        shared = self._shared_arrays()
        if sum(self.leaves[index].nbytes for index in shared) > _LOOP_COPY:
            await anyio.to_thread.run_sync(self._copy_arrays, shared)
        else:
            self._copy_arrays(shared)

    def _copy_tensors(self) -> None:
        self.leaves = [elementwise.copy(x) if isinstance(x, Tensor) else x for x in self.leaves]

    def _shared_arrays(self) -> list[int]:
        return [index for index in range(len(self.leaves)) if _is_shared(self.leaves, index)]

    def _copy_arrays(self, indices: list[int]) -> None:
        for index in indices:
            self.leaves[index] = self.leaves[index].copy(order="K")

    async def download(self) -> None:
        """Turn the tensors into arrays."""
        self.leaves = [await x.numpy() if isinstance(x, Tensor) else x for x in self.leaves]

    async def wait(self) -> None:
        """Wait for the tensors, and raise if one is spoiled."""
        for tensor in self.tensors:
            await tensor.wait()


def on_host(value: Any) -> Any:
    """From a thread with no event loop, return a value with arrays in place of its tensors."""
    if type(value) in ATOMS or type(value) is np.ndarray:
        return value
    tree = Tree(value)
    if not tree.tensors:
        return value
    asyncio.run(tree.download())
    return tree.build()


def writable(value: Any) -> Any:
    """Return a value with copies in place of its read-only arrays."""
    return _rebuild(value, (np.ndarray,), lambda x: x if x.flags.writeable else x.copy(order="K"))


def _rebuild(value: Any, kinds: tuple[type, ...], change: Callable[[Any], object]) -> Any:
    kind = type(value)
    if kind in ATOMS:
        return value
    if isinstance(value, kinds):
        return change(value)
    if not isinstance(value, tuple | list | dict):
        return value
    old = list(value.values()) if isinstance(value, dict) else value
    new = [x if type(x) in ATOMS else _rebuild(x, kinds, change) for x in old]
    if kind is list or kind is tuple:
        return kind(new)
    if kind is dict:
        return dict(zip(value, new, strict=True))
    # A subclass may be hard to construct, so it is left alone unless something in it changed.
    if all(before is after for before, after in zip(old, new, strict=True)):
        return value
    if isinstance(value, tuple):
        return getattr(kind, "_make", kind)(new)
    clone = copy.copy(value)
    for key, member in zip(value if isinstance(value, dict) else range(len(new)), new, strict=True):
        clone[key] = member
    return clone


def _references(holder: list[Any], index: int) -> int:
    return sys.getrefcount(holder[index])


_ONLY_THE_LIST = _references([object()], 0)


def _is_shared(leaves: list[Any], index: int) -> bool:
    """Whether a leaf is an array whose memory something besides the list can reach and change."""
    if not isinstance(leaves[index], np.ndarray):
        return False
    if _references(leaves, index) > _ONLY_THE_LIST:
        return True
    owner = [leaves[index].base]
    while isinstance(owner[0], np.ndarray):
        if _references(owner, 0) > _ONLY_THE_LIST + 1:  # its view holds it too
            return True
        owner[0] = owner[0].base
    return not isinstance(owner[0], bytes | None)
