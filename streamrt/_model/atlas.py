"""A collection of extents that finds those overlapping another, at a cost that ignores the rest."""

from collections.abc import Iterator
from typing import Generic, TypeAlias, TypeVar

from streamrt._model.extent import Extent

T = TypeVar("T", bound=Extent)

_Grid: TypeAlias = tuple[int, int, int]
_Cell: TypeAlias = tuple[int, int]

_ONE_ROW = 1 << 64
_FEW = 8


class Atlas(Generic[T]):
    """Extents filed by position.

    Memory is read as rows of some pitch, so that a row slice, a column slice and a tile are each
    a small rectangle. A rectangle is filed under its corner, in a grid whose cells are just
    larger than itself; a search then visits only the cells around its own rectangle.
    """

    def __init__(self) -> None:
        self.claimant: object = None
        """For the owner's use: who, if anyone, has all of these extents to itself."""
        self._places: dict[T, tuple[_Grid, _Cell]] = {}
        self._grids: dict[_Grid, dict[_Cell, dict[T, None]]] = {}

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[T]:
        return iter(self._places)

    def __contains__(self, item: T) -> bool:
        return item in self._places

    # An extent is here if it has a place. That is set last and cleared first, so that a Ctrl-C
    # half-way leaves only a stray entry in a cell, which searches pass over.

    def add(self, item: T) -> None:
        """File an extent that is not here yet."""
        pitch = _ONE_ROW if item.layout.dense else max(map(abs, item.layout.strides)) or _ONE_ROW
        top, bottom, left, right = _rectangle(item, pitch)
        high, wide = (bottom - top).bit_length(), (right - left).bit_length()
        grid, cell = place = (pitch, high, wide), (top >> high, left >> wide)
        self._grids.setdefault(grid, {}).setdefault(cell, {})[item] = None
        self._places[item] = place

    def remove(self, item: T) -> None:
        """Forget an extent."""
        grid, cell = self._places.pop(item)
        cells = self._grids[grid]
        del cells[cell][item]
        if not cells[cell]:
            del cells[cell]
        if not cells:
            del self._grids[grid]

    def overlapping(self, extent: Extent) -> list[T]:
        """Return the extents here that share a byte with `extent`."""
        places = self._places
        near = places if len(places) <= _FEW else filter(places.__contains__, self._near(extent))
        return [item for item in near if item is extent or item.overlaps(extent)]

    def _near(self, extent: Extent) -> Iterator[T]:
        for (pitch, high, wide), cells in self._grids.items():
            top, bottom, left, right = _rectangle(extent, pitch)
            rows = range((top >> high) - 1, (bottom >> high) + 1)
            columns = range((left >> wide) - 1, (right >> wide) + 1)
            if len(rows) * len(columns) < len(cells):
                for row in rows:
                    for column in columns:
                        yield from cells.get((row, column), ())
            else:
                for (row, column), items in cells.items():
                    if row in rows and column in columns:
                        yield from items


def _rectangle(extent: Extent, pitch: int) -> tuple[int, int, int, int]:
    """Return the first and last row and column that hold all of an extent."""
    top, left = divmod(extent.start, pitch)
    layout = extent.layout
    axes = zip(layout.shape, layout.strides, strict=True)
    across = sum((count - 1) * abs(stride) for count, stride in axes if stride % pitch)
    right = left + across + layout.dtype.itemsize - 1
    bottom = (extent.end - 1) // pitch
    return (top, bottom, left, right) if right < pitch else (top, bottom, 0, pitch - 1)
