"""CUDA C++ to cubins, through NVRTC and a cache on disk. None of this needs a driver.

cuda.core has both, but it needs newer bindings than PyTorch installs, and takes a second to import.
"""

import functools
import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from streamrt._model.errors import CompileError, StreamrtError
from streamrt.backends.cuda import cache, nvrtc

_OPTIONS = (
    "--std=c++17",
    "--fmad=false",  # A contracted multiply and add would differ from the CPU's result.
    "--generate-line-info",
)

Code: TypeAlias = tuple[bytes, bytes]
"""The symbol of a function, and the cubin that has it."""


@dataclass(frozen=True, slots=True)
class Source:
    """A file of CUDA C++. It may include what is in kernels/, such as "cuda/map.cuh"."""

    name: str
    text: str
    options: tuple[str, ...] = ()
    headers: tuple[tuple[str, str], ...] = ()
    """The names and texts of more files to include."""
    entry: str = ""
    """The C++ name of a function whose symbol `entry_point` is to find."""
    include_path: str = ""
    """The folder of the toolkit's headers."""


@functools.cache
def version() -> tuple[int, int]:
    """Return NVRTC's version. The bindings raise RuntimeError if they cannot find it."""
    major, minor = nvrtc.call(nvrtc.bindings.nvrtcVersion)
    return major, minor


@functools.cache
def architectures() -> tuple[int, ...]:
    """Return the architectures that NVRTC builds for, such as 90 for sm_90."""
    return tuple(nvrtc.call(nvrtc.bindings.nvrtcGetSupportedArchs))


@functools.cache
def _headers() -> dict[bytes, bytes]:
    root = Path(__file__).parents[2] / "kernels"
    paths = [root / "elements.h", *sorted(root.glob("cuda/*.cuh"))]
    return {path.relative_to(root).as_posix().encode(): path.read_bytes() for path in paths}


@functools.cache
def _toolchain() -> bytes:
    return hashlib.sha256(repr((version(), _OPTIONS, _headers())).encode()).digest()


def _key(source: Source, architecture: int) -> bytes:
    installed = _listing(source.include_path) if source.include_path else ()
    return _toolchain() + repr((source, architecture, installed)).encode()


def _listing(folder: str) -> list[tuple[str, int, int]]:
    """Return what changes when another release of some headers is installed in their place."""
    with os.scandir(folder) as entries:
        found = {each.name: each.stat() for each in entries if each.is_file()}
    return sorted((name, file.st_size, file.st_mtime_ns) for name, file in found.items())


def _request(source: Source, architecture: int) -> nvrtc.Request:
    options = [f"--gpu-architecture=sm_{architecture}", *_OPTIONS, *source.options]
    if source.include_path:
        options.append(f"--include-path={source.include_path}")
    if version() >= (12, 9):
        options.append("--no-cache")  # The cache that it has had since then would start the driver.
    return nvrtc.Request(
        f"{source.name}.cu".encode(),
        source.text.encode(),
        _headers() | {name.encode(): text.encode() for name, text in source.headers},
        [option.encode() for option in options],
        source.entry.encode(),
    )


def _image(source: Source, reply: nvrtc.Reply) -> bytes:
    if not reply.image:
        raise CompileError(f"{source.name} did not compile ({reply.status}):\n{reply.log}")
    return reply.image


def build(source: Source, architecture: int) -> tuple[bytes, str]:
    """Compile one of our sources, and return its cubin and the compiler's log. Blocks."""
    reply = nvrtc.compile_here(_request(source, architecture))
    return _image(source, reply), reply.log


def cubin(source: Source, architecture: int) -> bytes:
    """Return the cubin of one of our sources, from the cache if it is there. Blocks."""
    return cache.fetch(_key(source, architecture), lambda: build(source, architecture)[0])


def entry_point(source: Source, architecture: int, give_up: Callable[[], bool]) -> Code:
    """Compile a user's source. Blocks until `give_up` says so, and then raises InterruptedError."""
    try:
        reply = nvrtc.compile_apart(_request(source, architecture), give_up)
    except InterruptedError:
        raise
    except OSError as error:
        raise StreamrtError(
            f"the compiler did not finish {source.name}; check that it has enough memory, "
            f"and that sys.executable is a Python interpreter: {error}"
        ) from None
    return reply.symbol, _image(source, reply)


def cached_entry_point(source: Source, architecture: int, give_up: Callable[[], bool]) -> Code:
    """The same through the cache, whose key does not cover any file of the user's."""
    packed = cache.fetch(
        _key(source, architecture), lambda: b"\0".join(entry_point(source, architecture, give_up))
    )
    symbol, _, image = packed.partition(b"\0")
    return symbol, image
