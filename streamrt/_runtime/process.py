"""What becomes of the devices in a fork and at the exit."""

import atexit
import concurrent.futures.thread  # noqa: F401 (see below)
import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from streamrt._runtime import last_calls
from streamrt._runtime.failure import report_for_the_last_time
from streamrt._runtime.signals import lock
from streamrt._support.user_code import user_code
from streamrt.backends import registry

if TYPE_CHECKING:
    from streamrt._runtime.device import Device
    from streamrt._runtime.line import Line, Stamp

_FORKED = (
    "this process was forked after streamrt had opened a device, and a device's threads do not "
    "survive a fork. Fork before the first use, or use the 'spawn' start method"
)
_OPENING = 10.0
"""Seconds for which the exit waits for a device that another thread is opening."""

devices: "dict[tuple[str, int], Device]" = {}
"""All that have been named, by type and index."""

refusal: str | None = None
"""Why no more devices may open."""


def opened() -> "list[Device]":
    """Return the devices that are open."""
    return [each for each in list(devices.values()) if each._opened]


def _after_fork() -> None:
    global refusal
    for each in devices.values():
        if each._opened or each._opening.locked():
            each._lost = refusal = _FORKED
            for line in each._lines:
                line.direct = False


os.register_at_fork(after_in_child=_after_fork)


class _Lines:
    """The lines of the devices that still work, as they are whenever they are read."""

    def __iter__(self) -> "Iterator[Line]":
        return (line for each in opened() if not each._lost for line in each._lines)


# Calls get their time first while all else still works: before the program's own exit handlers,
# and while Python, from 3.12.3, still starts threads. The last hook registered runs first, so
# calls can still use the executors of `concurrent.futures`, whose hook was registered on import.
with suppress(RuntimeError):  # the exit has begun already
    threading._register_atexit(last_calls.finish, _Lines())  # type: ignore[attr-defined]


def finish_calls() -> None:
    """As the program exits, wait for the calls that can finish."""
    last_calls.finish(_Lines())


def unfinished_calls() -> "list[Stamp]":
    """Return the calls that an exit now would drop."""
    return last_calls.unfinished(_Lines())


@atexit.register
def _at_exit() -> None:
    try:
        finish_calls()  # for those that other threads and handlers have added
    finally:
        last_calls.report(_Lines())
        _shut_down()


def _shut_down() -> None:
    report_for_the_last_time()
    if refusal:
        return
    known = list(devices.values())
    for each in known:  # a driver may crash if the process ends while it is starting
        if each._opening.acquire(timeout=_OPENING):
            each._opening.release()
    running = opened()
    with lock:
        for each in running:
            each._lost = each._lost or f"{each} was shut down, because the interpreter is exiting"
            for line in list(each._lines):
                line.lose()
    user_code.end()
    for device_type in {each.type for each in running}:
        registry.lookup(device_type).shutdown()
