"""Fill the sinks of a terrain, the first step of any drainage analysis.

Flood all but the border, then let the water drain: each round lowers every inner cell to the
lowest of its neighbours, but never below the ground. The whole loop runs on the device.

Cells with no data are outlets. Each result is saved as an array, with NaN in those cells, and as a
picture. That of a GeoTIFF is also saved as a GeoTIFF, in the same place on the map.
"""

import argparse
import sys
import time
from pathlib import Path
from typing import Literal

import numpy as np
import trio
from matplotlib import cbook

import streamrt as srt

if __package__:  # imported, as by the tests and the benchmarks
    from .terrain_files import FORMATS, load, result_stems, save
else:
    from terrain_files import FORMATS, load, result_stems, save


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


async def process(path: Path, stem: Path, failed: list[Path]) -> None:
    try:
        terrain = await trio.to_thread.run_sync(load, path)
        async with srt.Stream(name=path.name) as stream:  # each terrain has a stream of its own
            start = time.perf_counter()
            filled, rounds = await fill_sinks(terrain)
            seconds = time.perf_counter() - start
        await trio.to_thread.run_sync(save, terrain, filled, path, stem)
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
    parser.add_argument("inputs", nargs="*", type=Path, help=FORMATS)
    parser.add_argument("-o", "--output", type=Path, default=Path("out"), help="folder for results")
    args = parser.parse_args()
    sample = Path(cbook.get_sample_data("jacksboro_fault_dem.npz", asfileobj=False))
    paths = args.inputs or [sample]
    args.output.mkdir(parents=True, exist_ok=True)

    await srt.device().prepare()
    failed: list[Path] = []
    async with trio.open_nursery() as nursery:
        for path, stem in zip(paths, result_stems(paths, args.output), strict=True):
            nursery.start_soon(process, path, stem, failed)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(trio.run(main))
