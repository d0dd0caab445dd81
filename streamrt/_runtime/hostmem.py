"""Host memory: pinned arrays, and copies on the host that keep off the event loop."""

import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from streamrt._model.extent import Extent
from streamrt._model.layout import Layout, cut
from streamrt._runtime import janitor
from streamrt._runtime.blocks import block_size
from streamrt._runtime.device import Device
from streamrt._runtime.signals import lock

Array: TypeAlias = NDArray[Any]

SMALL = 512 << 10
"""Bytes that are quicker to copy on the spot than to hand to a thread."""

_PIECE = 2 << 20


class _PinnedBlock:
    """Owns pinned memory on behalf of the arrays that view it."""

    def __init__(self, device: Device, address: int, size: int) -> None:
        self.device_type = device.type
        self._give_back = partial(device._pinned.give, address, size)

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not exiting():
            janitor.later(partial(_locked, self._give_back))


def _locked(function: partial[None]) -> None:
    with lock:
        function()


def pinned_array(device: Device, layout: Layout) -> Array:
    """Return an array in pinned memory. Blocks."""
    size = block_size(layout.nbytes or 1)
    with lock:
        address = device._pinned.take(size)
    address = address or device._pinned.grow(size)
    return Extent(address, layout).array(_PinnedBlock(device, address, size))


def is_pinned(array: Array, device: Device) -> bool:
    """Whether a device can copy an array's bytes as they lie."""
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    owner = getattr(base, "owner", None)
    return isinstance(owner, _PinnedBlock) and owner.device_type == device.type


def is_masked(array: object) -> bool:
    """Whether it is a masked array. Asking NumPy would import `numpy.ma`, which is slow."""
    return isinstance(array, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ()))


class HostCopier:
    """Copies between arrays, in pieces, so that a cancelled task can take its array back."""

    def __init__(self) -> None:
        self.cancelled = False
        self._copying = threading.Lock()

    def copy(self, target: Array, source: Array) -> None:
        """Copy unless cancelled. NumPy lets go of the GIL meanwhile."""
        for piece in cut(target.shape, target.itemsize, _PIECE):
            with self._copying:
                if self.cancelled:
                    return
                np.copyto(target[piece], source[piece], casting="equiv")

    def cancel(self) -> None:
        """Stop copying. No byte is written once this has returned."""
        self.cancelled = True
        with self._copying:
            pass
