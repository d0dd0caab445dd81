import sys

import pytest

collect_ignore_glob = [] if sys.platform == "linux" else ["*"]


@pytest.fixture(autouse=True)
def _on_the_first_gpu(monkeypatch):
    monkeypatch.setenv("STREAMRT_DEVICE", "cuda")
