"""Loaded code, and kernels ready to launch."""

import ctypes
import struct
import threading
from array import array
from collections.abc import Sequence
from functools import partial

from streamrt.backends.cuda import compiler
from streamrt.backends.cuda.compiler import Source
from streamrt.backends.cuda.contexts import Context
from streamrt.backends.cuda.driver import Handle, call, cu
from streamrt.backends.cuda.plans import Plan


class Arguments:
    """Storage for a plan's arguments. The driver copies them at each launch, so it is reused."""

    __slots__ = ("_pointers", "address", "fill", "slots")

    def __init__(self, plan: Plan) -> None:
        constants = (constant % 2**64 for constant in plan.constants)
        self.slots = array("Q", [*[0] * (plan.words + 1), *constants])
        self.fill = struct.Struct(f"{plan.words}Q").pack_into
        start, _ = self.slots.buffer_info()
        pointers = [start + 8 * slot for slot in plan.parameters]
        self._pointers = (ctypes.c_void_p * len(pointers))(*pointers)
        self.address = ctypes.addressof(self._pointers)


class Kernel:
    """A loaded function with its plan. Its `arguments` belong to whoever is inside `attempt`."""

    __slots__ = ("arguments", "function", "launch", "plan")

    def __init__(self, function: Handle, plan: Plan) -> None:
        self.function = function
        self.plan = plan
        self.launch = partial(cu.cuLaunchKernel, function, *plan.grid, *plan.block, plan.shared)
        self.arguments = Arguments(plan)

    def describe_node(self, words: Sequence[int], scratch: int) -> tuple[Handle, Arguments]:
        """Return a graph node's parameters, and the storage that they point into."""
        arguments = Arguments(self.plan)
        arguments.fill(arguments.slots, 0, *words)
        arguments.slots[self.plan.words] = scratch
        node = cu.CUDA_KERNEL_NODE_PARAMS()
        node.func = self.function
        node.gridDimX, node.gridDimY, node.gridDimZ = self.plan.grid
        node.blockDimX, node.blockDimY, node.blockDimZ = self.plan.block
        node.sharedMemBytes = self.plan.shared
        node.kernelParams = arguments.address
        return node, arguments


class Modules:
    """The code loaded on one device. It stays loaded, since any of it may be running."""

    def __init__(self, context: Context, architecture: int) -> None:
        self._context = context
        self._architecture = architecture
        self._loading: dict[Source, threading.Lock] = {}
        self._modules: dict[Source, Handle] = {}
        self._functions: dict[tuple[Source, str], Handle] = {}

    def find(self, plan: Plan) -> Kernel | None:
        """Return a plan's kernel if its function is loaded. Makes no driver call."""
        function = self._functions.get((plan.source, plan.function))
        return None if function is None else Kernel(function, plan)

    def load(self, plan: Plan) -> Kernel:
        """Return a plan's kernel, compiling and loading it if need be. Blocks."""
        source, context = plan.source, self._context
        with self._loading.setdefault(source, threading.Lock()):
            if kernel := self.find(plan):
                return kernel
            loaded = source in self._modules
            with context.family.busy(compiling=True):
                image = None if loaded else compiler.cubin(source, self._architecture)
            # Loading may wait for running kernels, and holds the driver's lock all the while.
            with context.current(), context.exclusive():
                if not loaded:
                    self._modules[source] = call(cu.cuModuleLoadData, image)
                name = plan.function.encode()
                function = call(cu.cuModuleGetFunction, self._modules[source], name)
                call(cu.cuFuncLoad, function)  # Or the first launch might do the loading.
            self._functions[source, plan.function] = function
        return Kernel(function, plan)
