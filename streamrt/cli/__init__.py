"""The `streamrt` command. Each module here adds the subcommands of one feature."""

from streamrt.cli import info
from streamrt.cli.app import app, main

__all__ = ["app", "main"]

app.command()(info.info)
