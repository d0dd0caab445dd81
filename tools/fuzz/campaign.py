"""Runs a fuzzer's cases. Each depends on the seed and its number alone, so it can be repeated."""

import argparse
import faulthandler
import itertools
import random
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable

Case = Callable[[random.Random], str]
"""Makes up an input and tries it. Returns how that ended, or raises for a finding."""

PATIENCE = 20
MOST_FINDINGS = 10


def run(case: Case, seed: int, numbers: Iterable[int]) -> tuple[Counter[str], list[str]]:
    """Return how often the cases ended in each way, and the findings."""
    outcomes, findings = Counter[str](), []
    for number in numbers:
        start = time.monotonic()
        try:
            outcomes[case(random.Random(f"{seed}/{number}"))] += 1
        except Exception:
            findings.append(f"--seed {seed} --case {number}\n{traceback.format_exc()}")
        if time.monotonic() - start > PATIENCE:
            findings.append(f"--seed {seed} --case {number} took over {PATIENCE} s")
        if len(findings) >= MOST_FINDINGS:
            break
    return outcomes, findings


def main(case: Case, description: str) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--case", type=int, help="run only this one")
    args = parser.parse_args()
    faulthandler.enable()
    faulthandler.dump_traceback_later(args.seconds + 3 * PATIENCE, exit=True)
    deadline = time.monotonic() + args.seconds
    numbers = itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count())
    outcomes, findings = run(case, args.seed, numbers if args.case is None else [args.case])
    summary = f"{outcomes.total():,} cases: {dict(outcomes)}, {len(findings)} findings"
    print(*findings, summary, sep="\n")
    sys.exit(bool(findings))
