"""Building, instantiating and launching explicit graphs."""

import ctypes
from ctypes import Structure, Union, c_int, c_uint, c_uint64

from gpusim import record
from gpusim.api.copies import Box, Copy3D, Fill, pitched_copy
from gpusim.api.kernels import Function, Launch, Launchable, Shape
from gpusim.api.streams import call_host_function
from gpusim.errors import CudaError, Status, require
from gpusim.graphs import (
    CHILD,
    CONDITIONAL,
    EMPTY,
    HOST,
    IF,
    KERNEL,
    MEMCPY,
    MEMSET,
    SWITCH,
    WHILE,
    Action,
    Condition,
    Graph,
    GraphExec,
    Node,
)
from gpusim.machine import Context, current_context
from gpusim.marshal import U32, array, structure
from gpusim.options import options
from gpusim.scheduler import Stream, await_context_lock

ASSIGN_DEFAULT = 1
INSTANTIATE_UPLOAD, INSTANTIATE_DEVICE_LAUNCH = 2, 4


class KernelParams(Structure):
    _fields_ = structure(
        {"function": c_uint64, "shape": Shape, "pointers extra kernel context": c_uint64}
    )


class CopyParams(Structure):
    _fields_ = structure({"flags context": c_uint64, "copy": Copy3D})


class MemsetParams(Structure):
    _fields_ = structure(
        {"address pitch": c_uint64, "value element": c_uint, "width height context": c_uint64}
    )


class HostParams(Structure):
    _fields_ = structure({"function data": c_uint64})


class ChildParams(Structure):
    _fields_ = structure({"graph": c_uint64, "ownership": c_int})


class ConditionalParams(Structure):
    _fields_ = structure({"handle": c_uint64, "type size": c_uint, "bodies context": c_uint64})


class AnyParams(Union):
    _fields_ = structure(
        {
            "kernel": KernelParams,
            "copy": CopyParams,
            "memset": MemsetParams,
            "host": HostParams,
            "child": ChildParams,
            "conditional": ConditionalParams,
        }
    )


class NodeParams(Structure):
    _fields_ = structure({"type": c_int, "reserved": c_int * 3, "of": AnyParams})


class InstantiateParams(Structure):
    _fields_ = structure({"flags stream error_node": c_uint64, "result": c_int})


_body_arrays: dict[int, ctypes.Array[c_uint64]] = {}  # What `phGraph_out` points to, by node.


def _nodes(address: int, count: int) -> list[Node]:
    return [Node.find(handle) for handle in array(c_uint64, address, count)]


def _context(handle: int) -> Context:
    return (Context.find(handle) if handle else current_context()).check()


def _launch(params: KernelParams) -> Launch:
    found = Launchable.find(params.function or params.kernel)
    function = found if isinstance(found, Function) else found.in_context(_context(params.context))
    return Launch(function, params.shape, params.pointers, params.extra)


def _copy(description: Copy3D, context: Context) -> Action:
    copy = pitched_copy(description)
    for box in (copy.source, copy.target):
        box.mapped()
        box.check_reach(context, write=box is copy.target)
    return lambda _: copy()


def _memset(params: MemsetParams, context: Context) -> Action:
    require(params.element in (1, 2, 4), "elementSize must be 1, 2 or 4")
    require(params.width and params.height, "the memset is empty")
    box = Box(params.address, (params.height, params.width * params.element), (params.pitch,))
    pooled = box.allocation and box.allocation.pool
    require(not pooled, "a memset node does not work on pool memory; use a kernel")
    box.check_reach(context, write=True)
    fill = Fill(box, params.value, params.element)
    return lambda _: fill()


def _add_conditional(graph: Graph, after: list[Node], params: ConditionalParams) -> Node:
    if options.no_conditional_nodes:
        raise CudaError(Status.NOT_SUPPORTED)
    condition, context = Condition.find(params.handle), Context.find(params.context)
    require(condition.type is None, "the handle already has a conditional node")
    require(graph in condition.graph.family(), "the handle was created for another graph")
    require(context is condition.context, "the handle was created for another context")
    most = {IF: 2, WHILE: 1, SWITCH: params.size}.get(params.type, 0)
    require(1 <= params.size <= most, f"type {params.type} cannot have {params.size} bodies")
    node = Node(graph, CONDITIONAL, after, context=context)
    node.condition, condition.type = condition, params.type
    node.graphs = [Graph(graph, context) for _ in range(params.size)]
    bodies = _body_arrays[node.handle] = (c_uint64 * params.size)(*(g.handle for g in node.graphs))
    params.bodies = ctypes.addressof(bodies)
    return node


