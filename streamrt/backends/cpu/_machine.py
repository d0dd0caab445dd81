"""What this process may use of the machine: instructions, cores and memory."""

import functools
import math
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from streamrt.backends.cpu import _native

MAX_THREADS = 1024
_INSTRUCTION_SETS = ("baseline", "avx2", "avx512")


def instruction_set() -> _native.InstructionSet:
    """Return the best one that the processor has and $STREAMRT_ISA allows."""
    ceiling = os.environ.get("STREAMRT_ISA") or _INSTRUCTION_SETS[-1]
    if ceiling not in _INSTRUCTION_SETS:
        names = ", ".join(_INSTRUCTION_SETS)
        raise ValueError(f"STREAMRT_ISA is {ceiling!r}; unset it, or set it to one of {names}")
    return _native.instruction_sets()[: _INSTRUCTION_SETS.index(ceiling) + 1][-1]


def threads(root: Path = Path("/")) -> int:
    """Return $STREAMRT_THREADS, or else the cores that affinity and control groups allow."""
    if wanted := os.environ.get("STREAMRT_THREADS"):
        if not (wanted.isdecimal() and 1 <= int(wanted) <= MAX_THREADS):
            raise ValueError(
                f"STREAMRT_THREADS is {wanted!r}; unset it, or set it to a whole number"
                f" from 1 to {MAX_THREADS}"
            )
        return int(wanted)
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for group in _control_groups(root, "cpu"):
        match _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                cores = min(cores, math.ceil(quota / period))
    return cores


def memory(root: Path = Path("/")) -> int:
    """Return the bytes of physical memory, or the limit of a control group if that is less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _control_groups(root, "memory"):
        limits += _numbers(group, "memory.max", "memory.limit_in_bytes")
    return min(limits)


@functools.cache
def model() -> str:
    """Return the name of the processor."""
    found = re.search(r"^model name\s*: (.+)$", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    return found[1] if found else f"{platform.machine()} processor"


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folders of this process's group and of all above it, in either version."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            for level in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / level


def _numbers(group: Path, *names: str) -> list[int]:
    """Return the limits in some files, leaving out "max" and -1, which mean that there is none."""
    words = (word for name in names for word in _read(group / name).split())
    return [int(word) for word in words if word.isdecimal()]


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
