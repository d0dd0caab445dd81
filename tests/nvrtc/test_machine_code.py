"""What the kernels cost, counted in the SASS for sm_90. These tests need no driver."""

import importlib.metadata
import re
import subprocess

import numpy as np
import pytest

pytest.importorskip("cuda.bindings")

from streamrt._model.dtypes import FLOAT32, FLOAT64, UINT8
from streamrt.backends.cuda import compiler, plans
from tests.cuda import specs

pytestmark = pytest.mark.usefixtures("nvrtc")

DTYPES = UINT8, np.dtype("float16"), FLOAT32, FLOAT64


@pytest.fixture
def sass(tmp_path):
    """Return a function from a spec to the instructions and labels of its kernel."""
    try:
        files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("nvidia-cuda-nvdisasm is not installed")
    program = next(file.locate() for file in files if file.name == "nvdisasm")

    def disassemble(spec):
        path = tmp_path / "kernel.cubin"
        path.write_bytes(compiler.cubin(plans.plan(spec, 132).source, 90))
        text = subprocess.check_output([program, "--print-code", path], text=True)
        lines = re.findall(r"^(\.L\w+):|/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", text, re.MULTILINE)
        return [label or instruction for label, instruction in lines]

    return disassemble


def matching(code, opcode):
    return [line for line in code if re.match(rf"(@\S+ )?{opcode}", line)]


def straight_loops(code):
    """Yield each loop that has no branch but its last, so that every turn executes all of it."""
    start = 0
    for at, line in enumerate(code):
        if line.startswith(".L"):
            start = at
        elif matching([line], "(BRA|CALL)"):
            if f"({code[start]})" in line:
                yield code[start + 1 : at + 1]
            start = at


def cost_of_a_single_element(code, inputs):
    """Return the instructions for each element, in the loop that moves them one by one."""
    [loop] = [loop for loop in straight_loops(code) if matching(loop, r"STG?\.E(?!\.128)")]
    elements = len(matching(loop, r"STG?\.E"))
    assert len(matching(loop, r"LDG?\.E")) == inputs * elements
    return len(loop) / elements


def test_the_main_job_takes_at_most_forty_instructions_for_each_element(sass):
    assert cost_of_a_single_element(sass(specs.draining(3601, 3601, FLOAT32)), 6) <= 40


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_copy_of_any_view_takes_a_few_instructions_for_each_element(sass, dtype):
    assert cost_of_a_single_element(sass(specs.dense(1000, [dtype], stores=[0])), 1) <= 8


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("op", ["sum", "minmax"])
def test_a_reduction_issues_four_wide_loads_before_it_uses_any(sass, op, dtype):
    code = sass(specs.reduction(op, dtype, (1000,), (dtype.itemsize,), (0,)))
    loads = [at for at, line in enumerate(code) if matching([line], r"LDG\.E\.128")][:4]
    assert len(loads) == 4
    awaited = set()
    for at, line in enumerate(code[loads[0] : loads[-1] + 1], loads[0]):
        assert not line.startswith(".L")
        assert not matching([line], "BRA")
        registers = [int(number) for number in re.findall(r"\bR(\d+)", line)]
        assert awaited.isdisjoint(registers), line
        if at in loads:
            awaited.update(range(registers[0], registers[0] + 4))
