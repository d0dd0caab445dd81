"""The `streamrt` command. Each module here adds the subcommands of one feature."""

from streamrt.cli import info, quantize, record, run, trace
from streamrt.cli.app import app, main

__all__ = ["app", "main"]

app.command()(info.info)
app.command()(run.run)
app.command()(quantize.quantize)
app.command()(quantize.dequantize)
app.command(context_settings=record.SETTINGS)(record.record)
for _command in trace.show, trace.check, trace.replay, trace.slice, trace.export:
    app.command()(_command)
