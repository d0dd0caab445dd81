"""Prints a Markdown table of what the check runs on, and fails if there is no usable GPU."""

import os
import platform
import sys
from importlib import metadata

from streamrt.backends import registry
from streamrt.backends.protocol import UnavailableError


def main() -> None:
    installed = {each.name: each.version for each in metadata.distributions()}
    facts = {
        "System": f"{platform.platform()}, {os.cpu_count()} cores",
        "Python": platform.python_version(),
        **{
            name: installed[name]
            for name in sorted(installed.keys() - {None})
            if name.startswith("cupy") or name in {"numpy", "torch", "trio"}
        },
    }
    try:
        backend = registry.lookup("cuda")
    except UnavailableError as error:
        sys.exit(f"There is no usable GPU: {error}")
    facts |= backend.describe()
    facts |= {f"cuda:{at}": backend.describe_device(at) for at in range(backend.count())}
    print("| Part | Found |\n|---|---|")
    for name, value in facts.items():
        print(f"| {name} | {value} |")
    print(f"\n{backend.describe_device(0)}")


if __name__ == "__main__":
    main()
