"""What keeps an allocation, and how its keeper hears that nothing does any more.

A finaliser can run anywhere, so it only leaves a note. Both finalisers here are built-in calls.
If they ran bytecode, a Ctrl-C could land in them, and Python would swallow it.
"""

from collections import deque
from functools import partial
from types import MethodType
from typing import NoReturn

from streamrt._runtime import janitor, tap
from streamrt._runtime.interrupts import protected
from streamrt._runtime.regions import Allocation
from streamrt._runtime.signals import lock

ended: deque[Allocation] = deque()
"""The allocation of each lease that has ended since the last `collect`."""

_note_end = ended.append


@protected
def collect() -> None:
    """Act on the leases that have ended. Call it under the lock."""
    while ended:
        allocation = ended.popleft()
        allocation.leases -= 1
        if not allocation.leases and allocation.whole:
            allocation.keeper.release(allocation.whole)
        elif tap.observer:
            tap.observer.returned(allocation)


def _lock_and_collect() -> None:
    with lock:
        collect()


class _Bell:
    """Calls the janitor as it goes, in case the program allocates nothing more."""

    __slots__ = ()
    __del__ = staticmethod(partial(janitor.later, _lock_and_collect))


class Lease:
    """Keeps an allocation. Tensors and nets hold leases; pending commands need none.

    Make one under the lock, and only while another lease on the allocation is known to be alive.
    """

    __slots__ = ("__del__", "__weakref__", "_bell", "allocation")

    def __init__(self, allocation: Allocation) -> None:
        self._bell = _Bell()
        self.allocation = allocation
        self.__del__ = MethodType(_note_end, allocation)
        allocation.leases += 1

    def __reduce__(self) -> NoReturn:
        # A copy, as `copy.deepcopy` of a net would make, would end the lease a second time.
        raise TypeError("what holds device memory cannot be copied or pickled; share it instead")
