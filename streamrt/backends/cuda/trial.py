"""A trial loop, which a device must get right before it runs anyone's graph.

A cached graph gets new addresses through updates of kernel nodes inside conditional bodies. NVIDIA
does not say that updates reach there, and one that was lost would overwrite the last run's memory.
"""

import ctypes
from contextlib import ExitStack
from typing import TYPE_CHECKING

from streamrt._model.errors import StreamrtError
from streamrt._model.program import Block, Invoke, Loop, Outcome, Program
from streamrt.backends.cuda import codegen
from streamrt.backends.cuda.driver import call, cu
from streamrt.backends.cuda.flow import Flow
from streamrt.backends.cuda.graphs import Executable
from streamrt.backends.cuda.plans import Plan
from streamrt.backends.cuda.streams import create_stream

if TYPE_CHECKING:
    from streamrt.backends.cuda.processor import CudaProcessor

_ROUNDS = 2
_SERIAL = 1  # Not what the stop word holds.
_NO_DEADLINE = 2**62


def require(processor: "CudaProcessor") -> None:
    """Raise unless the device passes. The first call blocks; an error in it is no verdict."""
    graphs = processor.graphs
    with graphs.trial_lock:
        if graphs.passed_trial is None:
            graphs.passed_trial = _passes(processor)
    if not graphs.passed_trial:
        raise StreamrtError(
            "a trial loop gave a wrong result; upgrade the driver, or use resolve='host'"
        )


def _flow(processor: "CudaProcessor", condition: int, total: int, blocks: int) -> Flow:
    plan = Plan(codegen.CONTROL, "tally", words=1, grid=(blocks, 1, 1), block=(1, 1, 1))
    body = Block(1, (Invoke(processor.modules.load(plan), (total,)),))
    return Flow(Program(Loop(condition, Block(0, ()), body, _ROUNDS), 2))


def _passes(processor: "CudaProcessor") -> bool:
    layout = ctypes.c_uint64 * 3
    with processor.context.current(), ExitStack() as stack:
        host = processor.pinned.borrow(ctypes.sizeof(layout))
        stack.callback(processor.pinned.give_back, host, ctypes.sizeof(layout))
        words = layout.from_address(host)
        words[:] = [1, 0, 0]  # a true condition, and a total for each run
        flows = [_flow(processor, host, host + 8 * run, blocks=run) for run in (1, 2)]
        executable = Executable(processor, flows[0])
        stack.callback(executable.destroy)
        executable.orders.nanoseconds = _NO_DEADLINE
        stream = create_stream()
        stack.callback(cu.cuStreamDestroy, stream)
        for flow in flows:
            executable.bind(flow, executable.stale(flow))
            executable.table[:] = flow.table(_SERIAL)
            call(cu.cuGraphLaunch, executable.handle, stream)
            call(cu.cuStreamSynchronize, stream)
            if flow.outcome(executable.table) != Outcome("limit", (_ROUNDS + 1, _ROUNDS), _ROUNDS):
                return False
        return words[1:] == [_ROUNDS, 2 * _ROUNDS]
