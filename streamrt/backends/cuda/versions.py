"""Which driver, cuda-bindings and NVRTC work together, and what to install when they do not."""

import importlib
import re
from typing import TypeAlias

Version: TypeAlias = tuple[int, ...]

OLDEST_DRIVER = (12, 4)
OLDEST_BINDINGS = (12, 9, 4)
OLDEST_NVRTC = (12, 4)


def bindings() -> Version:
    """Return the version of cuda-bindings."""
    text = importlib.import_module("cuda.bindings").__version__
    return tuple(map(int, re.findall(r"\d+", text)[:3]))


def dotted(version: Version) -> str:
    """Return a version as people write it."""
    return ".".join(map(str, version))


def mismatch(driver: Version, bindings: Version, nvrtc: Version | None) -> str | None:
    """Return why a set of versions cannot work, with the remedy. `nvrtc` is None if it is missing.

    A driver serves the libraries of its own major version and of earlier ones.
    """
    supports = f"the NVIDIA driver supports only CUDA {dotted(driver)}"
    if driver < OLDEST_DRIVER:
        return f"{supports}; install driver 550 or later"
    install = f"pip install 'streamrt[{'gpu-cu12' if driver[0] == 12 else 'gpu'}]'"
    too_new = [
        f"{name} is {dotted(version)}"
        for name, version in (("cuda-bindings", bindings), ("NVRTC", nvrtc))
        if version and version[0] > driver[0]
    ]
    if too_new:
        # The two NVRTC packages install side by side, and the newer one is loaded.
        remove = "pip uninstall nvidia-cuda-nvrtc nvidia-cuda-runtime; "
        remedy = remove + install if nvrtc and nvrtc[0] > driver[0] else install
        return f"{supports}, but {' and '.join(too_new)}; upgrade the driver, or run: {remedy}"
    if bindings[0] == 12:  # Another library probably pins them, so the remedy leaves them at 12.
        install = "pip install 'streamrt[gpu-cu12]'"
    if bindings < OLDEST_BINDINGS:
        return f"cuda-bindings {dotted(bindings)} is too old; run: {install}"
    if nvrtc is None:
        return f"NVRTC, the CUDA compiler, is not installed; run: {install}"
    if nvrtc < OLDEST_NVRTC:
        return f"NVRTC {dotted(nvrtc)} is too old; run: {install}"
    return None
