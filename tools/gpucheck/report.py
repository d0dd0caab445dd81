"""The check's results as one Markdown page."""

import re
from collections.abc import Sequence

from tools.gpucheck.steps import Result, Step

_MOST_LINES = 3000

SIMULATED = (
    "**The driver was simulated.** This run shows that the check itself works. It says nothing "
    "about hardware, and it gives no GPU timing."
)


def render(steps: Sequence[Step], results: Sequence[Result], *, simulated: bool) -> str:
    lines = ["# GPU check", "", *([SIMULATED, ""] if simulated else [])]
    lines += ["| Step | Result | Seconds spent | Last line |", "|---|---|---|---|"]
    for result in results:
        verdict = f"**{result.verdict}**" if result.bad else result.verdict
        last = last_line(result).replace("|", r"\|")
        lines.append(f"| {result.step.name} | {verdict} | {result.seconds:.0f} | {last} |")
    lines += [f"| {step.name} | **not reached** | | |" for step in steps[len(results) :]]
    if advice := how_to_go_on(steps, results):
        lines += ["", advice]
    for result in results:
        if result.verdict != "skipped":
            lines += ["", f"## {result.step.name}", "", _body(result)]
    return "\n".join(lines) + "\n"


def how_to_go_on(steps: Sequence[Step], results: Sequence[Result]) -> str:
    """Return how to run the steps that have no outcome yet, or nothing if there are none."""
    settled = {result.step.name for result in results if result.verdict != "unfinished"}
    left = [step.name for step in steps if not (step.essential or step.name in settled)]
    return f"""To run the rest: `make gpu-check ARGS="--only '{"|".join(left)}'"`""" if left else ""


def last_line(result: Result) -> str:
    text = result.output.strip() or result.errors.strip()
    return text.rpartition("\n")[2].strip("=! ")[:200]


def _body(result: Result) -> str:
    lines = f"{result.output}\n{result.errors}".strip().splitlines()
    if (excess := len(lines) - _MOST_LINES) > 0:
        lines[_MOST_LINES // 2 : -_MOST_LINES // 2] = [f"[{excess} lines left out]"]
    table = [line for line in lines if result.step.markdown and line.startswith("|")]
    rest = "\n".join(line for line in lines if line not in table).strip()
    fence = "```" + max(re.findall("`+", rest), key=len, default="")
    return "\n".join([*table, *([""] if table else []), fence, rest, fence])
