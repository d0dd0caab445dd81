"""Modules, libraries and kernel launches."""

import ctypes
import math
from ctypes import Structure, c_int, c_uint, c_uint64
from typing import Self

from gpusim import record
from gpusim.api.devices import ATTRIBUTES, static_text
from gpusim.errors import CudaError, Status, require
from gpusim.machine import Context, Device, Resource, current_context
from gpusim.marshal import I32, U32, array, structure
from gpusim.memory import Allocation
from gpusim.options import options
from gpusim.ptx.grid import Dimensions, run_grid
from gpusim.ptx.image import read_image
from gpusim.ptx.program import Program, place_globals
from gpusim.ptx.syntax import Routine, Source
from gpusim.ptx.threads import Conditions
from gpusim.scheduler import Steps, Stream, load_code

MAX_DYNAMIC_SHARED, CARVEOUT = 8, 9
BUFFER_POINTER, BUFFER_SIZE = 1, 2
# Launch attributes that only tune performance: ignore, access policy, synchronisation policy,
# priority and carve-out.
HINTS = {0, 1, 3, 8, 14}


class Module(Resource):
    def __init__(self, context: Context, source: Source, *, implicit: bool = False) -> None:
        load_code(context)
        super().__init__(context, implicit=implicit)
        self.context = context
        self.source = source
        self.globals: dict[str, Allocation] = place_globals(source, context)
        self.functions: dict[str, Function] = {}

    def function(self, name: str) -> "Function":
        if name not in self.functions:
            routine = _entry(self.source, name)
            load_code(self.context)  # Loading is lazy, one kernel at a time.
            if name not in self.functions:
                self.functions[name] = Function(self, routine)
        return self.functions[name]

    def destroy(self) -> None:
        super().destroy()
        for part in (*self.functions.values(), *self.globals.values()):
            part.destroy()


class Library(Resource):
    def __init__(self, source: Source) -> None:
        super().__init__()
        self.source = source
        self.modules: dict[Context, Module] = {}
        self.kernels: dict[str, Kernel] = {}

    def module(self, context: Context) -> Module:
        if context not in self.modules or not self.modules[context].alive:
            self.modules[context] = Module(context, self.source, implicit=True)
        return self.modules[context]


class Launchable(Resource):
    """A CUfunction or a CUkernel. Most calls take either."""

    routine: Routine

    def in_context(self, context: Context) -> "Function":
        raise NotImplementedError


class Kernel(Launchable):
    def __init__(self, library: Library, routine: Routine) -> None:
        super().__init__(implicit=True)
        self.library = library
        self.routine = routine

    def in_context(self, context: Context) -> "Function":
        return self.library.module(context).function(self.routine.name)


class Function(Launchable):
    def __init__(self, module: Module, routine: Routine) -> None:
        super().__init__(module.context, implicit=True)
        self.module = module
        self.routine = routine
        addresses = {name: allocation.address for name, allocation in module.globals.items()}
        self.program = Program(module.source, routine, addresses)
        self.settings = {
            MAX_DYNAMIC_SHARED: ATTRIBUTES["MAX_SHARED_MEMORY_PER_BLOCK"]
            - self.program.shared_size,
            CARVEOUT: -1,
        }

    def in_context(self, context: Context) -> Self:
        reason = (
            f"{self.routine.name} was loaded on device {self.module.context.device.ordinal},"
            f" not on device {context.device.ordinal}"
        )
        require(self.module.context is context, reason, Status.INVALID_HANDLE)
        return self

    def attribute(self, attribute: int) -> int:
        require(0 <= attribute <= 15, f"unknown attribute {attribute}")
        fixed = {0: self.routine.max_threads, 1: self.program.shared_size, 4: 32, 5: 90, 6: 90}
        return (fixed | {3: self.program.local_size} | self.settings).get(attribute, 0)


class Shape(Structure):
    _fields_ = structure({"grid block": c_uint * 3, "shared": c_uint})


class LaunchConfig(Structure):
    _fields_ = structure({"shape": Shape, "stream attributes": c_uint64, "count": c_uint})


class LaunchAttribute(Structure):
    _fields_ = structure({"id": c_int, "value": c_uint64 * 8})


