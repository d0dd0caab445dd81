import ctypes
import sys

import pytest

from streamrt._model.errors import OutOfMemoryError
from streamrt.backends import cpu
from streamrt.backends.cpu import _machine
from tests.cpu.rig import Rig, run_script

VERSION_2 = {
    "proc/self/cgroup": "0::/pod/box\n",
    "sys/fs/cgroup/pod/memory.max": "1048576\n",
    "sys/fs/cgroup/pod/cpu.max": "50000 100000\n",
    "sys/fs/cgroup/pod/box/memory.max": "max\n",
    "sys/fs/cgroup/pod/box/cpu.max": "max 100000\n",
}
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/box\n2:cpu,cpuacct:/box\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1048576\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    "sys/fs/cgroup/cpu,cpuacct/box/cpu.cfs_quota_us": "50000\n",
    "sys/fs/cgroup/cpu,cpuacct/box/cpu.cfs_period_us": "100000\n",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_control_groups_limit_threads_and_memory(files, tmp_path, monkeypatch):
    monkeypatch.delenv("STREAMRT_THREADS", raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert _machine.threads(tmp_path) == 1
    assert _machine.memory(tmp_path) == 2**20


@pytest.mark.parametrize(
    ("name", "value"),
    [("STREAMRT_THREADS", "0"), ("STREAMRT_THREADS", "many"), ("STREAMRT_ISA", "mmx")],
)
def test_a_bad_setting_is_named(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=name):
        cpu.create()


NO_ROOM_FOR_STACKS = """
import resource, threading
from pathlib import Path
from streamrt import StreamrtError
from streamrt.backends import cpu
used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**28, used + 2**28))
try:
    cpu.create().open(0, print)
except StreamrtError as error:
    print(threading.active_count(), error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_threads_that_cannot_start_name_the_remedy():
    left, message = run_script(NO_ROOM_FOR_STACKS, threads=1024).split(maxsplit=1)
    assert left == "1"
    assert "set STREAMRT_THREADS lower" in message


@pytest.mark.parametrize("nbytes", [1, 1000, 2**21 - 1, 2**21, 5_000_001])
def test_memory_is_aligned_and_whole(rig, nbytes):
    for address in [rig.processor.allocate(nbytes) for _ in range(3)]:
        assert address % 256 == 0
        ctypes.memset(address, 1, nbytes)
        rig.processor.free(address, nbytes)


def test_allocations_must_fit_together(monkeypatch):
    monkeypatch.setattr(_machine, "memory", lambda: 10_000_000)
    with Rig() as rig:
        first = rig.processor.allocate(6_000_000)
        other = rig.backend.open(1, print)
        for request in (other.allocate, other.allocate_host, other.reserve):
            for nbytes in (6_000_000, 2**70):
                with pytest.raises(OutOfMemoryError, match="6,000,000 of the 10,000,000"):
                    request(nbytes)
        rig.processor.free(first, 6_000_000)
        other.free(other.allocate(10_000_000), 10_000_000)
