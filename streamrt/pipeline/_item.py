"""An item on its way through a pipeline."""

from collections.abc import Callable, Sequence
from contextvars import Context, copy_context
from time import perf_counter
from typing import Any

from structlog.contextvars import bind_contextvars, get_contextvars, unbind_contextvars

from streamrt._runtime.event import Event
from streamrt.pipeline._launches import Launches
from streamrt.pipeline._loop import Flag


class Item:
    """A value and its fate. At any time one queue or one worker holds it.

    An item that is `over` has failed or was cancelled. It keeps its place in the pipeline until
    its holder lets go, since until then it also keeps its memory.
    """

    # Set by a device stage that hands the item on before its work has finished.
    written: Event | None = None
    verdict: Flag | None = None
    """Set once that stage knows whether it failed on the item."""

    interrupt: Callable[[], None] | None = None
    """How to tell the holder that the item is over."""

    launches: tuple[Launches, ...] = ()
    """Those of every stage so far, since an item is handed on before its work has finished."""

    error: Exception | None = None
    over = False
    position = 0
    arrived = 0.0
    deaths = 0

    def __init__(self, number: int, value: Any, deliver: Callable[["Item"], None]) -> None:
        self.number = number
        self.value = value
        self.deliver = deliver
        self.context = copy_context()
        self.born = perf_counter()

    def take(self) -> Any:
        """Return the value and forget it, so that it lives no longer than its user needs."""
        value, self.value = self.value, None
        return value

    def stop_loops(self) -> None:
        """Now that the item is over, stop its loops, but for those that a batch still needs."""
        launches, self.launches = self.launches, ()
        for each in launches:
            each.stop_if_unwanted()

    def outcome(self) -> Any:
        """Return the result or raise the error, and forget it.

        An error's traceback leads back here, and that cycle would keep its frames' tensors alive.
        """
        if self.error is None:
            return self.take()
        try:
            raise self.error
        finally:
            self.error = None


def labelled(stage: str, items: Sequence[Item], batched: bool) -> Context:
    """Return the submitter's context variables, with the stage and item bound for structlog."""
    context = items[0].context.copy()
    if not batched:
        context.run(bind_contextvars, stage=stage, item=items[0].number)
        return context
    # A batch must not pass for the work of its first submitter.
    first = context.run(get_contextvars)
    for item in items[1:]:
        theirs = item.context.copy().run(get_contextvars)
        differing = [key for key, value in first.items() if not _same(theirs.get(key), value)]
        context.run(unbind_contextvars, *differing)
    context.run(bind_contextvars, stage=stage, item=[item.number for item in items])
    return context


def _same(one: object, other: object) -> bool:
    return one is other or (
        isinstance(one, str | int) and type(one) is type(other) and one == other
    )
