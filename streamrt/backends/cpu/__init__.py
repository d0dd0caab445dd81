"""The CPU as an asynchronous device: native queues, served by one pool of threads."""

from importlib.util import find_spec
from pathlib import Path

if find_spec(f"{__name__}._native") is None:
    raise ImportError(
        f"streamrt was imported from the source checkout in {Path(__file__).parents[3]}, where its"
        " extension has not been built for this Python. Python looks in the current folder first,"
        " so a checkout hides an installed streamrt. To use the one that `pip install .` installed,"
        " start Python in another folder or with -P. To use the checkout, run `make build` there"
        " and start .venv/bin/python"
    )

from streamrt.backends.cpu._backend import CpuBackend
from streamrt.backends.protocol import Backend

__all__ = ["create"]


def create() -> Backend:
    """Return the CPU back end. Its threads start when the first device is opened."""
    return CpuBackend()
