"""The file and the lines that a recording writes for the sites of one piece of code."""

from array import array
from bisect import bisect_right
from dis import findlinestarts
from types import CodeType


class SourceLines:
    """Scanning a long script's line table once for each of its sites would take quadratic time."""

    def __init__(self, code: CodeType, root: str) -> None:
        self._code = code  # kept alive, since tables know it by its id
        self.file = code.co_filename.removeprefix(root).rpartition("/site-packages/")[2]
        starts = [(-1, code.co_firstlineno), *(each for each in findlinestarts(code) if each[1])]
        self._offsets = array("i", [offset for offset, _ in starts])
        self._lines = array("i", [line for _, line in starts])

    def at(self, offset: int) -> int:
        """Return the line of a bytecode offset."""
        return self._lines[bisect_right(self._offsets, offset) - 1]
