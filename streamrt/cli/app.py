"""The command-line application, and how it reports errors."""

import io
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
def _root(context: typer.Context) -> None:
    """Asynchronous streams and events, on CUDA and on the CPU."""
    # A terminal may lack a character of a report. Under `record`, the output is the program's.
    if context.invoked_subcommand != "record" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")


def main() -> None:
    """Run a subcommand. A fault in the input ends it with one line and exit code 2."""
    try:
        app(prog_name="streamrt")
    except (StreamrtError, OSError) as error:
        typer.echo(f"streamrt: {error}", err=True)
        sys.exit(2)
