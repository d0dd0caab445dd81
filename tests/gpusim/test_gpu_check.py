"""The parts of `make gpu-check` run now, so that none breaks unseen until a GPU is at hand."""

import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.gpusim.client import ROOT, run, simulated


def test_the_shipped_kernels_have_no_race():
    result = run("--check-races", sys.executable, "-m", "tools.gpucheck.workload", "--graphs")
    assert (result.stdout, result.stderr) == ("The kernels gave the right results\n", "")


@simulated()
def test_the_probes_that_need_no_patience():
    from tools.gpucheck import probes, probing

    probing.TIME_LIMIT = None
    assert probes.PROBES[0] is probes.conditional_nodes
    quick = probes.priorities, probes.foreign_captures, probes.queued_launches
    for probe in probes.conditional_nodes, *quick:
        verdict, seen = probing.attempt(probe)
        assert verdict == "holds", seen


@simulated()
def test_the_main_job_is_compared_with_scikit_image():
    from examples.terrain_files import load
    from tools.gpucheck import main_job

    with tempfile.TemporaryDirectory() as folder:
        _, (tile, heights), (tiff, cells) = main_job.files(Path(folder), small=True)
        np.testing.assert_array_equal(load(tiff), cells)
        same, said = main_job.outcome(tile, heights)
        assert same
        assert said.startswith("N36W085.hgt on cuda:0")
        main_job.example = lambda *_: subprocess.CompletedProcess([], 0, "")
        assert not main_job.outcome(tile, heights + 1)[0]


@simulated()
def test_every_benchmark_agrees_with_a_peer():
    import streamrt as srt
    from tools.bench import gpu, gpu_peers

    numpy = gpu_peers.Library(
        np,
        upload=np.copy,
        download=np.copy,
        synchronize=int,
        copy=np.copyto,
        minmax=lambda x: (x.min(), x.max()),
        upload_into=np.copyto,
        download_into=lambda x, array: np.copyto(array, x),
        record=lambda: int,
    )
    driver, peers = gpu_peers.Driver(), {"PyTorch": numpy.tried()}
    with srt.DeviceGuard("cuda"):
        for group in gpu.GROUPS:
            races = [row for row in group(driver, peers) if isinstance(row, gpu.Race)]
            assert any("PyTorch" in who for race in races for who in race.samples), group


def test_failures_and_skips_show_although_pytest_is_killed(tmp_path):
    (tmp_path / "test_a.py").write_text("import absent")
    (tmp_path / "test_b.py").write_text(
        "import os, pytest\n"
        "def test_fails(): assert 1 == 2\n"
        "@pytest.mark.parametrize('n', range(2))\n"
        "def test_skips(n): pytest.skip('no peer')\n"
        "def test_dies(): os.kill(os.getpid(), 9)\n"
    )
    options = ["-p", "tools.gpucheck.at_once", "--continue-on-collection-errors", tmp_path]
    command = [sys.executable, "-m", "pytest", *options]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == -signal.SIGKILL
    assert "No module named 'absent'" in result.stdout
    assert "assert 1 == 2" in result.stdout
    assert result.stdout.count("Skipped: no peer") == 1
