import pytest


@pytest.fixture
def nvrtc():
    from streamrt.backends.cuda import compiler

    try:
        compiler.version()
    except RuntimeError:
        pytest.skip("NVRTC is not installed")
