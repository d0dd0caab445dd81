"""The CUDA back end, on the driver API. See docs/cuda.md."""

import ctypes
import importlib.util
from pathlib import Path

from streamrt.backends.protocol import Backend, UnavailableError


def create() -> Backend:
    """Return the back end, or raise UnavailableError with the reason and the remedy."""
    # Most machines have no driver, and should not pay for importing the bindings to learn that.
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        if Path("/dev/nvidiactl").exists():
            reason = f"the NVIDIA driver's library does not load ({error}); reinstall the driver"
            raise UnavailableError(reason, present=True) from error
        raise UnavailableError("no NVIDIA driver is installed", present=False) from error
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        reason = (
            "cuda-bindings is not installed; run: pip install 'streamrt[gpu]', "
            "or 'streamrt[gpu-cu12]' for a driver older than 580"
        )
        raise UnavailableError(reason, present=True)

    from streamrt.backends.cuda.backend import CudaBackend

    return CudaBackend()
