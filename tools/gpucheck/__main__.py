"""Build, test, probe and time streamrt on this machine's GPU, and write one report.

This module imports nothing that has to be built or installed first.
"""

import argparse
import os
import re
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from tools.gpucheck import report
from tools.gpucheck.steps import Step, run_all
from tools.gpucheck.wheels import ROOT, SITE

SIMULATED = "GPUSIM" in os.environ
MOST_WORKERS = 8


def python(module: str, *arguments: str) -> list[str]:
    return [sys.executable, "-m", module, *arguments]


def pytest(marks: str, *arguments: str, most_workers: int = MOST_WORKERS) -> list[str]:
    workers = min(len(os.sched_getaffinity(0)) // 2, most_workers)
    parallel = ["-n", str(workers)] if workers > 1 and find_spec("xdist") else []
    options = ["-q", "--tb=short", "--color=no", "--continue-on-collection-errors"]
    options += ["--no-summary", "-p", "tools.gpucheck.at_once"]
    if not SIMULATED:
        # One hang must leave time for other tests. One inside the driver can only show its stack.
        options += ["--timeout=60", "-o", "faulthandler_timeout=30"]
    return python("pytest", "-m", marks, *options, *parallel, *arguments)


def sanitizer_steps(path: str) -> list[Step]:
    workload = python("tools.gpucheck.workload")
    program = shutil.which("compute-sanitizer", path=path)
    skip = "it needs a real driver" if SIMULATED else "" if program else "it is not installed"
    options = ["--error-exitcode=1", "--report-api-errors=no", "--print-limit=10"]
    # The plain run fills the kernel cache. Only memcheck can follow conditional graph nodes.
    return [Step("Kernels, unchecked", [*workload, "--graphs"], 15)] + [
        Step(
            f"compute-sanitizer {tool}",
            [program or "", f"--tool={tool}", *options, *workload, *extra],
            15,
            skip,
        )
        for tool, extra in {"memcheck": ["--graphs"], "racecheck": [], "synccheck": []}.items()
    ]


def plan(path: str, *, small: bool) -> list[Step]:
    build = "build/gpu-check/native"
    options = ["-GNinja", "-DCMAKE_BUILD_TYPE=Release", f"-DPython_EXECUTABLE={sys.executable}"]
    usual = "gpu and not large"
    return [
        Step("Carried wheels", python("tools.gpucheck.wheels", "install"), 15),
        Step("Configure", ["cmake", "--fresh", "-S.", f"-B{build}", *options], 15),
        Step("Build", ["cmake", "--build", build], 45),
        Step("Machine", python("tools.gpucheck.machine"), 10, markdown=True),
        Step("Conformance suite", pytest(usual, "tests/conformance"), 80),
        Step("Assumptions", python("tools.gpucheck.probes"), 40, markdown=True),
        Step("Other GPU tests", pytest(usual, "--ignore=tests/conformance"), 80),
        Step(
            "Large arrays",
            pytest("gpu and large", most_workers=2),  # Each takes some 16 GiB of the GPU.
            35,
            skip="left out by --small" if small else "",
        ),
        *sanitizer_steps(path),
        Step("Benchmarks", python("tools.bench", "gpu"), 70),
    ]


def environment(*, small: bool) -> dict[str, str]:
    def joined(*folders: object) -> str:
        return os.pathsep.join(str(folder) for folder in folders if folder)

    return os.environ | {
        "PATH": joined(Path(sys.executable).parent, os.getenv("PATH"), "/usr/local/cuda/bin"),
        "PYTHONPATH": joined(ROOT, SITE, os.getenv("PYTHONPATH")),
        "PYTHONUNBUFFERED": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Or JAX takes most of the GPU for itself.
        **({"STREAMRT_BENCH_SMALL": "1", "STREAMRT_TEST_EXAMPLES": "5"} if small else {}),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="tiny sizes, and so no timings")
    parser.add_argument("--minutes", type=float, default=7.5, help="the budget (default 7.5)")
    parser.add_argument("--only", metavar="REGEX", default="", help="run just the steps that match")
    args = parser.parse_args()
    page = Path(os.environ.get("OUT") or ROOT / "out") / "gpu-check.md"
    page.parent.mkdir(parents=True, exist_ok=True)

    env = environment(small=args.small)
    steps = plan(env["PATH"], small=args.small)
    steps = [step for step in steps if re.search(args.only, step.name, re.IGNORECASE)]
    if not steps:
        parser.error(f"no step's name matches {args.only!r}")
    results = []
    for result in run_all(steps, 60 * args.minutes, ROOT, env):
        results.append(result)
        print(f"{result.step.name}: {result.verdict}: {report.last_line(result)}", flush=True)
        # Written after every step, so that losing the machine loses only the rest.
        page.write_text(report.render(steps, results, simulated=SIMULATED), encoding="utf-8")
    print(f"The report is in {page}")
    sys.exit(any(result.bad for result in results))


if __name__ == "__main__":
    main()
