"""Users' own kernels: compiled with a check of their signature, and loaded."""

import functools
import importlib
import math
import re
import threading
from dataclasses import dataclass

from streamrt._model.dtypes import is_bfloat16
from streamrt._model.errors import CompileError
from streamrt._model.specs import Parameter, Source
from streamrt.backends.cuda import compiler
from streamrt.backends.cuda.contexts import Context
from streamrt.backends.cuda.driver import Handle, attribute, call, cu
from streamrt.backends.cuda.gpus import Gpu
from streamrt.backends.cuda.modules import Kernel
from streamrt.backends.cuda.plans import Plan

# The driver knows only the sizes of parameters, so the compiler is made to compare their types.
_TRAITS = """
#line 1 "signature"
struct __half;
struct __nv_bfloat16;
namespace srt_signature {
template <char Kind, unsigned long Size, bool Constant = false> struct Traits {
    static constexpr char kind = Kind;
    static constexpr unsigned long size = Size;
    static constexpr bool constant = Constant;
};
template <class T> struct Value : Traits<__is_enum(T) ? 'e' : 's', sizeof(T)> {};
template <class T> struct Value<const T> : Traits<Value<T>::kind, Value<T>::size, true> {};
template <class T> struct Value<volatile T> : Value<T> {};
template <class T> struct Value<const volatile T> : Value<const T> {};
template <class T> struct Value<T*> : Traits<'p', 8> {};
template <class T, unsigned long N> struct Value<T[N]> : Value<T> {};
template <class T, unsigned long N> struct Value<const T[N]> : Value<const T> {};
template <> struct Value<void> : Traits<'v', 0> {};
template <> struct Value<bool> : Traits<'b', 1> {};
template <> struct Value<char> : Traits<'c', 1> {};
template <> struct Value<float> : Traits<'f', 4> {};
template <> struct Value<double> : Traits<'f', 8> {};
template <> struct Value<::__half> : Traits<'f', 2> {};
template <> struct Value<::__nv_bfloat16> : Traits<'B', 2> {};
#define SRT_INTEGER(type) \\
    template <> struct Value<signed type> : Traits<'i', sizeof(type)> {}; \\
    template <> struct Value<unsigned type> : Traits<'u', sizeof(type)> {};
SRT_INTEGER(char) SRT_INTEGER(short) SRT_INTEGER(int) SRT_INTEGER(long) SRT_INTEGER(long long)

template <class V> __host__ __device__ constexpr bool holds(char kind, unsigned long size) {
    const bool integer = kind == 'i' || kind == 'u';
    const bool only_bits = kind == 'b' || (size == 2 && !integer);
    return V::size == size && (V::kind == kind || (V::kind == 'u' && only_bits)
        || (V::kind == 'c' && (integer || kind == 'b')) || (V::kind == 'e' && integer));
}
template <class T, char Kind, unsigned long Size, bool Writes> struct Pointer {
    static constexpr bool fits = false;
};
template <class T, char Kind, unsigned long Size, bool Writes>
struct Pointer<T*, Kind, Size, Writes> {
    using V = Value<T>;  // void, vectors and structures can stand for any dtype
    static constexpr bool fits = !(Writes && V::constant)
        && (V::kind == 'v' || (V::kind == 's' && V::size % Size == 0) || holds<V>(Kind, Size));
};
template <class T, char Kind, unsigned long Size> struct Scalar {
    static constexpr bool fits = holds<Value<T>>(Kind, Size);
};
template <class... Ts> struct List { static constexpr int count = sizeof...(Ts); };
template <class... Ts> __host__ __device__ List<Ts...> parameters(void (*)(Ts...));
template <int I, class L> struct At { using type = void*; };
template <class T, class... Ts> struct At<0, List<T, Ts...>> { using type = T; };
template <int I, class T, class... Ts> struct At<I, List<T, Ts...>> : At<I - 1, List<Ts...>> {};
}
"""

_INTEGERS = "".join(
    f"typedef {sign} {kind} {'u' * (sign == 'unsigned')}int{bits}_t;\n"
    for sign in ("signed", "unsigned")
    for bits, kind in ((8, "char"), (16, "short"), (32, "int"), (64, "long"))
)
_USINGS = "".join(f"using ::{name};" for name in re.findall(r"u?int\d+_t", _INTEGERS))
_HEADERS = (  # NVRTC has no standard library, and nearly every kernel wants this much of it.
    (
        "stdint.h",
        f"#pragma once\n{_INTEGERS}typedef long intptr_t;typedef unsigned long uintptr_t;",
    ),
    ("cstdint", f"#pragma once\n#include <stdint.h>\nnamespace std {{ {_USINGS} }}"),
)

_COMPLAINT = re.compile(r'static assertion failed with "streamrt: ([^"]*)"')
_NAMES = {"in": "In", "out": "Out", "inout": "InOut"}


def _assertion(position: int, parameter: Parameter) -> str:
    dtype, access = parameter.dtype, parameter.access
    given = f"srt_signature::At<{position}, SrtParameters>::type"
    wanted = f"'{'B' if is_bfloat16(dtype) else dtype.kind}', {dtype.itemsize}"
    if access == "scalar":
        test, message = (
            f"Scalar<{given}, {wanted}>",
            f"{dtype}, but it is not a scalar of that type",
        )
    else:
        writes = access != "in"
        test = f"Pointer<{given}, {wanted}, {str(writes).lower()}>"
        message = (
            f"{_NAMES[access]}({dtype}), but it is not a pointer to {'writable ' * writes}{dtype}"
        )
    return (
        f"static_assert(!srt_counts_agree || srt_signature::{test}::fits, "
        f'"streamrt: parameter {position} is listed as {message}");\n'
    )


@functools.cache
def _include_options() -> tuple[str, ...]:
    """Return the option that finds cuda_fp16.h and its like, which the `gpu` extra installs."""
    directory = importlib.import_module("cuda.pathfinder").find_nvidia_header_directory("cudart")
    return (f"--include-path={directory}",) if directory else ()


def _translation_unit(spec: Source) -> compiler.Source:
    count = len(spec.parameters)
    checks = (
        f"using SrtParameters = decltype(srt_signature::parameters(&{spec.name}));\n"
        f"constexpr bool srt_counts_agree = SrtParameters::count == {count};\n"
        f'static_assert(srt_counts_agree, "streamrt: it lists {count} parameters, '
        'but the kernel has another number");\n'
    ) + "".join(_assertion(*pair) for pair in enumerate(spec.parameters))
    name = re.split(r"\W+", spec.name.partition("<")[0].strip())[-1]
    text = f"{spec.text}\n{_TRAITS}{checks}"
    return compiler.Source(name, text, _include_options(), _HEADERS, spec.name)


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
        with self._context.family.busy(), self._loading.setdefault(key, threading.Lock()):
            while not (kernel := self.find(spec)):
                try:
                    self._functions[key] = self._load(_translation_unit(spec))
                except CompileError as error:
                    self._refusals[key] = _explained(spec, str(error))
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


def _explained(spec: Source, log: str) -> str:
    """Return the compiler's log, or our own words if only the appended check has failed."""
    errors = re.findall(r"^(.*)\(\d+\): (?:catastrophic )?error", log, re.MULTILINE)
    if any(file not in {"signature", "__nv_name_map"} for file in errors) or not errors:
        return log
    if "signature" not in errors or not (complaints := _COMPLAINT.findall(log)):
        return (
            f"the source has no single __global__ function called {spec.name}; "
            f"give a template its arguments, as in 'f<float>'\n{log}"
        )
    return f"the signature of {spec.name} does not match its source: {'; '.join(complaints)}"
