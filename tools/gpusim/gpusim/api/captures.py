"""Capturing a stream. Only kernel launches can be captured, and only on a non-blocking stream."""

from ctypes import c_int, c_uint64

from gpusim.captures import GLOBAL, RELAXED, Capture, captures
from gpusim.errors import CudaError, Status, require
from gpusim.graphs import Graph, Node
from gpusim.machine import thread
from gpusim.marshal import I32
from gpusim.scheduler import NON_BLOCKING, Stream


def cuThreadExchangeStreamCaptureMode(mode: c_int) -> None:
    require(GLOBAL <= mode.value <= RELAXED, f"unknown capture mode {mode.value}")
    mode.value, thread.capture_mode = thread.capture_mode, mode.value


def cuStreamBeginCapture(stream: Stream, mode: I32) -> None:
    require(GLOBAL <= mode <= RELAXED, f"unknown capture mode {mode}")
    require(stream not in captures, "the stream is capturing already", Status.ILLEGAL_STATE)
    reason = "capturing a blocking stream is not simulated"
    require(stream.flags & NON_BLOCKING, reason, Status.NOT_SUPPORTED)
    captures[stream] = Capture(mode, thread.identity)


def cuStreamIsCapturing(stream: Stream, status: c_int) -> None:
    status.value = 1 + captures[stream].invalidated if stream in captures else 0


def cuStreamEndCapture(stream: Stream, out: c_uint64) -> None:
    require(stream in captures, "the stream is not capturing", Status.ILLEGAL_STATE)
    capture = captures.pop(stream)
    if capture.invalidated:
        raise CudaError(Status.STREAM_CAPTURE_INVALIDATED)
    graph = Graph()
    for launch in capture.launches:
        Node(graph, graph.nodes[-1:], launch, stream.context)
    out.value = graph.handle
