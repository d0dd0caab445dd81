"""Users' own kernels, loaded on a device."""

import math
import threading
from dataclasses import dataclass

from streamrt._model.errors import CompileError
from streamrt._model.specs import Source
from streamrt.backends.cuda import compiler, own_sources
from streamrt.backends.cuda.contexts import Context
from streamrt.backends.cuda.driver import Handle, attribute, call, cu
from streamrt.backends.cuda.gpus import Gpu
from streamrt.backends.cuda.modules import Kernel
from streamrt.backends.cuda.plans import Plan


@dataclass(frozen=True, slots=True)
class _Function:
    handle: Handle
    source: compiler.Source
    most_threads: int
    most_shared: int


class OwnKernels:
    """The users' kernels on one device. They stay loaded, since any of them may be running."""

    def __init__(self, context: Context, gpu: Gpu) -> None:
        self._context = context
        self._gpu = gpu
        self._loading: dict[tuple[object, ...], threading.Lock] = {}
        self._functions: dict[tuple[object, ...], _Function] = {}
        self._refusals: dict[tuple[object, ...], str] = {}

    def find(self, spec: Source) -> Kernel | None:
        """Return the kernel if its function is loaded, or raise if it cannot be launched so."""
        key = (spec.text, spec.name, spec.parameters)
        if key in self._refusals:
            raise CompileError(self._refusals[key])
        function = self._functions.get(key)
        if function is None:
            return None
        if math.prod(spec.block) > function.most_threads:
            raise ValueError(
                f"{spec.name}: block {spec.block} has more than the {function.most_threads} "
                "threads that this kernel's registers and launch bounds allow"
            )
        if spec.shared > function.most_shared:
            raise ValueError(
                f"{spec.name}: shared={spec.shared} is more than the {function.most_shared} "
                "bytes that this kernel can have on this GPU"
            )
        count = len(spec.parameters)
        geometry = spec.grid, spec.block, spec.shared
        plan = Plan(function.source, spec.name, count, *geometry, parameters=range(count))
        return Kernel(function.handle, plan)

    def load(self, spec: Source) -> Kernel:
        """Return the kernel, compiling and loading it if need be. Blocks."""
        key = (spec.text, spec.name, spec.parameters)
        with self._loading.setdefault(key, threading.Lock()):
            while not (kernel := self.find(spec)):
                try:
                    self._functions[key] = self._load(own_sources.translation_unit(spec))
                except CompileError as error:
                    self._refusals[key] = own_sources.explained(spec, str(error))
            return kernel

    def _load(self, source: compiler.Source) -> _Function:
        symbol, image = compiler.entry_point(source, self._gpu.architecture())
        facts = cu.CUfunction_attribute
        with self._context.current(), self._context.exclusive():
            handle = call(cu.cuModuleGetFunction, call(cu.cuModuleLoadData, image), symbol)
            call(cu.cuFuncLoad, handle)
            threads = call(
                cu.cuFuncGetAttribute, facts.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, handle
            )
            static = call(cu.cuFuncGetAttribute, facts.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle)
            # More than 48 KiB has to be asked for.
            room = attribute(self._gpu.handle, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") - static
            allowance = facts.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(cu.cuFuncSetAttribute, handle, allowance, room)
        return _Function(handle, source, threads, room)
