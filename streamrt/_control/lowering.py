"""From a loop or branch to a program that the device runs alone."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, cast

from streamrt._control.net import Net
from streamrt._model.atlas import Atlas
from streamrt._model.program import Block, Branch, Invoke, Loop, Outcome, Program
from streamrt._runtime.command import Command, Launch
from streamrt._runtime.job import Job
from streamrt._runtime.plan import Plan
from streamrt._runtime.regions import Region
from streamrt._runtime.signals import Signal
from streamrt._runtime.stains import cleanse

if TYPE_CHECKING:
    from streamrt._control.decisions import Decision


class Lowered:
    """A decision's fused commands, what they need on entry, and their program once it is built."""

    ROOT_BODY = 1
    """The number of the root's second block."""

    def __init__(self, root: "Decision", commands: Mapping[Net, Sequence[Command]]) -> None:
        self.refused = False
        self.inputs: list[Region] = []
        """The regions that may be read before the program has written them."""
        self._device = root.condition.device
        self._commands = commands
        self._plans: list[Plan] = []
        self._entered: list[Region] = []
        self._program: Program | None = None
        self._writes: list[list[Region]] = []
        self._loop_bodies: set[int] = set()
        self._survey(root, Atlas())
        self.inputs = list(dict.fromkeys(self.inputs))

    def _survey(self, decision: "Decision", written: Atlas[Region]) -> None:
        first, second = decision.nets
        if decision.stops_whole:  # a loop, whose first net always runs, and before the test
            self._survey_net(first, written)
            self._need(decision.condition._region, written)
        else:
            self._need(decision.condition._region, written)
            self._survey_maybe(first, written)
        self._survey_maybe(second, written)

    def _survey_maybe(self, net: Net, written: Atlas[Region]) -> None:
        before = len(self._entered)
        self._survey_net(net, written)
        while len(self._entered) > before:
            written.remove(self._entered.pop())

    def _survey_net(self, net: Net, written: Atlas[Region]) -> None:
        for command in self._commands[net]:
            if not isinstance(command, Launch):
                self._survey(cast("Decision", command), written)
                continue
            self._plans.append(command.plan)
            for region in command.reads:
                self._need(region, written)
            for region in command.writes:
                if region not in written:
                    written.add(region)
                    self._entered.append(region)

    def _need(self, region: Region, written: Atlas[Region]) -> None:
        if not any(done.covers(region) for done in written.overlapping(region)):
            self.inputs.append(region)

    async def _build(self, decision: "Decision", writes: list[list[Region]]) -> Loop | Branch:
        number = len(writes)
        writes += [[], []]
        if decision.stops_whole:
            self._loop_bodies.add(number + 1)
        blocks = []
        for place, net in enumerate(decision.nets, number):
            nodes: list[Invoke | Loop | Branch] = []
            for command in self._commands[net]:
                if isinstance(command, Launch):
                    nodes.append(Invoke(await command.plan.loaded(), tuple(command.words)))
                    writes[place] += command.writes
                else:
                    nodes.append(await self._build(cast("Decision", command), writes))
            blocks.append(Block(place, tuple(nodes)))
        return decision.node(*blocks)

    async def run(self, job: Job, root: "Decision", rounds_done: int) -> Outcome:
        """Run the program to its end. The root loop has had `rounds_done` rounds on the host."""
        if self._program is None:
            for plan in self._plans:
                if not await plan.loaded(job.stopping):
                    job.check(root)
                    if root.stops_whole:
                        return Outcome("stopped", (0, 0))
            writes: list[list[Region]] = []
            self._program = Program(await self._build(root, writes), len(writes))
            self._writes = writes
        program = self._program
        if rounds_done and isinstance(loop := program.root, Loop) and loop.max_rounds:
            rest = dataclasses.replace(loop, max_rounds=loop.max_rounds - rounds_done)
            program = Program(rest, program.blocks)

        lane, ended = await job.on(self._device), Signal()
        results: list[Outcome | Exception] = []

        def done(result: Outcome | Exception) -> None:
            results.append(result)
            ended.fire()

        stop = lane.queue.run(program, done).stop
        job.stopping.subscribe(stop)
        await ended
        job.stopping.unsubscribe(stop)
        self._device._check()
        if isinstance(outcome := results.pop(), Exception):
            raise outcome
        for regions, entries in zip(self._writes, outcome.entries, strict=True):
            if entries:
                cleanse(regions)
                if job.watch:
                    job.watch.wrote(regions)
        if job.watch:
            for body in self._loop_bodies:
                outermost = body == self.ROOT_BODY and job.command is root
                job.watch.looped(outcome.entries[body], outermost)
        return outcome
