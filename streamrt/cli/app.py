"""The command-line application, and how it reports errors."""

import sys

import typer

from streamrt import StreamrtError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback()
def _root() -> None:
    """Asynchronous streams and events, on CUDA and on the CPU."""


def main() -> None:
    """Run a subcommand. A fault in the input ends it with one line and exit code 2."""
    try:
        app(prog_name="streamrt")
    except (StreamrtError, OSError) as error:
        typer.echo(f"streamrt: {error}", err=True)
        sys.exit(2)
