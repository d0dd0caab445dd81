"""Build, test, probe and time streamrt on this machine's GPU, and write one report.

This module imports nothing that has to be built or installed first.
"""

import argparse
import os
import re
import sys
from pathlib import Path

from tools.gpucheck import plan, report
from tools.gpucheck.steps import run_all
from tools.gpucheck.wheels import ROOT

FAILED, UNFINISHED = 1, 3


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="tiny sizes, and so no timings")
    parser.add_argument("--minutes", type=float, default=9, help="the budget (default 9)")
    parser.add_argument(
        "--only", metavar="REGEX", default="", help="after the build, run just the steps that match"
    )
    args = parser.parse_args(arguments)

    env = plan.environment(small=args.small)
    checks = plan.checks(env["PATH"], small=args.small)
    try:
        chosen = [step for step in checks if re.search(args.only, step.name, re.IGNORECASE)]
    except re.error as error:
        parser.error(f"--only takes a regular expression: {error}")
    if not chosen:
        parser.error(f"{args.only!r} matches none of: {', '.join(step.name for step in checks)}")

    page = Path(os.environ.get("OUT") or ROOT / "out") / "gpu-check.md"
    page.parent.mkdir(parents=True, exist_ok=True)
    steps, results = plan.preparation() + chosen, []
    for result in run_all(steps, 60 * args.minutes, ROOT, env):
        results.append(result)
        print(f"{result.step.name}: {result.verdict}: {report.last_line(result)}", flush=True)
        # Written after every step, so that losing the machine loses only the rest.
        page.write_text(report.render(steps, results, simulated=plan.SIMULATED), encoding="utf-8")
    print(f"The report is in {page}")
    if advice := report.how_to_go_on(steps, results):
        print(advice)
    return FAILED if any(result.bad for result in results) else UNFINISHED if advice else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
