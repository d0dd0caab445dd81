"""Memory whose address has left streamrt, so that it is known again if it comes back."""

import weakref
from collections import deque

from streamrt._model.atlas import Atlas
from streamrt._model.extent import Extent
from streamrt._runtime.leases import Lease
from streamrt._runtime.regions import Allocation, Region


class _Loan(Extent):
    """An allocation of which the address has been given out, for as long as a lease lasts."""

    __slots__ = ("lease",)

    def __init__(self, whole: Region, lease: Lease) -> None:
        super().__init__(whole.address, whole.layout)
        note = _returned.append  # looked up now, since the lease may outlive this module
        self.lease = weakref.ref(lease, lambda _: note(self))


_loans: Atlas[_Loan] = Atlas()
_returned: deque[_Loan] = deque()


def lend(allocation: Allocation) -> Lease:
    """Return a lease for an array that leaves streamrt, by which `find_loan` will know it again.

    As for any lease, call it under the lock and while another is alive.
    """
    whole = allocation.whole
    if not (whole and whole.layout.size and allocation.keeper is allocation.device._pool):
        return Lease(allocation)
    if not (lease := find_loan(whole)):
        _loans.add(_Loan(whole, lease := Lease(allocation)))
    return lease


def find_loan(extent: Extent) -> Lease | None:
    """Return a lease on the lent allocation that holds some bytes. Call it under the lock."""
    while _returned:
        _loans.remove(_returned.popleft())
    for loan in _loans.overlapping(extent):
        if loan.covers(extent) and (lease := loan.lease()):
            return lease
    return None
