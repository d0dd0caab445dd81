"""The exceptions of pipelines."""

import traceback

from streamrt._model.errors import StreamrtError


class StageError(StreamrtError):
    """A stage failed on one item, or in its setup if `item` is None. `__cause__` says why."""

    def __init__(self, stage: str, item: int | None, cause: BaseException) -> None:
        where = "in its setup" if item is None else f"on item {item}"
        # A SyntaxError begins with indented lines that only quote the source.
        lines = traceback.format_exception_only(cause)
        reason = next(line for line in lines if not line.startswith(" ")).strip()
        super().__init__(f"stage {stage!r} failed {where}: {reason}")
        self.stage = stage
        self.item = item
        self.__cause__ = cause

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.stage, self.item, self.__cause__)


class PipelineClosedError(StreamrtError):
    """The pipeline is not running, or it stopped before an item was through."""
