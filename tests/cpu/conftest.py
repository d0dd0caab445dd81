import pytest

from streamrt.backends.cpu import _native
from tests.cpu.rig import Rig


@pytest.fixture(scope="module", params=[isa.name for isa in _native.instruction_sets()])
def isa_rig(request):
    """The back end with each instruction set that this machine runs."""
    with Rig(STREAMRT_ISA=request.param, STREAMRT_THREADS="3") as rig:
        assert rig.backend.describe()["instruction set"] == request.param
        yield rig


@pytest.fixture
def rig():
    with Rig(STREAMRT_THREADS="2") as rig:
        yield rig
