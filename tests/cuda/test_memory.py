"""The pool, pinned memory and copies between devices."""

import numpy as np
import pytest

from streamrt._model.errors import OutOfMemoryError
from tests.cuda.rig import simulate, simulator, submit, wait

pytestmark = pytest.mark.gpu


def test_allocations_are_aligned(rig):
    assert {rig.allocate(nbytes) % 256 for nbytes in (0, 1, 255, 257, 10**6)} == {0}


def test_what_cannot_fit_is_refused_and_harms_nothing(rig):
    for request in (rig.processor.allocate, rig.processor.reserve):
        for nbytes in (rig.processor.capacity, 2**70):
            rig.allocate(1)
            with pytest.raises(OutOfMemoryError, match=f"cuda:0 has no room for {nbytes:,}"):
                request(nbytes)
    with pytest.raises(OutOfMemoryError, match="cannot pin"):
        rig.processor.allocate_host(2**70)
    assert rig.read(rig.put(np.int64(5))) == 5


def test_freed_memory_serves_a_larger_request(rig):
    most = rig.processor.capacity // 10 * 6
    simulator()  # A real GPU may be shared.
    rig.processor.free(rig.processor.allocate(most), most)
    rig.allocate(most + 2**28)


def test_a_reserve_stays_with_the_pool(rig):
    gpusim = simulator()
    rig.processor.reserve(2**26)
    free = gpusim.set_free_memory(0)
    try:
        rig.allocate(2**26)
    finally:
        gpusim.set_free_memory(free)


def test_pinned_memory_serves_every_device(rig, second):
    host, values = rig.processor.allocate_host(800), np.arange(100)
    wait(rig.queue, submit(rig.queue, "copy", host, rig.put(values), 800, None))
    target = second.allocate(800)
    submit(second.queue, "copy", target, host, 800, None)
    assert (second.read(target, count=100) == values).all()
    second.processor.free_host(host, 800)


def test_a_peer_copy_waits_for_the_other_device(rig, second):
    if not (second.processor.connect(rig.processor) and rig.processor.connect(second.processor)):
        pytest.skip("needs peer access")
    (count, increment), target = rig.counter(), second.allocate(8)
    with rig.held(rig.queue):
        ticket = submit(rig.queue, "launch", increment.kernel, increment.words)
        submit(second.queue, "block", rig.queue, ticket)
        copied = submit(second.queue, "copy", target, count, 8, rig.processor)
        assert not second.queue.poll(copied)
    assert second.read(target) == 1


CONNECT = """
import gpusim
from tests.cuda.rig import Rig
first = Rig()
second = Rig(1, first.backend)
before = gpusim.live_handles()
print(first.processor.connect(second.processor), second.processor.connect(first.processor))
assert before == gpusim.live_handles() and not gpusim.violations()
"""


@pytest.mark.parametrize(
    ("option", "works", "warns"),
    [("", True, False), ("--no-peer-access", False, False), ("--drop-peer-writes", False, True)],
)
def test_a_link_is_proved_before_use(rig, option, works, warns):
    output, errors = simulate(f"--gpus 2 {option}", CONNECT)
    assert output.split() == [str(works)] * 2
    assert ("a test pattern did not arrive" in errors) == warns
