"""Whether a loop can run on the device, where every address and shape is fixed in advance.

A blob may change its dtype or shape, or be missing, as long as each operator finds the same kinds
of input in every round and by every path. Each kind that a blob takes then gets a tensor.
"""

from collections import ChainMap
from collections.abc import Mapping
from enum import Enum
from typing import TypeAlias

from streamrt._model.errors import FormatError
from streamrt._model.program import MAX_NESTING
from streamrt.caffe2._operators import Kind
from streamrt.caffe2._steps import Apply, Block, Branch, Clear, Key, Loop, check_condition


class Unknown(Enum):
    """The kind of a blob that depends on the path taken."""

    VARIES = "varies"


Belief: TypeAlias = Kind | Unknown | None
Slot: TypeAlias = tuple[Key, Kind]
_State: TypeAlias = ChainMap[Key, Belief]


class _UnsettledError(Exception):
    pass


class Forecast:
    """The slots that each step of a loop reads and writes, and what the loop leaves behind."""

    def __init__(self, loop: Loop, entry: Mapping[Key, Kind | None]) -> None:
        self.reads: dict[Apply | Loop | Branch, list[Slot]] = {}
        self.writes: dict[Apply, list[Slot]] = {}
        state: _State = ChainMap(dict(entry))
        tested, finished = self._round(loop, state, 1)
        # A cancelled loop can stop before any test, so what the test makes is not certain.
        self.leaves = {
            key: _join(entry[key], tested[key], finished[key]) for key in loop.flow.touches
        }

    @classmethod
    def attempt(cls, loop: Loop, entry: Mapping[Key, Kind | None]) -> "Forecast | None":
        """Return the forecast, or None if the host has to run the next round.

        That goes for a step that would fail too: it is an error only if the net gets there.
        """
        try:
            return cls(loop, entry)
        except (_UnsettledError, FormatError):
            return None

    def _block(self, block: Block, outer: _State, depth: int) -> _State:
        """Return the state after a block. Its first map has all that the block changed."""
        state = outer.new_child()
        for step in block:
            match step:
                case Apply():
                    reads = self.reads[step] = [_slot(key, state) for key in step.inputs]
                    kind = step.infer([kind for _, kind in reads])
                    self.writes[step] = [(key, kind) for key in step.outputs]
                    state.update(self.writes[step])
                case Clear():
                    state.update(dict.fromkeys(step.outputs))
                case Branch():
                    self._condition(step, state, depth + 1)
                    then = self._block(step.then, state, depth + 1)
                    otherwise = self._block(step.otherwise, state, depth + 1)
                    state.update({k: _join(then[k], otherwise[k]) for k in step.flow.touches})
                case Loop():
                    tested, finished = self._round(step, state, depth + 1)
                    for key in step.flow.touches:
                        sure = key in step.flow.makes
                        state[key] = tested[key] if sure else _join(tested[key], finished[key])
        return state

    def _round(self, loop: Loop, state: _State, depth: int) -> tuple[_State, _State]:
        """Return the states after the test and after the body. One round stands for them all."""
        tested = self._block(loop.test, state, depth)
        self._condition(loop, tested, depth)
        finished = self._block(loop.body, tested, depth)
        if any(finished[key] != state[key] for key in loop.flow.needs):
            raise _UnsettledError
        return tested, finished

    def _condition(self, step: Loop | Branch, state: _State, depth: int) -> None:
        if depth > MAX_NESTING:
            raise _UnsettledError
        self.reads[step] = [_slot(step.condition, state)]
        check_condition(*self.reads[step][0])


def _slot(key: Key, state: _State) -> Slot:
    if not isinstance(kind := state[key], Kind):
        raise _UnsettledError
    return key, kind


def _join(first: Belief, *others: Belief) -> Belief:
    # A Kind is compared as a tuple: NumPy would take a bare dtype to equal None.
    return first if all(other == first for other in others) else Unknown.VARIES
