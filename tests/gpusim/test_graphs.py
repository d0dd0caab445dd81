"""Explicit graphs and conditional nodes."""

import numpy as np
from cuda.bindings import driver as cu

from tests.gpusim.client import (
    gpusim,
    hold,
    launch,
    load,
    new_stream,
    ok,
    parameters,
    pinned,
    simulated,
    status,
    use,
)

Conditional = cu.CUgraphConditionalNodeType
IF, WHILE = Conditional.CU_GRAPH_COND_TYPE_IF, Conditional.CU_GRAPH_COND_TYPE_WHILE


def kernel_params(function, *arguments):
    params = cu.CUDA_KERNEL_NODE_PARAMS()
    params.func = function
    params.gridDimX = params.gridDimY = params.gridDimZ = 1
    params.blockDimX = params.blockDimY = params.blockDimZ = 1
    params.kernelParams = parameters(*arguments)
    return params


def kernel_node(graph, after, function, *arguments):
    params = kernel_params(function, *arguments)
    return ok(cu.cuGraphAddKernelNode(graph, after, len(after), params))


def new_handle(graph):
    return ok(cu.cuGraphConditionalHandleCreate(graph, ok(cu.cuCtxGetCurrent()), 0, 0))


def conditional_params(handle, kind, size=1):
    params = cu.CUgraphNodeParams()
    params.type = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
    params.conditional.handle, params.conditional.type = handle, kind
    params.conditional.size, params.conditional.ctx = size, ok(cu.cuCtxGetCurrent())
    return params


def conditional(graph, after, handle, kind, size=1):
    params = conditional_params(handle, kind, size)
    node = ok(cu.cuGraphAddNode(graph, after, None, len(after), params))
    return node, *(cu.CUgraph(int(params.conditional.phGraph_out[n])) for n in range(size))


def memset_params(address, value):
    params = cu.CUDA_MEMSET_NODE_PARAMS()
    params.dst, params.value = address, value
    params.elementSize, params.width, params.height = 4, 1, 1
    return params


def run(executable):
    ok(cu.cuGraphLaunch(executable, 0))
    ok(cu.cuCtxSynchronize())


@simulated()
def test_nested_loops_and_branches():
    use()
    fill, add, below = load("fill add below")
    outer, inner, early, late = (pinned() for _ in range(4))
    graph = ok(cu.cuGraphCreate(0))
    rows, columns, branch = (new_handle(graph) for _ in range(3))
    _, row = conditional(graph, [kernel_node(graph, [], below, rows, outer, 5)], rows, WHILE)
    reset = kernel_node(row, [], fill, inner, 0)
    armed = kernel_node(row, [reset], below, columns, inner, 3)
    loop, cell = conditional(row, [armed], columns, WHILE)
    chosen = kernel_node(cell, [], below, branch, outer, 2)
    choice, then, otherwise = conditional(cell, [chosen], branch, IF, 2)
    kernel_node(then, [], add, early, 1)
    kernel_node(otherwise, [], add, late, 1)
    kernel_node(cell, [kernel_node(cell, [choice], add, inner, 1)], below, columns, inner, 3)
    kernel_node(row, [kernel_node(row, [loop], add, outer, 1)], below, rows, outer, 5)
    executable = ok(cu.cuGraphInstantiate(graph, 0))
    ok(cu.cuGraphDestroy(graph))
    for _ in range(2):  # The second launch has no rounds left to run.
        run(executable)
        assert (outer[0], early[0], late[0]) == (5, 6, 9)


@simulated()
def test_a_host_store_stops_an_endless_loop_that_starves_nobody():
    use()
    fill, below = load("fill below")
    stop, other, stream, side = pinned(), pinned(), new_stream(), new_stream()
    graph = ok(cu.cuGraphCreate(0))
    handle = new_handle(graph)
    _, body = conditional(graph, [kernel_node(graph, [], below, handle, stop, 1)], handle, WHILE)
    kernel_node(body, [], below, handle, stop, 1)
    executable = ok(cu.cuGraphInstantiate(graph, 0))
    ok(cu.cuGraphUpload(executable, stream))
    ok(cu.cuGraphLaunch(executable, stream))
    ok(cu.cuGraphExecDestroy(executable))
    while gpusim.kernel_counts()["below"] < 10:
        ok(launch(fill, other, 1, stream=side))
        ok(cu.cuStreamSynchronize(side))
    assert status(cu.cuStreamQuery(stream)) == "NOT_READY"
    stop[0] = 1
    ok(cu.cuStreamSynchronize(stream))


