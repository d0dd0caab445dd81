"""CUDA C++ to cubins, through NVRTC and a cache on disk. None of this needs a driver.

cuda.core has both, but it needs newer bindings than PyTorch installs, and takes a second to import.
"""

import functools
import hashlib
import importlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from streamrt._model.errors import CompileError
from streamrt._support import log

nvrtc: Any = importlib.import_module("cuda.bindings.nvrtc")

_OPTIONS = (
    "--std=c++17",
    "--fmad=false",  # A contracted multiply and add would differ from the CPU's result.
    "--generate-line-info",
    "--no-cache",  # NVRTC's own cache would start the driver.
)
_DIGEST_SIZE = hashlib.sha256().digest_size


@dataclass(frozen=True, slots=True)
class Source:
    """A file of CUDA C++. It may include what is in kernels/, such as "cuda/map.cuh"."""

    name: str
    text: str
    options: tuple[str, ...] = ()
    headers: tuple[tuple[str, str], ...] = ()
    """The names and texts of more files to include."""
    entry: str | None = None
    """The C++ name of a function whose symbol `entry_point` is to find."""


def _call(function: Callable[..., Any], *arguments: object) -> Any:
    status, *results = function(*arguments)
    if status:
        raise CompileError(f"{function.__name__} failed with {status.name}")
    return results[0] if len(results) == 1 else results


@functools.cache
def version() -> tuple[int, int]:
    """Return NVRTC's version. The bindings raise RuntimeError if they cannot find it."""
    major, minor = _call(nvrtc.nvrtcVersion)
    return major, minor


@functools.cache
def architectures() -> tuple[int, ...]:
    """Return the architectures that NVRTC builds for, such as 90 for sm_90."""
    return tuple(_call(nvrtc.nvrtcGetSupportedArchs))


@functools.cache
def _headers() -> dict[bytes, bytes]:
    root = Path(__file__).parents[2] / "kernels"
    paths = [root / "elements.h", *sorted(root.glob("cuda/*.cuh"))]
    return {path.relative_to(root).as_posix().encode(): path.read_bytes() for path in paths}


@functools.cache
def _toolchain() -> bytes:
    return hashlib.sha256(repr((version(), _OPTIONS, _headers())).encode()).digest()


def build(source: Source, architecture: int) -> tuple[bytes, str]:
    """Compile a source, and return its cubin and the compiler's log. Blocks."""
    return _compile(source, architecture)[:2]


def _compile(source: Source, architecture: int) -> tuple[bytes, str, bytes]:
    headers = _headers() | {name.encode(): text.encode() for name, text in source.headers}
    entry = source.entry and source.entry.encode()
    options = [f"--gpu-architecture=sm_{architecture}", *_OPTIONS, *source.options]
    program = _call(
        nvrtc.nvrtcCreateProgram,
        source.text.encode(),
        f"{source.name}.cu".encode(),
        len(headers),
        list(headers.values()),
        list(headers),
    )
    try:
        if entry:
            _call(nvrtc.nvrtcAddNameExpression, program, entry)
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        output = bytearray(_call(nvrtc.nvrtcGetProgramLogSize, program))
        _call(nvrtc.nvrtcGetProgramLog, program, output)
        report = output.decode(errors="replace").rstrip("\0\n")
        if status:
            raise CompileError(f"{source.name} did not compile ({status.name}):\n{report}")
        image = bytearray(_call(nvrtc.nvrtcGetCUBINSize, program))
        _call(nvrtc.nvrtcGetCUBIN, program, image)
        symbol = _call(nvrtc.nvrtcGetLoweredName, program, entry) if entry else b""
        return bytes(image), report, symbol
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cache_directory() -> Path | None:
    """Return where cubins are kept, or None for a user who has no home."""
    if chosen := os.environ.get("STREAMRT_CACHE"):
        return Path(chosen) / "cuda"
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "streamrt/cuda"
    except RuntimeError:
        return None


def cubin(source: Source, architecture: int) -> bytes:
    """Return a source's cubin, from the cache if it is there and whole. Blocks."""
    return _cached(source, architecture, lambda: build(source, architecture)[0])


def entry_point(source: Source, architecture: int) -> tuple[bytes, bytes]:
    """Return the symbol of a source's `entry` and its cubin, which are cached together. Blocks."""

    def both() -> bytes:
        image, _, symbol = _compile(source, architecture)
        return symbol + b"\0" + image

    symbol, _, image = _cached(source, architecture, both).partition(b"\0")
    return symbol, image


def _cached(source: Source, architecture: int, make: Callable[[], bytes]) -> bytes:
    directory = cache_directory()
    if directory is None:
        return make()
    key = hashlib.sha256(_toolchain() + repr((source, architecture)).encode())
    path = directory / key.hexdigest()
    # The driver trusts an image's own lengths, so a damaged one must never reach it.
    with suppress(OSError):
        stored = path.read_bytes()
        digest, image = stored[:_DIGEST_SIZE], stored[_DIGEST_SIZE:]
        if digest == _seal(path, image):
            return image
    image = make()
    try:
        _replace(path, _seal(path, image) + image)
    except OSError as error:
        log.debug("a cubin was not cached", path=str(path), reason=str(error))
    return image


def _seal(path: Path, image: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + image).digest()


def _replace(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        draft = Path(directory, path.name)
        draft.write_bytes(content)
        draft.replace(path)
