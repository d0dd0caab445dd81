"""Copies that streamrt makes on a user's behalf."""

from streamrt._model.layout import contiguous
from streamrt._model.site import caller
from streamrt._runtime import ambient, submit
from streamrt._runtime.plan import copy_plan
from streamrt._runtime.stream import Stream
from streamrt._runtime.tensor import Tensor


def duplicate(x: Tensor, stream: Stream | None = None) -> Tensor:
    """Like `copy`, but errors and traces name the user's line, however far up the stack it is."""
    source, device = x._region, x.device
    target = ambient.target_for(device, stream)
    region, lease = submit.allocate(target, device, contiguous(x.dtype, x.shape))
    if x.size:
        plan = copy_plan(device, source.layout, region.layout)
        submit.launch(target, plan, [source.address, region.address], [source], [region], caller())
    return Tensor(region, lease)
