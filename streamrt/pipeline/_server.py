"""Remote stages, as an actor sees them: a pipeline of one stage, on an event loop of its own."""

import inspect
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from time import perf_counter
from typing import Any

from anyio.from_thread import start_blocking_portal
from structlog.contextvars import bound_contextvars

from streamrt._model.site import Site, on_behalf_of
from streamrt.pipeline._errors import StageError
from streamrt.pipeline._stage import Stage, split_batch
from streamrt.pipeline._tree import Tree, writable


class Server:
    """Runs a stage's function on the batches that the driver sends, until its process ends."""

    def __init__(
        self,
        fn: Callable[..., Any],
        setup: Callable[[], Any] | None,
        name: str,
        device: str,
        batched: bool,
        site: Site,
    ) -> None:
        from streamrt.pipeline._pipeline import Pipeline

        self._fn = fn
        self._batched = batched
        self._threaded = device == "host"
        stage = Stage(self._apply, on=device, name=name, setup=setup)
        stage._site = self._site = site
        self._pipe = Pipeline(stage)
        self._open = ExitStack()
        self._portal = self._open.enter_context(start_blocking_portal())
        try:
            self._open.enter_context(self._portal.wrap_async_context_manager(self._pipe))
        except StageError as error:
            self._open.close()
            raise _cause(error) from None

    def __call__(self, labels: dict[str, Any], *values: Any) -> list[Any]:
        """Return the seconds that a batch took, and then its results."""
        start = perf_counter()
        results = self._portal.call(self._submit, labels, writable(list(values)))
        return [perf_counter() - start, *results]

    async def _submit(self, labels: dict[str, Any], values: list[Any]) -> Any:
        on_behalf_of.set(self._site)
        # The driver has formed the batch, so here it is one item.
        try:
            with bound_contextvars(**labels):
                tree = Tree(await self._pipe._submit(values, labels["item"]))
        except StageError as error:
            raise _cause(error) from None
        await tree.download()
        return tree.build()

    def _apply(self, values: list[Any], *state: Any) -> Any:
        size = len(values)
        result = self._fn(values if self._batched else values[0], *state)
        if not inspect.isawaitable(result):
            return self._listed(result, size)
        return result if self._threaded else self._listed_later(result, size)

    def _listed(self, result: Any, size: int) -> list[Any]:
        return split_batch(result, size) if self._batched else [result]

    async def _listed_later(self, result: Awaitable[Any], size: int) -> list[Any]:
        return self._listed(await result, size)


def _cause(error: StageError) -> Exception:
    """Unwrap a failure, since the driver names the stage and item itself."""
    cause = error.__cause__
    return cause if isinstance(cause, Exception) else RuntimeError(f"it raised {cause!r}")
