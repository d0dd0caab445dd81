"""DLPack capsules, to and from layouts.

A deleter may be called on any thread, without the GIL, and while the interpreter exits, so none
is written here. NumPy makes the capsules that go out, and we relabel them. One that comes in is
kept as it is, and its own destructor calls the producer's deleter when we drop it.

cuda.core's StridedMemoryView reads capsules too, but it is slow to import and absent on macOS.
"""

import ctypes
from types import SimpleNamespace

import numpy as np

from streamrt._model import dtypes
from streamrt._model.extent import Extent
from streamrt._model.layout import contiguous, strided

VERSION = (1, 0)
CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13

_READ_ONLY, _COPIED = 1, 2
_CODES = {"i": 0, "u": 1, "f": 2, "b": 6}
_BFLOAT16 = (4, 16, 1)
_DTYPES = {(_CODES[dtype.kind], 8 * dtype.itemsize, 1): dtype for dtype in dtypes.NATIVE}
_LABELS = {dtype: label for label, dtype in _DTYPES.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own, since other libraries set the types of `pythonapi`'s shared ones.
_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _open(capsule: object) -> tuple[_Tensor, int]:
    """Return a capsule's tensor and flags. The tensor lives only as long as the capsule."""
    if _is_named(capsule, b"dltensor"):
        return _Tensor.from_address(_pointer(capsule, b"dltensor")), _READ_ONLY  # it cannot say
    if not _is_named(capsule, b"dltensor_versioned"):
        raise BufferError(f"__dlpack__ returned {capsule!r}, which is not an unused DLPack capsule")
    managed = _Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
    if managed.major != VERSION[0]:
        raise BufferError(f"the array speaks DLPack {managed.major}, and streamrt only 0 and 1")
    return managed.tensor, managed.flags


def read(capsule: object, dtype: dtypes.DType | None = None) -> Extent:
    """Return what a capsule describes, if kernels can work on it. `dtype` overrides its own."""
    tensor, flags = _open(capsule)
    if dtype is None:
        label = tensor.code, tensor.bits, tensor.lanes
        dtype = dtypes.bfloat16() if label == _BFLOAT16 else _DTYPES.get(label)
    if dtype is None:
        raise TypeError(
            f"the array's dtype (DLPack code {tensor.code}, {tensor.bits} bits) is not supported; "
            f"convert it to one of {dtypes.NAMES}"
        )
    shape = tuple(tensor.shape[: tensor.ndim])
    if tensor.strides:
        strides = tuple(dtype.itemsize * step for step in tensor.strides[: tensor.ndim])
    else:
        strides = contiguous(dtype, shape).strides
    layout = strided(dtype, shape, strides, bool(flags & _READ_ONLY))
    address = (tensor.data or 0) + tensor.byte_offset
    if layout.size and address % dtype.itemsize:
        raise BufferError(
            f"the array's elements are not aligned to {dtype.itemsize} bytes; import a copy of it"
        )
    return Extent(address, layout)


def mark_copied(capsule: object) -> None:
    """Tell the consumer of a versioned capsule that it has the memory to itself."""
    _Versioned.from_address(_pointer(capsule, b"dltensor_versioned")).flags |= _COPIED


def make(
    extent: Extent, device: tuple[int, int], owner: object, *, versioned: bool, read_only: bool
) -> object:
    """Return a capsule that keeps `owner` until its consumer has let go."""
    layout = extent.layout
    interface = {
        "version": 3,
        "data": (extent.address or layout.dtype.itemsize, read_only),  # NumPy refuses a null
        "typestr": np.dtype(f"u{layout.dtype.itemsize}").str,
        "shape": layout.shape,
        "strides": None if layout.contiguous else layout.strides,
    }
    lender = SimpleNamespace(__array_interface__=interface, owner=owner)
    # The array may point at device memory. It gets no name, so that no debugger prints it.
    capsule = np.asarray(lender).__dlpack__(max_version=VERSION if versioned else None)
    tensor, _ = _open(capsule)
    tensor.code, tensor.bits, tensor.lanes = _LABELS.get(layout.dtype, _BFLOAT16)
    tensor.device_type, tensor.device_id = device
    if not layout.size:
        tensor.data = None
    return capsule
