import gc
import logging
import threading

import pytest

import streamrt as srt


@pytest.fixture
def four(device):
    """Four devices of one back end."""
    found = srt.devices(device.type)
    if len(found) < 4:
        pytest.skip("needs four devices")
    return found[:4]


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Spare each test's collections the walk over all that the suite has imported."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def quiet(caplog):
    """No test may leave a thread behind, or a failure that only the log has heard of."""
    gc.collect()
    caplog.clear()
    yield
    for thread in threading.enumerate():
        if thread.name.startswith("streamrt-stage"):
            thread.join(30)
            assert not thread.is_alive()
    gc.collect()
    records = [*caplog.get_records("call"), *caplog.records]
    complaints = [r.getMessage() for r in records if r.levelno >= logging.WARNING]
    assert not [text for text in complaints if "nobody awaited" in text or "Task" in text]
