import shutil
import subprocess
import sys

from tests.support import ROOT


def test_an_unbuilt_checkout_names_the_cause_and_the_remedy(tmp_path):
    unbuilt = shutil.ignore_patterns("*.so", "kernels")
    shutil.copytree(ROOT / "streamrt", tmp_path / "streamrt", ignore=unbuilt)
    # Without `site`, so that an editable install's import hook cannot find the built checkout.
    script = f"import sys; sys.path += {sys.path}; import streamrt; streamrt.device('cpu')"
    command = [sys.executable, "-S", "-c", script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    for part in f"checkout in {tmp_path}", "not been built", "another folder", "make build":
        assert part in done.stderr
    assert "circular" not in done.stderr
