"""Tensors' bytes: their digests, and the folder beside a log that stores each of them once."""

import hashlib
import re
import stat
import threading
from collections import Counter
from pathlib import Path

import numpy as np

from streamrt._model.dtypes import FLOATS
from streamrt._model.errors import FormatError
from streamrt._model.layout import Layout, strided
from streamrt._runtime.hostmem import Array


def folder_of(log: Path) -> Path:
    """Return where the values of a log are."""
    if log.is_dir():
        raise FormatError(f"{log} is a folder; name the log, such as run.jsonl")
    if log.suffix == ".values":
        raise FormatError(f"{log} is named like a folder of values; name the log .jsonl")
    return log.with_suffix(".values")


def is_value(path: Path) -> bool:
    """Whether a file is named as a stored value is."""
    return re.fullmatch(r"[0-9a-f]{32}\.bin", path.name) is not None


def unrepeated(layout: Layout) -> Layout:
    """Return a layout without its broadcasting, which is the form that is stored and digested."""
    axes = zip(layout.shape, layout.strides, strict=True)
    shape = tuple(count if stride else min(count, 1) for count, stride in axes)
    return strided(layout.dtype, shape, layout.strides)


def name_of(array: Array) -> str:
    """Return the name of a contiguous array's exact bytes."""
    return hashlib.sha256(_bytes(array)).hexdigest()[:32]


def nans(array: Array) -> Array | None:
    """Return where an array is NaN, if it is anywhere."""
    if array.dtype not in FLOATS:
        return None
    with np.errstate(invalid="ignore"):
        found = np.isnan(array)
    return found if found.any() else None


def _bytes(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def digest(array: Array) -> str:
    """Return the digest of a contiguous array, for which all NaNs are one."""
    if (found := nans(array)) is not None:
        bits = array.view(f"u{array.itemsize}")
        array = np.where(found, np.iinfo(bits.dtype).max, bits)
    return name_of(array)


def load(folder: Path, name: str, nbytes: int | None = None) -> bytes:
    """Return a stored value, or raise OSError. `name` is hex digits, and links are refused."""
    if folder.is_symlink():
        raise FormatError(f"{folder} is a link, which could lead anywhere; put the folder there")
    path = folder / f"{name}.bin"
    found = path.lstat()
    if not stat.S_ISREG(found.st_mode):
        raise FormatError(f"{path} is not a plain file, and could lead outside the trace's folder")
    if nbytes is not None and found.st_size != nbytes:
        raise FormatError(f"{path} has {found.st_size:,} bytes, but its tensor has {nbytes:,}")
    return path.read_bytes()


class Store:
    """The folder that a recording fills. A value is pinned from `put` until `mentions`."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, exist_ok=True)
        self.closed = False
        self._folder = folder
        self._lock = threading.Lock()
        self._pins: Counter[str] = Counter()
        self._parts: dict[str, int] = {}
        self._uncounted: dict[str, int] = {}
        self._unpinned: Counter[str] = Counter()

    def put(self, array: Array) -> str:
        """Store an array, and return its name. Blocks."""
        name = name_of(array)
        path = self._folder / f"{name}.bin"
        with self._lock:
            if name not in self._parts and not self.closed:
                try:
                    path.write_bytes(_bytes(array))
                except OSError:
                    path.unlink(missing_ok=True)
                    raise
                self._parts[name], self._uncounted[name] = 0, array.nbytes
            self._pins[name] += 1
        return name

    def wait_for_writes(self, timeout: float) -> None:
        """Once closed, wait for a value that is being written. No other will be."""
        if self._lock.acquire(timeout=timeout):
            self._lock.release()

    def mentions(self, names: list[str], part: int) -> int:
        """Note that a part of the log refers to values, and return the bytes that are new."""
        size = 0
        for name in names:  # no lock, which a long write may hold: the pin keeps the name
            self._parts[name] = part
            size += self._uncounted.pop(name, 0)
        self._unpinned.update(names)
        return size

    def drop_before(self, part: int) -> None:
        """Delete the values that only earlier parts refer to."""
        with self._lock:
            self._pins -= self._unpinned
            self._unpinned.clear()
            for name, last in list(self._parts.items()):
                if last < part and name not in self._pins:
                    del self._parts[name]
                    (self._folder / f"{name}.bin").unlink(missing_ok=True)
