"""The checks that guard the CUDA back end must themselves notice what goes wrong."""

import os
import sys

import pytest

from tools.gpucheck import report
from tools.gpucheck.steps import Step, run_all
from tools.gpusim import unused


def script(name, source, share=1):
    return Step(name, [sys.executable, "-uSc", source], share)


def test_a_step_that_fails_hangs_or_is_missing_does_not_stop_the_rest(tmp_path):
    deaf = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); signal.pause()"
    steps = [
        script("hangs", deaf),
        script("fails", "raise SystemExit('a | b ```')", share=100),
        Step("is missing", [tmp_path / "nothing"], 1),
        Step("is skipped", [], 1, skip="not installed"),
        script("passes", "print('fine')", share=100),
    ]
    results = list(run_all(steps, 100, tmp_path, os.environ))
    assert [r.verdict for r in results] == ["timed out", "failed", "failed", "skipped", "passed"]

    page = report.render(steps, results[:-1], simulated=True)
    assert "The driver was simulated" in page
    assert "| a \\| b ``` |" in page
    assert "``````\na | b ```\n``````" in page
    assert "| passes | **not reached** |" in page
    assert "simulated" not in report.render(steps, results, simulated=False)


@pytest.fixture
def project(tmp_path):
    for name, text in {
        "streamrt/backends/cuda/a.py": "cu.cuInit(0)  # cu.cuComment\ncall(cu.cuGraphInstantiate)",
        "kernels/cuda/a.cuh": "// __global__ void gone(\n__global__ void __launch_bounds__(1)\nf()",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def test_whatever_was_never_executed_is_named(project):
    lines = {
        "call cuInit": "call cuInit",
        "call cuGraphInstantiateWithFlags": "call cuGraphInstantiateWithFlags",
        "kernel f": "kernel f",
        "kernel add_int8": "kernel map",
        "kernel reduce_sum_int8": "kernel reduce",
        "kernel pack_float32": "kernel pack",
        "kernel unpack_float32": "kernel unpack",
    }
    assert unused.unused("\n".join(lines), project) == []
    for line, named in lines.items():
        assert unused.unused("\n".join(lines.keys() - {line}), project) == [named]
