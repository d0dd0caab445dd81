"""Prints a Markdown table of what the check runs on, and fails if there is no usable GPU."""

import importlib
import os
import platform
import sys
from importlib import metadata

from streamrt.backends import registry
from streamrt.backends.protocol import UnavailableError


def cuda_core() -> str:
    """Return cuda-core's version. It installs beside bindings that it then refuses to load with."""
    try:
        version = metadata.version("cuda-core")
        importlib.import_module("cuda.core")
    except metadata.PackageNotFoundError:
        return "not installed, so its tests skip"
    except ImportError as error:
        return f"{version}, which cannot be imported, so its tests skip: {error}".replace("\n", " ")
    return version


def main() -> None:
    installed = {each.name: each.version for each in metadata.distributions()}
    facts = {
        "System": f"{platform.platform()}, {os.cpu_count()} cores",
        "Python": platform.python_version(),
        **{
            name: installed[name]
            for name in sorted(installed.keys() - {None})
            if name.startswith("cupy") or name in {"numpy", "rasterio", "torch", "trio"}
        },
        "cuda-core": cuda_core(),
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
