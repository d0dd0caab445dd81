"""Commands made of other commands."""

import copy
from collections.abc import Sequence
from itertools import chain
from typing import ClassVar, Self

from streamrt._control.compile.compiled import CompiledGraph
from streamrt._control.graph import Graph
from streamrt._control.sequence import attempt_all
from streamrt._model.site import Site
from streamrt._runtime.command import Command
from streamrt._runtime.failure import Failure
from streamrt._runtime.job import Job
from streamrt._runtime.regions import Region


class Compound(Command):
    """Reads and writes all that its members may. They mark what is spoiled, each for itself."""

    is_loop: ClassVar[bool] = False
    """A loop, unlike the others, can stop early and still leave a result."""

    def __init__(
        self, name: str, site: Site, graphs: Sequence[Graph], reads: Sequence[Region] = ()
    ) -> None:
        members = [command for graph in graphs for command in graph.checked_commands()]
        super().__init__(
            name,
            site,
            list(dict.fromkeys([*reads, *(region for each in members for region in each.reads)])),
            list(dict.fromkeys(region for each in members for region in each.writes)),
        )
        self.graphs = graphs
        self.members = members
        inner = [member for member in members if isinstance(member, Compound)]
        inner_loop = any(each.endless for each in inner)
        self.endless = self.is_loop or inner_loop
        self.has_call = any(member.has_call for member in members)
        self.stop_may_spoil = inner_loop or not self.is_loop
        self._all_graphs: list[Graph] = list(
            dict.fromkeys(chain(graphs, *(x._all_graphs for x in inner)))
        )
        self._compiled: CompiledGraph | None = None

    def for_launch(self, site: Site) -> Self:
        """Return the command as it is to be enqueued now, from a site."""
        self._compiled = CompiledGraph.current(self._all_graphs, self._compiled)
        twin = copy.copy(self)
        twin.site = site
        return twin


def compiled_graph_of(job: Job) -> CompiledGraph:
    """Return the compiled graph of the command that a job was enqueued for."""
    assert isinstance(job.command, Compound)
    assert job.command._compiled is not None
    return job.command._compiled


class GraphLaunch(Compound):
    """A graph on a stream. Its commands succeed and fail one by one, as if enqueued one by one."""

    def __init__(self, site: Site, graph: Graph) -> None:
        super().__init__("net", site, [graph])

    async def attempt(self, job: Job) -> Failure | None:
        """Attempt each command, and return the first failure."""
        commands = await compiled_graph_of(job).commands()
        return await attempt_all(job, commands[self.graphs[0]], keep_going=True)

    def parts(self) -> Sequence[Command]:
        """Return the graph's commands."""
        return self.members
