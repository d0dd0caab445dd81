"""Where the files of a trace lie, and making room for a new one."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from streamrt._model.errors import FormatError

PathLike: TypeAlias = str | os.PathLike[str]


def folder_of(log: Path) -> Path:
    """Return where the values of a log are."""
    if log.is_dir():
        raise FormatError(f"{log} is a folder; name the log, such as run.jsonl")
    if log.suffix == ".values":
        raise FormatError(f"{log} is named like a folder of values; name the log .jsonl")
    return log.with_suffix(".values")


def _is_value(path: Path) -> bool:
    """Whether a file is named as a stored value is."""
    return re.fullmatch(r"[0-9a-f]{32}\.bin", path.name) is not None


def _values_of(path: Path) -> list[Path]:
    folder = folder_of(path)
    return [each for each in folder.iterdir() if _is_value(each)] if folder.is_dir() else []


def refuse_existing(path: Path) -> None:
    """Raise if a trace is at a path, or the values of one are."""
    if path.exists() or _values_of(path):
        remedy = "choose another name, or pass --overwrite (in Python, overwrite=True)"
        found = path if path.exists() else folder_of(path)
        raise FileExistsError(f"{found} exists already; {remedy}")


def clear_values(path: Path) -> None:
    """Delete the values of a trace that is being replaced, and nothing else."""
    folder = folder_of(path)
    if folder.is_symlink():
        folder.unlink()
    for each in _values_of(path):
        each.unlink()
    with suppress(OSError):
        folder.rmdir()
