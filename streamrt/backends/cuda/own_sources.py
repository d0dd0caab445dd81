"""A user's CUDA C++ as NVRTC gets it: with some headers, and a check of its signature."""

import functools
import importlib
import re

from streamrt._model.dtypes import is_bfloat16
from streamrt._model.specs import Parameter, Source
from streamrt.backends.cuda import compiler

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
    given = f"srt_parameters::srt_at<{position}>"
    wanted = f"'{'B' if is_bfloat16(dtype) else dtype.kind}', {dtype.itemsize}"
    if access == "scalar":
        test, message = (
            f"srt_scalar<{given}, {wanted}>",
            f"{dtype}, but it is not a scalar of that type",
        )
    else:
        writes = access != "in"
        test = f"srt_pointer<{given}, {wanted}, {str(writes).lower()}>"
        message = (
            f"{_NAMES[access]}({dtype}), but it is not a pointer to {'writable ' * writes}{dtype}"
        )
    return (
        f"static_assert(!srt_counts_agree || srt_signature::{test}::srt_fits, "
        f'"streamrt: parameter {position} is listed as {message}");\n'
    )


@functools.cache
def _include_path() -> str:
    """Return the folder of cuda_fp16.h and its like, which the extras for GPUs install."""
    return importlib.import_module("cuda.pathfinder").find_nvidia_header_directory("cudart") or ""


def translation_unit(spec: Source) -> compiler.Source:
    """Return the source, followed by assertions that kernels/cuda/signature.cuh decides."""
    count = len(spec.parameters)
    checks = (
        f"using srt_parameters = decltype(srt_signature::srt_parameters_of(&{spec.name}));\n"
        f"constexpr bool srt_counts_agree = srt_parameters::srt_count == {count};\n"
        f'static_assert(srt_counts_agree, "streamrt: it lists {count} parameters, '
        'but the kernel has another number");\n'
    ) + "".join(_assertion(*pair) for pair in enumerate(spec.parameters))
    name = re.split(r"\W+", spec.name.partition("<")[0].strip())[-1]
    text = f'{spec.text}\n\n#line 1 "signature"\n{checks}'
    options = ("--pre-include=cuda/signature.cuh",)
    return compiler.Source(name, text, options, _HEADERS, spec.name, _include_path())


def explained(spec: Source, log: str) -> str:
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
