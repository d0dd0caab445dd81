"""`streamrt info`, and which device is the default."""

import subprocess
import sys

import pytest

import streamrt as srt
from tests.support import run_python


def test_info_lists_devices_versions_and_the_instruction_set(device):
    output = subprocess.check_output([sys.executable, "-m", "streamrt", "info"], text=True)
    for expected in f"streamrt {srt.__version__}", "instruction set", "cpu:7", "numpy":
        assert expected in output
    assert output.endswith(f"default device: {device}\n")


def test_info_reports_a_bad_default_device_in_one_line():
    source = "from streamrt.cli import main; main()"
    code, _, errors = run_python(source, "info", env={"STREAMRT_DEVICE": "gpu"})
    assert (code, errors.count("\n")) == (2, 1)
    assert "unknown device type 'gpu'" in errors


@pytest.mark.parametrize("present", [True, False])
def test_only_a_gpu_that_is_there_but_unusable_is_warned_of(present):
    code, output, errors = run_python(
        f"""
        import streamrt as srt, streamrt.backends.cuda as cuda
        from streamrt.backends.protocol import UnavailableError

        def create():
            raise UnavailableError("the driver is too old", present={present})

        cuda.create = create
        print(srt.device(), srt.device(), srt.devices("cuda"))
        try:
            srt.device("cuda")
        except srt.StreamrtError as error:
            print(error)
        """,
        env={"STREAMRT_DEVICE": ""},
    )
    assert code == 0
    assert output == "cpu:0 cpu:0 []\ncuda is not available: the driver is too old\n"
    assert errors.count("the driver is too old") == present
