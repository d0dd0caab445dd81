"""The `streamrt` command. Each module here adds the subcommands of one feature."""

from streamrt.cli import info, quantize, run
from streamrt.cli.app import app, main

__all__ = ["app", "main"]

app.command()(info.info)
app.command()(run.run)
app.command()(quantize.quantize)
app.command()(quantize.dequantize)
