"""A back end that a program registers gets guards and events from the runtime."""

import pytest

import streamrt as srt
from tests.conformance.guard_cases import EventCases, GuardCases


class ToyQueue:
    """Finishes all its work at once."""

    def __init__(self):
        self.count = 0

    def record(self):
        self.count += 1
        return self.count

    def block(self, other, ticket):
        return self.record()

    def completed(self):
        return self.count

    def poll(self, ticket):
        return True

    def notify(self, ticket, callback):
        callback()

    def destroy(self):
        pass


class ToyProcessor:
    name = "toy"
    capacity = 0
    host_addressable = True
    allocate = free = allocate_host = free_host = None

    def create_queue(self, priority):
        return ToyQueue()


class ToyBackend:
    def count(self):
        return 2

    def open(self, index, on_lost):
        return ToyProcessor()

    def shutdown(self):
        pass


@pytest.fixture(scope="module", autouse=True)
def _registered():
    srt.register_backend("toy", ToyBackend)


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setenv("STREAMRT_DEVICE", "toy")
    return srt.device()


class TestGuards(GuardCases):
    pass


class TestEvents(EventCases):
    pass


def test_its_devices_are_listed():
    assert [str(each) for each in srt.devices("toy")] == ["toy:0", "toy:1"]


def test_a_type_is_registered_once():
    with pytest.raises(ValueError, match="already registered"):
        srt.register_backend("cpu", ToyBackend)
