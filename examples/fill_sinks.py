"""Fill the sinks of a terrain, the first step of any drainage analysis.

Flood all but the border, then let the water drain: each round lowers every inner cell to the
lowest of its neighbours, but never below the ground. The whole loop runs on the device.
"""

import argparse
import sys
import time
from pathlib import Path
from typing import Literal

import numpy as np
import trio
from matplotlib import cbook
from matplotlib.figure import Figure
from PIL import Image

import streamrt as srt


async def fill_sinks(
    terrain: np.ndarray, resolve: Literal["auto", "device", "host"] = "auto"
) -> tuple[np.ndarray, int]:
    """Return the filled terrain and the number of rounds. NaN cells are outlets, and stay NaN."""
    outlets = np.isnan(terrain)
    if outlets.any():
        terrain = np.where(outlets, terrain.dtype.type("-inf"), terrain)
    flooded = terrain.copy()
    flooded[1:-1, 1:-1] = terrain.max()
    flooded[outlets] = terrain[outlets]

    ground = await srt.upload(terrain[1:-1, 1:-1])
    water = await srt.upload(flooded)
    inner = water[1:-1, 1:-1]
    neighbours = water[:-2, 1:-1], water[2:, 1:-1], water[1:-1, :-2], water[1:-1, 2:]
    changed = srt.full((), True)

    with srt.capture() as drain:  # recorded once, then run every round
        lowered = srt.maximum(ground, srt.minimum(inner, *neighbours))
        srt.any(srt.less(lowered, inner), out=changed)
        srt.copy(lowered, out=inner)

    # No water has further to go than through every cell.
    rounds = await srt.While(changed, drain, max_rounds=terrain.size, resolve=resolve).run()

    filled = await water.numpy()
    if outlets.any():
        filled[outlets] = np.nan
    return filled, rounds


def load(path: Path) -> np.ndarray:
    """Read heights from a .npy file, a grey image, or the "elevation" of a .npz file."""
    if path.suffix.lower() == ".npy":
        with path.open("rb") as file:
            terrain = np.lib.format.read_array(file)
    elif path.suffix.lower() == ".npz":
        terrain = np.load(path)["elevation"]
    else:
        image = Image.open(path)
        terrain = np.asarray(image)
        if image.mode == "P" or terrain.ndim == 3:  # many editors save grey as colour
            colours = np.asarray(image.convert("RGBA"))
            terrain, clear = colours[..., 0], colours[..., 3] == 0
            if (colours[~clear, :3] != terrain[~clear, None]).any():
                raise ValueError("the image is in colour; save the heights as a grey image")
            terrain = np.where(clear, np.float32("nan"), terrain) if clear.any() else terrain
    if terrain.ndim != 2 or not terrain.size or terrain.dtype.kind not in "biuf":
        raise ValueError(f"expected a 2-D grid of heights, not {terrain.dtype} {terrain.shape}")
    return terrain


def save(terrain: np.ndarray, filled: np.ndarray, stem: Path) -> None:
    np.save(f"{stem}.npy", filled)
    figure = Figure(figsize=(12, 5), layout="constrained")
    before, after = figure.subplots(1, 2)
    for axes, heights, title in (
        (before, terrain, "before"),
        (after, filled, "after: sinks in blue"),
    ):
        axes.imshow(heights.astype(float), cmap="copper")
        axes.set(title=title, xticks=[], yticks=[])
    after.imshow(np.where(filled > terrain, 0.6, np.nan), cmap="Blues", vmin=0, vmax=1)
    figure.savefig(f"{stem}.png")


async def process(path: Path, stem: Path, failed: list[Path]) -> None:
    try:
        terrain = await trio.to_thread.run_sync(load, path)
        async with srt.Stream(name=path.name) as stream:  # each terrain has a stream of its own
            start = time.perf_counter()
            filled, rounds = await fill_sinks(terrain)
            seconds = time.perf_counter() - start
        await trio.to_thread.run_sync(save, terrain, filled, stem)
    except Exception as error:  # one bad file should not stop the others
        print(f"{path}: {error}", file=sys.stderr)
        failed.append(path)
    else:
        print(
            f"{path.name} on {stream.device}: {rounds} rounds in {seconds * 1000:.1f} ms raised "
            f"{np.count_nonzero(filled > terrain):,} cells; saved {stem}.png and .npy"
        )


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", nargs="*", type=Path, help=".npy files or grey images")
    parser.add_argument("-o", "--output", type=Path, default=Path("out"), help="folder for results")
    args = parser.parse_args()
    sample = Path(cbook.get_sample_data("jacksboro_fault_dem.npz", asfileobj=False))
    paths = args.inputs or [sample]
    args.output.mkdir(parents=True, exist_ok=True)

    await srt.device().prepare()
    failed: list[Path] = []
    async with trio.open_nursery() as nursery:
        for number, path in enumerate(paths, 1):
            namesakes = sum(other.stem == path.stem for other in paths) > 1
            stem = f"{path.stem}_{number}_filled" if namesakes else f"{path.stem}_filled"
            nursery.start_soon(process, path, args.output / stem, failed)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(trio.run(main))
