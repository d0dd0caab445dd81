"""Carrying what a function does to a rebuilt container back to the caller's original."""

from collections.abc import Iterable, MutableMapping, Sequence
from typing import Any, NamedTuple

from streamrt._support.containers import is_container


class _Pair(NamedTuple):
    original: Any
    copy: Any
    before: dict[Any, Any]


class _Change(NamedTuple):
    original: Any
    removed: list[Any]
    members: dict[Any, Any]
    """By key, each an original object or the `_New` that stands for a new one."""


class _New(NamedTuple):
    place: int


class Updates:
    """Make it at the call, `watch` and `collect` around the function, and then `apply`.

    `met` has the containers in the arguments, which are read now since they may change later.
    """

    def __init__(self, args: Sequence[object], met: Iterable[object]) -> None:
        self._args = args
        self._at_the_call = {id(x): _members(x) for x in met if isinstance(x, list | dict)}
        self._pairs: list[_Pair] = []
        self._originals: dict[int, tuple[object, object]] = {}
        self._changes: list[_Change] = []

    def watch(self, copies: Sequence[object]) -> None:
        """Note what the function gets in place of the arguments."""
        pairs = zip(self._args, copies, strict=True)
        # A tensor that is an argument itself counts as new if it is stored, and so is copied.
        todo: list[tuple[Any, Any]] = [(x, y) for x, y in pairs if x is y or is_container(type(x))]
        for original, copy in todo:
            if id(copy) in self._originals:
                continue
            self._originals[id(copy)] = copy, original
            if copy is original or type(copy) is not type(original) or not is_container(type(copy)):
                continue
            theirs, before = (
                self._at_the_call.get(id(original)) or _members(original),
                _members(copy),
            )
            todo += [(theirs[key], member) for key, member in before.items() if key in theirs]
            if not isinstance(copy, tuple):
                self._pairs.append(_Pair(original, copy, before))
            if hasattr(copy, "__dict__"):
                todo.append((vars(original), vars(copy)))

    def collect(self) -> list[Any]:
        """Find the changes and let go of the copies. Return the new members, to be converted."""
        new: list[Any] = []

        def stand_in(member: object) -> object:
            if known := self._originals.get(id(member)):
                return known[1]
            new.append(member)
            return _New(len(new) - 1)

        for original, copy, before in self._pairs:
            after = _members(copy)
            changed = [key for key, x in after.items() if key not in before or before[key] is not x]
            removed = [key for key in before if key not in after]
            if changed or removed:
                members = {key: stand_in(after[key]) for key in changed}
                self._changes.append(_Change(original, removed, members))
        self._args, self._at_the_call, self._pairs, self._originals = (), {}, [], {}
        return new

    def apply(self, new: list[Any]) -> None:
        """Make the changes in the originals, given the new members as they should be stored."""
        for original, removed, members in self._changes:
            is_list = isinstance(original, list)
            if is_list and removed:
                del original[removed[0] :]
            for key in () if is_list else removed:
                original.pop(key, None)
            for key, member in members.items():
                value = new[member.place] if isinstance(member, _New) else member
                if is_list and key >= len(original):
                    original.append(value)
                else:
                    original[key] = value


def _members(container: Any) -> dict[Any, Any]:
    return dict(
        container.items() if isinstance(container, MutableMapping) else enumerate(container)
    )
