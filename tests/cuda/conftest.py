import importlib.util

import pytest

from streamrt.backends.protocol import UnavailableError
from tests.cuda.rig import Rig

collect_ignore_glob = [] if importlib.util.find_spec("cuda") else ["test_*.py"]


@pytest.fixture(scope="package")
def shared_rig():
    try:
        rig = Rig()
    except UnavailableError as error:
        pytest.skip(f"{error}; run under tools/gpusim/run")
    yield rig
    rig.backend.shutdown()


@pytest.fixture
def rig(shared_rig):
    yield shared_rig
    shared_rig.tidy()


@pytest.fixture(scope="package")
def second(shared_rig):
    """The same back end's second device."""
    if shared_rig.backend.count() < 2:
        pytest.skip("needs two GPUs")
    return Rig(1, shared_rig.backend)


@pytest.fixture
def queues(rig):
    made = [rig.processor.create_queue(priority) for priority in (0, -1, 10**20)]
    yield made
    for queue in made:
        queue.destroy()