class Launch:
    """A checked launch, with its own copy of the arguments."""

    def __init__(self, function: Function, shape: Shape, pointers: int, extra: int) -> None:
        self.function = function
        self.grid: Dimensions = tuple(shape.grid)
        self.block: Dimensions = tuple(shape.block)
        self.shared: int = shape.shared
        for name, sizes in (("GRID", self.grid), ("BLOCK", self.block)):
            for axis, size in zip("XYZ", sizes, strict=True):
                if not 0 < size <= ATTRIBUTES[f"MAX_{name}_DIM_{axis}"]:
                    raise CudaError(Status.INVALID_VALUE, f"the {name.lower()} cannot be {sizes}")
        limit = function.routine.max_threads
        require(math.prod(self.block) <= limit, f"the block has more than {limit} threads")
        limit = function.settings[MAX_DYNAMIC_SHARED]
        require(self.shared <= limit, f"more than {limit} bytes of dynamic shared memory")
        require(not (pointers and extra), "both kernelParams and extra are given")
        self.arguments = self._from_buffer(extra) if extra else self._from_pointers(pointers)

    def _from_pointers(self, pointers: int) -> bytes:
        routine = self.function.routine
        packed = bytearray(routine.parameter_size)
        addresses = array(c_uint64, pointers, len(routine.layout))
        for index, (offset, size) in enumerate(routine.layout):
            require(addresses[index], f"parameter {index} of {routine.name} is missing")
            packed[offset : offset + size] = ctypes.string_at(addresses[index], size)
        return bytes(packed)

    def _from_buffer(self, extra: int) -> bytes:
        routine = self.function.routine
        given = {}
        while key := c_uint64.from_address(extra).value:
            given[key] = c_uint64.from_address(extra + 8).value
            extra += 16
        require(given.keys() == {BUFFER_POINTER, BUFFER_SIZE}, "extra needs a buffer and its size")
        size, wanted = c_uint64.from_address(given[BUFFER_SIZE]).value, routine.parameter_size
        reason = f"{routine.name} takes {wanted} bytes of parameters, but was given {size}"
        require(wanted <= size < wanted + 16, reason)
        return ctypes.string_at(given[BUFFER_POINTER], wanted)

    def __call__(self, conditions: Conditions | None = None) -> Steps:
        function, name = self.function, self.function.routine.name
        require(function.alive, f"the module of {name} was unloaded", Status.LAUNCH_FAILED)
        record.kernel(name)
        if options.fault_kernel is not None and options.fault_kernel in name:
            options.fault_kernel = None
            raise CudaError(Status.ILLEGAL_ADDRESS)
        device = function.module.context.device
        return run_grid(
            function.program, device, self.grid, self.block, self.shared, self.arguments, conditions
        )


def _entry(source: Source, name: str) -> Routine:
    routine = source.routines.get(name)
    if routine is None or not routine.is_entry:
        raise CudaError(Status.NOT_FOUND)
    return routine


def _global(module: Module, name: str, address: c_uint64 | None, size: c_uint64 | None) -> None:
    if name not in module.globals:
        raise CudaError(Status.NOT_FOUND)
    if address is not None:
        address.value = module.globals[name].address
    if size is not None:
        size.value = module.globals[name].size


def cuModuleGetLoadingMode(mode: c_int) -> None:
    mode.value = 2  # Lazy.


def cuModuleLoadData(out: c_uint64, image: int) -> None:
    out.value = Module(current_context().check(), read_image(image)).handle


def cuModuleLoadDataEx(out: c_uint64, image: int) -> None:
    cuModuleLoadData(out, image)


def cuModuleUnload(module: Module) -> None:
    require(not module.implicit, "the module belongs to a library", Status.NOT_PERMITTED)
    load_code(module.context)
    module.destroy()


def cuModuleGetFunction(out: c_uint64, module: Module, name: str) -> None:
    out.value = module.function(name).handle


def cuModuleGetGlobal(
    address: c_uint64 | None, size: c_uint64 | None, module: Module, name: str
) -> None:
    _global(module, name, address, size)


def cuLibraryLoadData(out: c_uint64, image: int) -> None:
    out.value = Library(read_image(image)).handle


def cuLibraryUnload(library: Library) -> None:
    for module in list(library.modules.values()):
        if module.alive and not module.context.error:
            load_code(module.context)
    for part in (library, *library.kernels.values(), *library.modules.values()):
        part.destroy()


def cuLibraryGetKernel(out: c_uint64, library: Library, name: str) -> None:
    if name not in library.kernels:
        library.kernels[name] = Kernel(library, _entry(library.source, name))
    out.value = library.kernels[name].handle


def cuLibraryGetModule(out: c_uint64, library: Library) -> None:
    out.value = library.module(current_context().check()).handle


def cuLibraryGetGlobal(
    address: c_uint64 | None, size: c_uint64 | None, library: Library, name: str
) -> None:
    _global(library.module(current_context().check()), name, address, size)


def cuKernelGetFunction(out: c_uint64, kernel: Kernel) -> None:
    out.value = kernel.in_context(current_context().check()).handle


def cuKernelGetLibrary(out: c_uint64, kernel: Kernel) -> None:
    out.value = kernel.library.handle


