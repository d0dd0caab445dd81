"""The ways a driver call or a piece of device work can fail."""

import enum


class Status(enum.IntEnum):
    """Part of CUresult. The launcher imports this package, on a Python that may lack bindings."""

    SUCCESS = 0
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    NO_DEVICE = 100
    INVALID_DEVICE = 101
    INVALID_IMAGE = 200
    INVALID_CONTEXT = 201
    NO_BINARY_FOR_GPU = 209
    PEER_ACCESS_UNSUPPORTED = 217
    UNSUPPORTED_PTX_VERSION = 222
    INVALID_HANDLE = 400
    ILLEGAL_STATE = 401
    NOT_FOUND = 500
    NOT_READY = 600
    ILLEGAL_ADDRESS = 700
    PEER_ACCESS_ALREADY_ENABLED = 704
    CONTEXT_IS_DESTROYED = 709
    ASSERT = 710
    ILLEGAL_INSTRUCTION = 715
    MISALIGNED_ADDRESS = 716
    INVALID_ADDRESS_SPACE = 717
    LAUNCH_FAILED = 719
    NOT_PERMITTED = 800
    NOT_SUPPORTED = 801
    STREAM_CAPTURE_UNSUPPORTED = 900
    STREAM_CAPTURE_INVALIDATED = 901
    UNKNOWN = 999


class CudaError(Exception):
    """Raised in a call, its result. Raised in device work, the context's sticky error.

    A reason marks a bug in the client, and is printed. An outcome that a correct program can meet,
    such as NOT_READY or OUT_OF_MEMORY, has none.
    """

    def __init__(self, status: int, reason: str = "") -> None:
        self.status = status
        self.reason = reason


def require(condition: object, reason: str, status: Status = Status.INVALID_VALUE) -> None:
    if not condition:
        raise CudaError(status, reason)
