"""Which tensors each task has imported or exported, and so could hand to foreign work."""

from contextvars import ContextVar
from weakref import WeakKeyDictionary, WeakSet

from streamrt._runtime import loops, ordering
from streamrt._runtime.leases import Lease
from streamrt._runtime.line import Line
from streamrt._runtime.regions import Region
from streamrt._runtime.signals import lock

_MAX_GENERATIONS = 64


class _Sharer:
    """Stands for one task, for as long as it or a task that it started is alive."""

    def __init__(self) -> None:
        self.task = id(loops.current_task())


class _Shared:
    """The shared views of one lease, and who shared them."""

    def __init__(self) -> None:
        self.sharers: WeakSet[_Sharer] = WeakSet()
        self.regions: dict[tuple[object, ...], Region] = {}


_lineage: ContextVar[tuple[_Sharer, ...]] = ContextVar("sharers", default=())
_shared: WeakKeyDictionary[Lease, _Shared] = WeakKeyDictionary()


def note(lease: Lease, region: Region) -> None:
    """Note that another library can reach a region for as long as a lease lasts."""
    lineage = _lineage.get()
    if not lineage or lineage[-1].task != id(loops.current_task()):
        _lineage.set(lineage := (*lineage[-_MAX_GENERATIONS:], _Sharer()))
    with lock:
        if lease not in _shared:
            _shared[lease] = _Shared()
        _shared[lease].sharers.add(lineage[-1])
        _shared[lease].regions[region.address, region.layout] = region


def within_reach(line: Line) -> dict[Region, Lease]:
    """Return the regions that this task or an ancestor shared, or that a line has used."""
    lineage = _lineage.get()
    return {
        region: lease
        for lease, shared in list(_shared.items())
        if lease.allocation.device is line.device
        for region in shared.regions.values()
        if any(sharer in shared.sharers for sharer in lineage)
        or any(stamp.line is line for stamp in ordering.users(region))
    }
