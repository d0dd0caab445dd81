"""A kernel spec bound to a device, and loaded there when first needed."""

from functools import partial
from typing import TYPE_CHECKING

from streamrt._model.layout import Layout
from streamrt._model.planning import copy_spec
from streamrt._model.specs import Spec
from streamrt._runtime.signals import Signal, offload
from streamrt._support.threads import compilers

if TYPE_CHECKING:
    from streamrt._runtime.device import Device

_MAX_CACHED = 4096


class Plan:
    """All about a launch that does not change with addresses and scalars.

    `kernel` is None until it is loaded. `result` is the layout of an output made for the caller.
    """

    __slots__ = ("device", "kernel", "name", "result", "spec")

    def __init__(
        self, name: str, device: "Device", spec: Spec, result: Layout | None = None
    ) -> None:
        self.name = name
        self.device = device
        self.spec = spec
        self.result = result
        self.kernel = device._processor.find(spec)

    async def loaded(self, until: Signal | None = None) -> object | None:
        """From a backlog job, return the kernel. A user's gives None once `until` has fired."""
        if self.kernel is None:
            processor = self.device._processor
            self.kernel = processor.find(self.spec) or await offload(
                compilers, partial(processor.load, self.spec)
            )
        return self.kernel

    def remember(self, key: tuple[object, ...]) -> "Plan":
        """Put the plan in its device's cache."""
        plans = self.device._plans
        if len(plans) >= _MAX_CACHED:
            plans.clear()
        plans[key] = self
        return self


def copy_plan(device: "Device", source: Layout, target: Layout) -> Plan:
    """Return the plan of a copy between two layouts that are not empty."""
    key = (copy_spec, source, target)
    return device._plans.get(key) or Plan("copy", device, copy_spec(source, target)).remember(key)
