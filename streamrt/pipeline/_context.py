"""The context variables under which a stage is called."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import Context
from typing import Any

from structlog.contextvars import bind_contextvars, bound_contextvars, get_contextvars

from streamrt._runtime import tap
from streamrt.pipeline._item import Item

_UNSET = object()
_NO_CHANGE = nullcontext()


def labelled(stage: str, items: Sequence[Item], batched: bool) -> Context:
    """Return the variables that all the items share, with stage and item bound for structlog."""
    context = items[0].context.copy() if len(items) == 1 else _shared(items)
    label = [item.number for item in items] if batched else items[0].number
    context.run(bind_contextvars, stage=stage, item=label)
    return context


def _shared(items: Sequence[Item]) -> Context:
    context = Context()
    for variable, value in items[0].context.items():
        if all(_same(item.context.get(variable, _UNSET), value) for item in items):
            context.run(variable.set, value)
    return context


def _same(one: Any, other: Any) -> bool:
    """Return whether two values are one object, or are equal and cannot change."""
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    try:
        return hash(one) == hash(other) and (one == other) is True
    except Exception:
        return False


def traced_as(item: Item, batched: bool) -> AbstractContextManager[object]:
    """In a batch's context, have a recording put one item's share of the work down to its owner."""
    if not (batched and tap.observer):
        return _NO_CHANGE
    own = item.context.copy().run(get_contextvars)
    return bound_contextvars(**own | {"stage": get_contextvars()["stage"], "item": item.number})
