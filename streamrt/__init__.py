"""Asynchronous streams and events for Python, on CUDA and on the CPU.

Whatever crosses between NumPy and a Tensor is awaited. Everything else is enqueued and returns
at once. Importing this starts no thread, touches no driver and configures no logging.
"""

# ruff: noqa: A004

from importlib import import_module as _import
from typing import TYPE_CHECKING as _TYPE_CHECKING

from streamrt import testing
from streamrt._control.flow import If, While
from streamrt._control.handle import Handle
from streamrt._control.net import Net, capture
from streamrt._interop.imports import from_dlpack
from streamrt._interop.kernel import Kernel
from streamrt._interop.pool import StreamPool
from streamrt._interop.signature import In, InOut, Out
from streamrt._interop.wait import wait
from streamrt._model.dtypes import accumulate_type
from streamrt._model.errors import (
    CompileError,
    DeviceLostError,
    FormatError,
    LoopLimitError,
    OutOfMemoryError,
    OverloadError,
    RaceError,
    StreamError,
    StreamrtError,
)
from streamrt._ops.creation import empty, full, zeros
from streamrt._ops.elementwise import (
    add,
    cast,
    copy,
    equal,
    greater,
    greater_equal,
    less,
    less_equal,
    logical_and,
    logical_not,
    logical_or,
    maximum,
    minimum,
    multiply,
    not_equal,
    subtract,
)
from streamrt._ops.gradients import maximum_grad, minimum_grad
from streamrt._ops.reductions import all, any, max, mean, min, minmax, sum
from streamrt._ops.uploads import pinned, upload
from streamrt._quantize.convert import dequantize, quantize
from streamrt._quantize.qtensor import QTensor
from streamrt._runtime.ambient import DeviceGuard, StreamGuard, current_device, current_stream
from streamrt._runtime.device import Device, DeviceStatus, device, devices
from streamrt._runtime.event import Event
from streamrt._runtime.stream import Stream
from streamrt._runtime.tensor import Tensor
from streamrt.backends.registry import register_backend

if _TYPE_CHECKING:
    from streamrt import caffe2 as caffe2
    from streamrt import ray as ray
    from streamrt import torch as torch
    from streamrt import trace as trace
    from streamrt.pipeline import Pipeline, Stage
else:

    def __getattr__(name: str) -> object:
        """Load on first use the features whose dependencies are slow to import, or optional."""
        if name in {"Pipeline", "Stage"}:
            return getattr(_import("streamrt.pipeline"), name)
        if name in {"caffe2", "ray", "torch", "trace"}:
            return _import(f"streamrt.{name}")
        raise AttributeError(f"module 'streamrt' has no attribute {name!r}")


__version__ = "0.1.0"

__all__ = [
    "CompileError",
    "Device",
    "DeviceGuard",
    "DeviceLostError",
    "DeviceStatus",
    "Event",
    "FormatError",
    "Handle",
    "If",
    "In",
    "InOut",
    "Kernel",
    "LoopLimitError",
    "Net",
    "Out",
    "OutOfMemoryError",
    "OverloadError",
    "Pipeline",
    "QTensor",
    "RaceError",
    "Stage",
    "Stream",
    "StreamError",
    "StreamGuard",
    "StreamPool",
    "StreamrtError",
    "Tensor",
    "While",
    "accumulate_type",
    "add",
    "all",
    "any",
    "capture",
    "cast",
    "copy",
    "current_device",
    "current_stream",
    "dequantize",
    "device",
    "devices",
    "empty",
    "equal",
    "from_dlpack",
    "full",
    "greater",
    "greater_equal",
    "less",
    "less_equal",
    "logical_and",
    "logical_not",
    "logical_or",
    "max",
    "maximum",
    "maximum_grad",
    "mean",
    "min",
    "minimum",
    "minimum_grad",
    "minmax",
    "multiply",
    "not_equal",
    "pinned",
    "quantize",
    "register_backend",
    "subtract",
    "sum",
    "testing",
    "upload",
    "wait",
    "zeros",
]
