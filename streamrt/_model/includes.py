"""Whether the text of a CUDA C++ source says all about its code, or a file has a say too."""

import re

_FIXED = """
    stdint.h cstdint cuComplex.h cuda_bf16.h cuda_fp4.h cuda_fp6.h cuda_fp8.h cuda_fp16.h
    cuda_runtime.h math_constants.h mma.h vector_functions.h vector_types.h cooperative_groups.h
    cooperative_groups(/\\w+)+.h cuda(/\\w+)+
""".replace(".", r"\.")
"""Our headers and NVIDIA's, which change only with an installation."""

_SPLICE = re.compile(r"\\\r?\n")
_READS = re.compile(
    r"__has_(include|embed)"
    # A comment may stand before a directive's name, and `%:` is another way to write `#`.
    rf"|(#|%:)\s*(/\*|embed|include(?!\s*<({'|'.join(_FIXED.split())})>))"
)


def reads_files(text: str) -> bool:
    """Whether compiling a source may read a file that the user can edit. In doubt, it may."""
    return bool(_READS.search(_SPLICE.sub("", text)))
