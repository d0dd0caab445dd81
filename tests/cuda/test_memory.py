"""The pool, pinned memory and copies between devices."""

import numpy as np
import pytest

from streamrt._model.errors import OutOfMemoryError
from streamrt.backends.cuda.reserve import Reserve, aligned
from tests.cuda.rig import simulate, simulator, submit, wait

pytestmark = pytest.mark.gpu


def test_allocations_are_aligned(rig):
    assert {rig.allocate(nbytes) % 256 for nbytes in (0, 1, 255, 257, 10**6)} == {0}


@pytest.mark.alone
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
    gpusim = simulator()
    free = gpusim.set_free_memory(200 << 20)
    try:
        rig.processor.free(rig.processor.allocate(120 << 20), 120 << 20)
        rig.allocate(150 << 20)
    finally:
        gpusim.set_free_memory(free - (200 << 20))


@pytest.mark.alone
def test_a_reserve_is_handed_out_without_the_driver_and_yields_when_unused(rig):
    gpusim = simulator()
    rig.allocate(1)
    rig.processor.reserve(2**26)
    before = gpusim.call_counts()
    for sizes in ([2**25, 2**24, 2**24], [2**26], [1, 300, 2**20]):
        addresses = [rig.processor.allocate(nbytes) for nbytes in sizes]
        for address, nbytes in zip(addresses, sizes, strict=True):
            rig.processor.free(address, nbytes)
    rig.processor.reserve(2**26)
    assert gpusim.call_counts() == before

    with pytest.raises(OutOfMemoryError):
        rig.allocate(rig.processor.capacity)
    assert 2**26 not in [block.size for block in gpusim.live_allocations()]


def test_the_reserve_never_overlaps_and_joins_its_gaps():
    rng, reserve, taken, size = np.random.default_rng(0), Reserve(), {}, 256 * 100
    for block in (1, 2):  # They touch, but are separate allocations to the driver.
        reserve.add(block * size, size)
    for _ in range(3000):
        nbytes = aligned(rng.integers(8000).item())
        if start := reserve.take(nbytes):
            assert start // size == (start + nbytes - 1) // size in {1, 2}
            assert all(start + nbytes <= at or at + n <= start for at, n in taken.items())
            taken[start] = nbytes
        if taken and rng.random() < 0.6:
            start = rng.choice(list(taken)).item()
            assert reserve.give_back(start)
            del taken[start]
    assert all(map(reserve.give_back, taken))
    assert not reserve.give_back(size)
    assert reserve.take(size + 256) is None
    assert reserve.take(256) == size
    assert reserve.withdraw_unused() == [2 * size]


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