@simulated()
def test_an_update_applies_only_to_later_launches():
    use()
    add, cell, stream = load("add"), pinned(), new_stream()
    graph = ok(cu.cuGraphCreate(0))
    node = kernel_node(graph, [], add, cell, 1)
    executable = ok(cu.cuGraphInstantiate(graph, 0))
    gate = hold(stream)
    ok(cu.cuGraphLaunch(executable, stream))
    ok(cu.cuGraphExecKernelNodeSetParams(executable, node, kernel_params(add, cell, 10)))
    gate[0] = 1
    run(executable)
    assert cell[0] == 11
    assert gpusim.call_counts()["cuGraphInstantiateWithFlags"] == 1


@simulated()
def test_memset_child_empty_and_copy_nodes():
    context = use()
    add, cell, result = load("add"), ok(cu.cuMemAlloc(4)), pinned()
    graph, child = ok(cu.cuGraphCreate(0)), ok(cu.cuGraphCreate(0))
    kernel_node(child, [], add, cell, 2)
    node = ok(cu.cuGraphAddMemsetNode(graph, [], 0, memset_params(cell, 40), context))
    node = ok(cu.cuGraphAddChildGraphNode(graph, [node], 1, child))
    ok(cu.cuGraphDestroy(child))
    node = ok(cu.cuGraphAddEmptyNode(graph, [node], 1))
    copy = cu.CUDA_MEMCPY3D()
    copy.srcMemoryType, copy.srcDevice = cu.CUmemorytype.CU_MEMORYTYPE_DEVICE, cell
    copy.dstMemoryType, copy.dstHost = cu.CUmemorytype.CU_MEMORYTYPE_HOST, result.ctypes.data
    copy.WidthInBytes, copy.Height, copy.Depth = 4, 1, 1
    ok(cu.cuGraphAddMemcpyNode(graph, [node], 1, copy, context))
    run(ok(cu.cuGraphInstantiate(graph, 0)))
    assert result[0] == 42


@simulated()
def test_nodes_without_an_edge_run_in_either_order():
    use()
    fill, cell, graph = load("fill"), pinned(), ok(cu.cuGraphCreate(0))
    kernel_node(graph, [], fill, cell, 1)
    kernel_node(graph, [], fill, cell, 2)
    executable = ok(cu.cuGraphInstantiate(graph, 0))
    assert {run(executable) or cell[0] for _ in range(40)} == {1, 2}


@simulated("--gpus 2", says="a conditional body cannot hold")
def test_the_rules_of_conditional_nodes():
    use(1)
    foreign = load("fill")
    context = use(0)
    graph = ok(cu.cuGraphCreate(0))
    handle = new_handle(graph)
    assert status(cu.cuGraphInstantiate(graph, 0)) == "INVALID_VALUE"
    _, body = conditional(graph, [], handle, WHILE)
    event_node = cu.CUgraphNodeParams()
    event_node.type = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_EVENT_RECORD
    pageable, copy = np.zeros(2, np.int32), cu.CUDA_MEMCPY3D()
    copy.srcMemoryType = copy.dstMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_HOST
    copy.srcHost, copy.dstHost = pageable.ctypes.data, pageable.ctypes.data + 4
    copy.WidthInBytes, copy.Height, copy.Depth = 4, 1, 1
    pooled = memset_params(ok(cu.cuMemAllocAsync(4, 0)), 0)
    for refused in (
        cu.cuGraphAddNode(body, [], None, 0, event_node),
        cu.cuGraphAddKernelNode(body, [], 0, kernel_params(foreign, pinned(), 1)),
        cu.cuGraphAddMemcpyNode(body, [], 0, copy, context),
        cu.cuGraphAddMemsetNode(body, [], 0, pooled, context),
        cu.cuGraphAddNode(graph, [], None, 0, conditional_params(handle, IF)),
        cu.cuGraphDestroy(body),
    ):
        assert status(refused) == "INVALID_VALUE"
    assert status(cu.cuGraphClone(graph)) == "NOT_SUPPORTED"
    executable = ok(cu.cuGraphInstantiate(graph, 0))
    assert status(cu.cuGraphInstantiate(graph, 0)) == "NOT_SUPPORTED"
    ok(cu.cuGraphLaunch(executable, 0))
    assert status(cu.cuCtxSynchronize()) == "LAUNCH_FAILED"
    assert "never set" in gpusim.violations()[-1]
