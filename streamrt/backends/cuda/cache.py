"""Compiled code on disk, which every process of a user shares."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from streamrt._support import log
from streamrt._support.files import atomic_write

_DIGEST_SIZE = hashlib.sha256().digest_size


def directory() -> Path | None:
    """Return where entries are kept, or None for a user who has no home."""
    if chosen := os.environ.get("STREAMRT_CACHE"):
        return Path(chosen) / "cuda"
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "streamrt/cuda"
    except RuntimeError:
        return None


def fetch(key: bytes, make: Callable[[], bytes]) -> bytes:
    """Return a key's entry if it is there and whole, and otherwise make and keep it. Blocks."""
    if (folder := directory()) is None:
        return make()
    path = folder / hashlib.sha256(key).hexdigest()
    # The driver trusts an image's own lengths, so a damaged one must never reach it.
    with suppress(OSError):
        stored = path.read_bytes()
        digest, content = stored[:_DIGEST_SIZE], stored[_DIGEST_SIZE:]
        if digest == _seal(path, content):
            return content
    content = make()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(_seal(path, content) + content)
    except OSError as error:
        log.debug("a cubin was not cached", path=str(path), reason=str(error))
    return content


def _seal(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()
