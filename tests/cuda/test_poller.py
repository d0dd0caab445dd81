"""How often the poller looks, on a clock that the test turns."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from streamrt.backends.cuda import poller
from streamrt.backends.cuda.contexts import Contexts


class Stuck:
    looks = 0

    def look(self, ticket):
        self.looks += 1
        return True

    def completed(self):
        return 0


def wait_for(monkeypatch, seconds, queues, waiters, delay=0.0):
    """Return how often the poller woke, and how often it looked at a queue."""
    subject, now, wakings = poller.Poller(Contexts()), 1000.0, 0
    monkeypatch.setattr(poller, "time", type("Clock", (), {"monotonic": lambda: now}))
    queues = [Stuck() for _ in range(queues)]
    for queue in queues * waiters:
        subject.watch(queue, 1, pytest.fail, delay)
    subject._receive()
    while now < 1000 + seconds:
        subject._visit_those_due()
        now, wakings = subject._schedule[0][0], wakings + 1
    return wakings, sum(queue.looks for queue in queues)


def test_a_long_wait_backs_off_whatever_the_number_of_waiters(monkeypatch):
    wakings, looks = wait_for(monkeypatch, 10, queues=1, waiters=1)
    assert wakings == looks < 10 * 150
    assert wait_for(monkeypatch, 10, queues=1, waiters=1000) == (wakings, looks)


def test_many_queues_share_wakings_and_a_bounded_number_of_looks(monkeypatch):
    early, late = (wait_for(monkeypatch, seconds, queues=300, waiters=1) for seconds in (5, 10))
    assert late[0] - early[0] < 5 * 20
    assert late[1] - early[1] < 5 * 4100


def test_an_expected_end_saves_the_early_looks(monkeypatch):
    assert wait_for(monkeypatch, 0.01, queues=1, waiters=1, delay=0.01)[0] <= 3


def test_a_look_that_is_due_any_moment_is_not_slept_through(monkeypatch):
    monkeypatch.setattr(poller, "time", type("Clock", (), {"monotonic": lambda: 0.0}))
    subject, queue = poller.Poller(Contexts()), Stuck()
    subject._schedule.append((1e-7, 0, queue))
    for _ in range(2000):
        subject._ring()
        subject._receive()
        subject._receive()
    assert subject._schedule == [(1e-7, 0, queue)]


def test_the_first_pauses_are_a_few_microseconds(monkeypatch):
    assert wait_for(monkeypatch, 30e-6, queues=1, waiters=1)[1] >= 4


@pytest.mark.skipif(sys.platform != "linux", reason="CUDA needs Linux")
def test_the_kernel_does_not_stretch_the_pauses():
    def slack():
        poller._sleep_precisely()
        get_timer_slack = 30
        return ctypes.CDLL(None).prctl(get_timer_slack)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(slack).result() == 1000
