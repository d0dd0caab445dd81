"""The memory that failures have spoiled.

Memory is marked as commands are submitted, not as they are enqueued: by then, all that a command
depends on has either succeeded or failed.
"""

from collections.abc import Iterable

from streamrt._model.atlas import Atlas
from streamrt._model.byteset import ByteSet
from streamrt._model.extent import Extent
from streamrt._runtime.failure import Failure
from streamrt._runtime.regions import Region


class Stain(Extent):
    """Spoiled bytes: a region, or what is `left` of it after part was overwritten."""

    __slots__ = ("failure", "left")

    def __init__(self, region: Region, failure: Failure) -> None:
        super().__init__(region.address, region.layout)
        self.failure = failure
        self.left: ByteSet | None = None


def spoiler(*regions: Region) -> Failure | None:
    """Return a failure that has spoiled some byte of these regions."""
    for region in regions:
        if stains := region.allocation.stains:
            for stain in stains.overlapping(region):
                if stain.left is None or region.covers(stain) or stain.left.meets(region):
                    return stain.failure
    return None


def spoil(regions: Iterable[Region], failure: Failure) -> None:
    """Mark regions as holding no result."""
    for region in regions:
        allocation = region.allocation
        if allocation.stains is None:
            allocation.stains = Atlas()
        for stain in allocation.stains.overlapping(region):
            if region.covers(stain):
                allocation.stains.remove(stain)
        if region.layout.size:
            allocation.stains.add(Stain(region, failure))
        for neighbour in region.neighbours():
            neighbour.may_read = neighbour.may_write = None


def cleanse(regions: Iterable[Region]) -> None:
    """Mark regions as overwritten."""
    for region in regions:
        if stains := region.allocation.stains:
            for stain in stains.overlapping(region):
                if not region.covers(stain):
                    if stain.left is None:
                        stain.left = ByteSet.of(stain)
                    stain.left.remove(region)
                    if stain.left:
                        continue
                stains.remove(stain)
