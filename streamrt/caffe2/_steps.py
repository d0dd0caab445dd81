"""A checked net: a tree of steps, with every Do flattened into the net around it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from streamrt._model.dtypes import BOOL
from streamrt._model.errors import FormatError
from streamrt.caffe2._limits import MismatchError
from streamrt.caffe2._operators import Kind, Operator


@dataclass(frozen=True, eq=False, repr=False)
class Local:
    """A blob of one Do, which is no other blob, whatever its name."""

    name: str

    def __repr__(self) -> str:
        return repr(self.name)


Key: TypeAlias = str | Local


@dataclass(frozen=True, eq=False)
class Apply:
    """One operator on tensors. `place` says where it is in the file."""

    place: str
    operator: Operator
    inputs: Sequence[Key]
    outputs: Sequence[Key]

    def infer(self, kinds: Sequence[Kind]) -> Kind:
        """Return the kind of the outputs, or raise an error that describes the inputs."""
        try:
            return self.operator.infer(kinds)
        except FormatError as error:
            found = list(dict(zip(self.inputs, kinds, strict=True)).items())[:8]
            described = ", ".join(f"{key!r} is {kind}" for key, kind in found)
            raise MismatchError(f"{error} ({described})") from None


@dataclass(frozen=True, eq=False)
class Clear:
    """Blobs stop holding tensors: a scope takes the name, or their Do has ended."""

    outputs: Sequence[Key]


@dataclass(frozen=True, eq=False)
class Loop:
    """A While."""

    place: str
    condition: Key
    test: "Block"
    body: "Block"
    flow: "Flow"


@dataclass(frozen=True, eq=False)
class Branch:
    """An If."""

    place: str
    condition: Key
    then: "Block"
    otherwise: "Block"
    flow: "Flow"


Step: TypeAlias = Apply | Clear | Loop | Branch
Block: TypeAlias = Sequence[Step]


def check_condition(key: Key, kind: Kind) -> None:
    """Refuse a condition that is not one bool."""
    if kind.dtype != BOOL or kind.nbytes != 1:
        raise MismatchError(f"the condition {key!r} must be one bool, but is {kind}")


class Flow:
    """Which blobs some steps may read before writing, surely write, and may write."""

    def __init__(self, block: Block = ()) -> None:
        self.needs: set[Key] = set()
        self.makes: set[Key] = set()
        self.touches: set[Key] = set()
        for step in block:
            if isinstance(step, Loop | Branch):
                self._maybe(step.flow)
                self.makes |= step.flow.makes
            else:
                self._read(step.inputs if isinstance(step, Apply) else ())
                self.makes.update(step.outputs)
                self.touches.update(step.outputs)

    @classmethod
    def of_loop(cls, condition: Key, test: Block, body: Block) -> "Flow":
        """Return the flow of a loop, whose test always runs."""
        flow = cls(test)
        flow._read([condition])
        flow._maybe(cls(body))
        return flow

    @classmethod
    def of_branch(cls, condition: Key, then: Block, otherwise: Block) -> "Flow":
        """Return the flow of a branch."""
        flow, first, second = cls(), cls(then), cls(otherwise)
        flow._read([condition])
        flow._maybe(first)
        flow._maybe(second)
        flow.makes = first.makes & second.makes
        return flow

    def _read(self, keys: Iterable[Key]) -> None:
        self.needs.update(key for key in keys if key not in self.makes)

    def _maybe(self, other: "Flow") -> None:
        self._read(other.needs)
        self.touches |= other.touches
