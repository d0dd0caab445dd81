"""Writing a trace for a viewer."""

from pathlib import Path

from streamrt._support.files import atomic_write
from streamrt.trace._drawing.timeline import Timeline
from streamrt.trace._format.paths import PathLike
from streamrt.trace._reading.reader import Progress

MAX_EVENTS = 2_000_000
"""Commands in one JSON file, which is then about 400 MB. Browsers open little more."""


def export(path: PathLike, output: PathLike, *, progress: Progress | None = None) -> None:
    """Write a trace as Chrome trace events, for an `output` named .json, or as a picture, .svg."""
    # Imported here, so that a program that only records does not load an XML library.
    from streamrt.trace._drawing import perfetto, svg

    writers = {".json": perfetto.write, ".svg": svg.write}
    output = Path(output)
    suffix = output.suffix.lower()
    if suffix not in writers:
        raise ValueError(f"cannot tell the format of {output}; name it .json or .svg")
    if output.exists() and output.samefile(path):
        raise ValueError(f"{output} is the trace itself; choose another name")
    timeline = Timeline(path, progress)
    if suffix == ".json" and len(timeline.spans) > MAX_EVENTS:
        raise ValueError(
            f"{path} has {len(timeline.spans):,} commands, and viewers cannot open more than "
            f"{MAX_EVENTS:,}; cut out a part with `streamrt slice`, or export to .svg"
        )
    with atomic_write(output) as file:
        writers[suffix](timeline, file)