def cuFuncGetModule(out: c_uint64, function: Function) -> None:
    out.value = function.module.handle


def cuFuncLoad(function: Function) -> None:
    function.module.context.check()  # Getting the handle has loaded it.


def cuFuncIsLoaded(state: c_int, function: Function) -> None:
    state.value = 1


def cuFuncGetName(out: c_uint64, function: Launchable) -> None:
    out.value = static_text(function.routine.name)


def cuKernelGetName(out: c_uint64, kernel: Kernel) -> None:
    cuFuncGetName(out, kernel)


def cuFuncGetParamInfo(
    function: Launchable, index: int, offset: c_uint64, size: c_uint64 | None
) -> None:
    if index >= len(function.routine.layout):
        raise CudaError(Status.INVALID_VALUE)  # How clients count the parameters.
    offset.value = function.routine.layout[index][0]
    if size is not None:
        size.value = function.routine.layout[index][1]


def cuKernelGetParamInfo(
    kernel: Kernel, index: int, offset: c_uint64, size: c_uint64 | None
) -> None:
    cuFuncGetParamInfo(kernel, index, offset, size)


def cuFuncGetAttribute(out: c_int, attribute: I32, function: Function) -> None:
    out.value = function.attribute(attribute)


def cuKernelGetAttribute(out: c_int, attribute: I32, kernel: Kernel, device: Device) -> None:
    out.value = kernel.in_context(device.context).attribute(attribute)


def cuFuncSetAttribute(function: Function, attribute: I32, value: I32) -> None:
    require(attribute in function.settings, f"attribute {attribute} cannot be set")
    room = ATTRIBUTES["MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"] - function.program.shared_size
    require(value <= (100 if attribute == CARVEOUT else room), f"{value} is too large")
    function.settings[attribute] = value


def cuKernelSetAttribute(attribute: I32, value: I32, kernel: Kernel, device: Device) -> None:
    cuFuncSetAttribute(kernel.in_context(device.context), attribute, value)


def _resident_blocks(launchable: Launchable, threads: int, shared: int) -> int:
    function = launchable.in_context(current_context().check())
    require(threads > 0, "the block is empty")
    if threads > function.routine.max_threads:
        return 0
    shared += function.program.shared_size + ATTRIBUTES["RESERVED_SHARED_MEMORY_PER_BLOCK"]
    return min(
        ATTRIBUTES["MAX_BLOCKS_PER_MULTIPROCESSOR"],
        ATTRIBUTES["MAX_THREADS_PER_MULTIPROCESSOR"] // (32 * math.ceil(threads / 32)),
        ATTRIBUTES["MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"] // shared,
    )


def cuOccupancyMaxActiveBlocksPerMultiprocessor(
    out: c_int, function: Launchable, threads: I32, shared: int
) -> None:
    out.value = _resident_blocks(function, threads, shared)


def cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    out: c_int, function: Launchable, threads: I32, shared: int
) -> None:
    out.value = _resident_blocks(function, threads, shared)


def cuOccupancyMaxPotentialBlockSize(
    grid: c_int, block: c_int, function: Launchable, callback: int, shared: int, limit: I32
) -> None:
    require(not callback, "a shared-memory callback is not simulated", Status.NOT_SUPPORTED)
    block.value = min(limit or 1024, function.routine.max_threads)
    grid.value = _resident_blocks(function, block.value, shared) * options.multiprocessors


def _launch(
    launchable: Launchable, shape: Shape, stream: Stream, pointers: int, extra: int
) -> None:
    if isinstance(launchable, Function):
        context = current_context()
        reason = (
            f"the stream is on device {stream.context.device.ordinal},"
            f" but the current context is that of device {context.device.ordinal}"
        )
        require(context is stream.context, reason, Status.INVALID_HANDLE)
    stream.submit(Launch(launchable.in_context(stream.context), shape, pointers, extra))


def cuLaunchKernel(
    function: Launchable,
    grid_x: U32,
    grid_y: U32,
    grid_z: U32,
    block_x: U32,
    block_y: U32,
    block_z: U32,
    shared: U32,
    stream: Stream,
    pointers: int,
    extra: int,
) -> None:
    shape = Shape((grid_x, grid_y, grid_z), (block_x, block_y, block_z), shared)
    _launch(function, shape, stream, pointers, extra)


def cuLaunchKernelEx(config: LaunchConfig, function: Launchable, pointers: int, extra: int) -> None:
    for attribute in array(LaunchAttribute, config.attributes, config.count):
        reason = f"launch attribute {attribute.id} is not simulated"
        require(attribute.id in HINTS or not attribute.value[0], reason, Status.NOT_SUPPORTED)
    _launch(function, config.shape, Stream.find(config.stream), pointers, extra)
