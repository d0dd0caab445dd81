"""Looking for NaNs in what a Python call is given besides our tensors."""

import cmath
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from typing import Any

import numpy as np

from streamrt._support.containers import leaves
from streamrt._support.ownership import is_torch_tensor


def have_nan(arguments: Sequence[object]) -> bool:
    """Return whether any number, array or PyTorch tensor among some arguments has a NaN. Blocks."""
    with suppress(Exception):  # The walk runs the program's code, and must not fail its call.
        return bool(leaves(tuple(arguments), _has_nan, records=is_dataclass))
    return False


def _has_nan(value: Any) -> bool:
    if isinstance(value, tuple | list | dict):  # the walk passes over plain numbers
        members = value.values() if isinstance(value, dict) else value
        return any(isinstance(each, float | complex) and cmath.isnan(each) for each in members)
    with suppress(TypeError, RuntimeError):  # such as text, or a tensor that holds no data
        if isinstance(value, np.ndarray | np.generic):
            return bool(np.isnan(value).any())
        if is_torch_tensor(value):
            return bool(value.isnan().any())
    return False
