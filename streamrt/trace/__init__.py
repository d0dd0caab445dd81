"""Record what a program enqueues, then check it, replay it and look at it anywhere.

Reading a trace never runs code from it. A damaged one raises `FormatError`.
"""

from streamrt.trace._check import CheckReport, check
from streamrt.trace._export import export
from streamrt.trace._findings import ReplayReport
from streamrt.trace._recorder import record
from streamrt.trace._replay import replay
from streamrt.trace._show import Summary, show
from streamrt.trace._slice import slice  # noqa: A004

__all__ = [
    "CheckReport",
    "ReplayReport",
    "Summary",
    "check",
    "export",
    "record",
    "replay",
    "show",
    "slice",
]
