"""`make test`: the cases that need no GPU and, beside them, the rest on simulated GPUs.

Arguments go to pytest. With none, every driver call and kernel that we ship must have run.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

NOTHING_SELECTED = 5


def main(arguments: list[str]) -> int:
    pytest = [sys.executable, "-m", "pytest", "-q", *arguments, "-m"]
    if sys.platform != "linux":
        return subprocess.call([*pytest, "not gpu and not large"])

    with tempfile.TemporaryDirectory() as folder:
        coverage, log = Path(folder, "coverage"), Path(folder, "log")
        simulator = [sys.executable, "tools/gpusim/run", "--gpus=4", f"--coverage={coverage}", "--"]
        command = [*simulator, *pytest, "gpu and not large", f"--basetemp={folder}/simulated"]
        with (
            log.open("w") as output,
            subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT) as simulated,
        ):
            print("== With no GPU", flush=True)
            codes = [subprocess.call([*pytest, "not gpu and not large"])]
            print("== On simulated GPUs", flush=True)
            codes.append(simulated.wait())
        print(log.read_text(), end="", flush=True)
        if not arguments:
            codes.append(subprocess.call([sys.executable, "-m", "tools.gpusim.unused", coverage]))
    ran = [code for code in codes if not (arguments and code == NOTHING_SELECTED)]
    return int(not ran or any(ran))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
