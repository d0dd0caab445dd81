"""`streamrt info`."""

import platform
from importlib.metadata import version

import typer

import streamrt
from streamrt.backends import registry
from streamrt.backends.protocol import UnavailableError
from streamrt.cli.options import chosen_device


def info() -> None:
    """Show the devices, the versions and the instruction set in use."""
    typer.echo(f"streamrt {streamrt.__version__} on Python {platform.python_version()}")
    typer.echo(", ".join(f"{name} {version(name)}" for name in ("numpy", "trio", "structlog")))
    for device_type in registry.types():
        try:
            backend = registry.lookup(device_type)
        except UnavailableError as error:
            typer.echo(f"\n{device_type}: not available: {error}")
            continue
        typer.echo(f"\n{device_type}")
        for key, value in backend.describe().items():
            typer.echo(f"  {key}: {value}")
        models: dict[str, list[str]] = {}
        for index in range(backend.count()):
            models.setdefault(backend.describe_device(index), []).append(f"{device_type}:{index}")
        for model, names in models.items():
            typer.echo(f"  {' '.join(names)}: {model}")
    typer.echo(f"\ndefault device: {chosen_device(None)}")