def cuGraphCreate(out: c_uint64, flags: U32) -> None:
    require(flags == 0, "the flags must be 0")
    out.value = Graph().handle


def cuGraphClone(out: c_uint64, graph: Graph) -> None:
    clone = Graph()
    try:
        out.value = graph.copy_into(clone).handle
    except CudaError:
        clone.destroy()
        raise


def cuGraphDestroy(graph: Graph) -> None:
    require(not graph.implicit, "the graph belongs to a node")
    for each in graph.family():
        for node in each.nodes:
            _body_arrays.pop(node.handle, None)
    graph.destroy()


def cuGraphConditionalHandleCreate(
    out: c_uint64, graph: Graph, context: Context, default: U32, flags: U32
) -> None:
    if options.no_conditional_nodes:
        raise CudaError(Status.NOT_SUPPORTED)
    require(flags <= ASSIGN_DEFAULT, f"unknown flags {flags:#x}")
    out.value = Condition(graph, context.check(), default if flags else None).handle


def cuGraphAddEmptyNode(out: c_uint64, graph: Graph, after: int, count: int) -> None:
    out.value = Node(graph, EMPTY, _nodes(after, count)).handle


def cuGraphAddKernelNode(
    out: c_uint64, graph: Graph, after: int, count: int, params: KernelParams
) -> None:
    launch = _launch(params)
    context = launch.function.module.context
    out.value = Node(graph, KERNEL, _nodes(after, count), launch, context).handle


def cuGraphAddMemcpyNode(
    out: c_uint64, graph: Graph, after: int, count: int, params: Copy3D, context: int
) -> None:
    owner = _context(context)
    out.value = Node(graph, MEMCPY, _nodes(after, count), _copy(params, owner), owner).handle


def cuGraphAddMemsetNode(
    out: c_uint64, graph: Graph, after: int, count: int, params: MemsetParams, context: int
) -> None:
    owner = _context(context)
    out.value = Node(graph, MEMSET, _nodes(after, count), _memset(params, owner), owner).handle


def cuGraphAddHostNode(
    out: c_uint64, graph: Graph, after: int, count: int, params: HostParams
) -> None:
    function, data = params.function, params.data
    require(function, "the function is null")
    node = Node(graph, HOST, _nodes(after, count), lambda _: call_host_function(function, data))
    out.value = node.handle


def cuGraphAddChildGraphNode(
    out: c_uint64, graph: Graph, after: int, count: int, child: Graph
) -> None:
    copy = child.copy_into(Graph(graph, graph.body_context))
    node = Node(graph, CHILD, _nodes(after, count))
    node.graphs = [copy]
    out.value = node.handle


def cuGraphAddNode(out: c_uint64, graph: Graph, after: int, count: int, params: NodeParams) -> None:
    require(not any(params.reserved), "the reserved fields must be 0")
    where, of = (out, graph, after, count), params.of
    if params.type == KERNEL:
        cuGraphAddKernelNode(*where, of.kernel)
    elif params.type == MEMCPY:
        cuGraphAddMemcpyNode(*where, of.copy.copy, of.copy.context)
    elif params.type == MEMSET:
        cuGraphAddMemsetNode(*where, of.memset, of.memset.context)
    elif params.type == HOST:
        cuGraphAddHostNode(*where, of.host)
    elif params.type == CHILD:
        require(not of.child.ownership, "moving a child is not simulated", Status.NOT_SUPPORTED)
        cuGraphAddChildGraphNode(*where, Graph.find(of.child.graph))
    elif params.type == EMPTY:
        cuGraphAddEmptyNode(*where)
    elif params.type == CONDITIONAL:
        out.value = _add_conditional(graph, _nodes(after, count), of.conditional).handle
    else:
        require(not graph.body_context, f"a conditional body cannot hold node type {params.type}")
        raise CudaError(Status.NOT_SUPPORTED, f"node type {params.type} is not simulated")


def _require_plain_edges(edges: int, count: int) -> None:
    plain = not edges or not any(array(c_uint64, edges, count))
    require(plain, "only default edges are simulated", Status.NOT_SUPPORTED)


def cuGraphAddNode_v2(
    out: c_uint64, graph: Graph, after: int, edges: int, count: int, params: NodeParams
) -> None:
    _require_plain_edges(edges, count)
    cuGraphAddNode(out, graph, after, count, params)


