"""What becomes of the devices in a fork and at the exit."""

import atexit
import os
from typing import TYPE_CHECKING

from streamrt._runtime.failure import report_for_the_last_time
from streamrt._runtime.signals import lock
from streamrt.backends import registry

if TYPE_CHECKING:
    from streamrt._runtime.device import Device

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


@atexit.register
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
    for device_type in {each.type for each in running}:
        registry.lookup(device_type).shutdown()
