"""Tensors: typed, shaped views of device memory."""

from typing import Any, ClassVar, NoReturn, Protocol, SupportsIndex, final

import numpy as np

from streamrt._model.dtypes import DType
from streamrt._model.layout import Layout, Shape, ShapeLike, contiguous, resolve_shape, strided
from streamrt._model.site import caller
from streamrt._runtime import ambient, submit, transfer, waiting
from streamrt._runtime.device import Device, DeviceLike
from streamrt._runtime.hostmem import Array
from streamrt._runtime.leases import Lease
from streamrt._runtime.regions import Region


class _Interop(Protocol):
    """What streamrt._interop, a layer above, does for a tensor."""

    def export(
        self,
        tensor: "Tensor",
        stream: int | None,
        max_version: tuple[int, int] | None,
        dl_device: tuple[int, int] | None,
        copy: bool | None,
    ) -> object: ...

    def device_label(self, region: Region) -> tuple[int, int]: ...

    def refuse_tensor_wait(self, region: Region) -> None: ...


@final
class Tensor:
    """An array on a device. Make one with `upload`, `empty`, `zeros`, `full` or an operator.

    Its bytes may still be on their way, so all that reads them is awaited. Views share its
    memory, which is freed once the last view is gone and the last command on it has finished.
    """

    __slots__ = ("__weakref__", "_lease", "_region")

    _interop: ClassVar[_Interop]

    def __init__(self, region: Region, lease: Lease) -> None:
        self._region = region
        self._lease = lease

    @property
    def shape(self) -> Shape:
        """The size of each dimension."""
        return self._region.layout.shape

    @property
    def dtype(self) -> DType:
        """The NumPy dtype of the elements."""
        return self._region.layout.dtype

    @property
    def device(self) -> Device:
        """The device that holds the memory."""
        return self._region.device

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._region.layout.size

    @property
    def nbytes(self) -> int:
        """The bytes that the elements take."""
        return self._region.layout.nbytes

    async def wait(self) -> None:
        """Wait for the commands that write this tensor. Raise StreamError if it is spoiled."""
        self._interop.refuse_tensor_wait(self._region)
        await waiting.written(self._region)

    async def numpy(self, out: Array | None = None) -> Array:
        """Wait for the commands that write this tensor, and return a copy, in `out` if given."""
        if out is None:
            out = np.empty(self.shape, self.dtype)
        elif not isinstance(out, np.ndarray):
            raise TypeError(f"out must be a NumPy array, not {type(out).__name__}")
        elif out.dtype != self.dtype:
            raise TypeError(f"out has dtype {out.dtype}, but the tensor has {self.dtype}")
        elif out.shape != self.shape:
            raise ValueError(f"out has shape {out.shape}, but the tensor has {self.shape}")
        elif not out.flags.writeable:
            raise ValueError("out is a read-only array")
        self._interop.refuse_tensor_wait(self._region)
        await transfer.download(self._region, np.asarray(out), caller())
        return out

    async def item(self) -> Any:
        """Wait for a tensor of one element, and return it as a Python number."""
        if self.size != 1:
            raise ValueError(f"item() needs one element, not shape {self.shape}; use numpy()")
        return (await self.numpy()).item()

    def to(self, device: DeviceLike) -> "Tensor":
        """Return a copy on another device, made on its current stream; or this tensor, if there."""
        device = ambient.resolve_device(device)
        if device is self.device:
            return self
        target = ambient.target_for(device, None)
        result = Tensor(*submit.allocate(target, device, contiguous(self.dtype, self.shape)))
        transfer.copy_across(target, self._region, result._region, caller())
        return result

    def _view(self, offset: int, layout: Layout) -> "Tensor":
        return Tensor(self._region.view(offset, layout), self._lease)

    def __getitem__(self, key: object) -> "Tensor":
        """Return a view, by integers, slices, `...` and None."""
        return self._view(*self._region.layout.index(key))

    def reshape(self, shape: ShapeLike, *more: SupportsIndex) -> "Tensor":
        """Return a view of another shape. If the elements would have to move, raise ValueError."""
        return self._view(0, self._region.layout.reshape(_spread(shape, more)))

    def transpose(self, axes: ShapeLike | None = None, *more: SupportsIndex) -> "Tensor":
        """Return a view with the axes in another order, by default reversed."""
        order = None if axes is None else _spread(axes, more)
        return self._view(0, self._region.layout.transpose(order))

    def broadcast_to(self, shape: ShapeLike) -> "Tensor":
        """Return a view repeated to fill a shape. Repeated elements cannot be written."""
        return self._view(0, self._region.layout.broadcast_to(resolve_shape(shape)))

    def readonly(self) -> "Tensor":
        """Return a view that counts as only read, by calls, `torch.call`, `external` and kernels.

        Its readers run side by side, and no failure or cancel of theirs spoils it. It is refused
        as an output.
        """
        layout = self._region.layout
        return self._view(0, strided(layout.dtype, layout.shape, layout.strides, frozen=True))

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Share the memory with another library. Its last write must have been awaited."""
        return self._interop.export(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._interop.device_label(self._region)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<streamrt.Tensor {self.dtype}{list(self.shape)} on {self.device}>"

    # Python would give each of these a meaning, and an answer that ignores the pending work.

    def __bool__(self) -> NoReturn:
        raise TypeError("a tensor may still be being written; use `await tensor.item()`")

    __int__ = __float__ = __bool__

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise TypeError("a tensor may still be being written; use `await tensor.numpy()`")

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError(
            "tensors have no == or !=; use streamrt.equal or streamrt.not_equal on the device, "
            "or compare the arrays from `await tensor.numpy()`"
        )

    __hash__ = object.__hash__

    def __setitem__(self, key: object, value: object) -> NoReturn:
        raise TypeError("write to part of a tensor with `streamrt.copy(x, out=tensor[...])`")

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a tensor cannot be pickled or copied by Python; "
            "use `await tensor.numpy()` or `streamrt.copy(tensor)`"
        )


def _spread(first: Any, more: tuple[SupportsIndex, ...]) -> Any:
    """Accept both f((2, 3)) and f(2, 3), as NumPy's methods do."""
    return (first, *more) if more else first