def cuGraphAddDependencies(graph: Graph, sources: int, targets: int, count: int) -> None:
    for source, target in zip(_nodes(sources, count), _nodes(targets, count), strict=True):
        require(source.graph is graph and target.graph is graph, "a node is in another graph")
        require(source not in target.after, "the dependency exists already")
        target.after.append(source)


def cuGraphAddDependencies_v2(
    graph: Graph, sources: int, targets: int, edges: int, count: int
) -> None:
    _require_plain_edges(edges, count)
    cuGraphAddDependencies(graph, sources, targets, count)


def cuGraphGetNodes(graph: Graph, out: int, count: c_uint64) -> None:
    handles = [node.handle for node in graph.nodes]
    if out:
        array(c_uint64, out, count.value)[:] = (handles + [0] * count.value)[: count.value]
    count.value = min(count.value, len(handles)) if out else len(handles)


def cuGraphNodeGetType(node: Node, out: c_int) -> None:
    out.value = node.kind


def cuGraphChildGraphNodeGetGraph(node: Node, out: c_uint64) -> None:
    require(node.kind == CHILD, "it is not a child graph node")
    out.value = node.graphs[0].handle


def _new_launch(node: Node, params: KernelParams) -> Launch:
    require(node.kind == KERNEL, "it is not a kernel node")
    launch = _launch(params)
    require(launch.function.module.context is node.context, "the node's context cannot change")
    return launch


def cuGraphKernelNodeSetParams(node: Node, params: KernelParams) -> None:
    node.action = _new_launch(node, params)


def cuGraphInstantiateWithFlags(out: c_uint64, graph: Graph, flags: int) -> None:
    require(not flags & INSTANTIATE_UPLOAD, "uploading needs cuGraphInstantiateWithParams")
    on_device = flags & INSTANTIATE_DEVICE_LAUNCH
    require(not on_device, "device launch is not simulated", Status.NOT_SUPPORTED)
    record.may_block("instantiating a graph is slow")
    await_context_lock(current_context().check())
    out.value = GraphExec(graph).handle


def cuGraphInstantiateWithParams(out: c_uint64, graph: Graph, params: InstantiateParams) -> None:
    params.result, params.error_node = 1, 0
    cuGraphInstantiateWithFlags(out, graph, params.flags & ~INSTANTIATE_UPLOAD)
    params.result = 0


def _update(executable: GraphExec, node: Node, kind: int, action: Action) -> None:
    require(node in executable.actions, "the node is not part of this executable graph")
    require(node.kind == kind, "the node is of another type")
    if not (options.drop_body_updates and node.graph.body_context):
        executable.actions[node] = action


def cuGraphExecKernelNodeSetParams(executable: GraphExec, node: Node, params: KernelParams) -> None:
    _update(executable, node, KERNEL, _new_launch(node, params))


def cuGraphExecMemcpyNodeSetParams(
    executable: GraphExec, node: Node, params: Copy3D, context: int
) -> None:
    _update(executable, node, MEMCPY, _copy(params, _context(context)))


def cuGraphExecMemsetNodeSetParams(
    executable: GraphExec, node: Node, params: MemsetParams, context: int
) -> None:
    _update(executable, node, MEMSET, _memset(params, _context(context)))


def cuGraphExecNodeSetParams(executable: GraphExec, node: Node, params: NodeParams) -> None:
    of = params.of
    if params.type == KERNEL:
        cuGraphExecKernelNodeSetParams(executable, node, of.kernel)
    elif params.type == MEMCPY:
        cuGraphExecMemcpyNodeSetParams(executable, node, of.copy.copy, of.copy.context)
    elif params.type == MEMSET:
        cuGraphExecMemsetNodeSetParams(executable, node, of.memset, of.memset.context)
    else:
        raise CudaError(Status.NOT_SUPPORTED, f"updating node type {params.type} is not simulated")


def cuGraphUpload(executable: GraphExec, stream: Stream) -> None:
    executable.launches = [stream.submit(after=executable.launches)]


def cuGraphLaunch(executable: GraphExec, stream: Stream) -> None:
    # Copies, because a later update applies only to later launches.
    actions, conditions = executable.actions.copy(), executable.defaults.copy()
    plan = executable.plan
    executable.launches = [
        stream.submit(lambda: plan.run(actions, conditions), executable.launches)
    ]


def cuGraphExecDestroy(executable: GraphExec) -> None:
    executable.destroy()
