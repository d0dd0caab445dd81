"""A back end's queue as backlog jobs drive it: whatever would block is awaited instead."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from streamrt._runtime.plan import Plan
from streamrt._runtime.signals import FIRED, Signal
from streamrt.backends.protocol import Queue

if TYPE_CHECKING:
    from streamrt._runtime.device import Device

T = TypeVar("T")


class Lane:
    """A queue and the ticket of the last thing submitted to it."""

    def __init__(self, device: "Device", queue: Queue) -> None:
        self.device = device
        self.queue = queue
        self.ticket = 0

    def reached(self, ticket: int) -> Signal:
        """Return a signal for when a ticket has completed."""
        if self.device._lost or ticket <= self.queue.completed():
            return FIRED
        signal = Signal()
        self.queue.notify(ticket, signal.fire)
        return signal

    async def accepted(self, method: Callable[..., T | None], *args: object) -> T:
        """Call one of the queue's submitting methods until it takes the work."""
        while not (result := method(*args)):
            ready = Signal()
            self.queue.when_ready(ready.fire)
            await ready
            self.device._check()
        return result

    async def submit(self, method: Callable[..., int], *args: object) -> int:
        """Submit work, and return its ticket."""
        self.ticket = await self.accepted(method, *args)
        return self.ticket

    async def launch(self, plan: Plan, words: Sequence[int]) -> None:
        """Submit a kernel, loading it first if need be."""
        await self.submit(self.queue.launch, await plan.loaded(), words)

    async def drain(self) -> None:
        """Wait until all that was submitted has finished."""
        await self.reached(self.ticket)
        self.device._check()
