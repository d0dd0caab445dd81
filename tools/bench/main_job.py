"""The main job, from a NumPy array to a NumPy array."""

import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import skimage
import trio
from matplotlib import cbook

import streamrt as srt
from examples.fill_sinks import fill_sinks
from tools.bench.harness import OURS, Race, Timed, race


def flood(terrain: np.ndarray) -> np.ndarray:
    water = terrain.copy()
    water[1:-1, 1:-1] = terrain.max()
    return water


async def ours(terrain: np.ndarray) -> Timed:
    start = time.perf_counter()
    filled, _ = await fill_sinks(terrain)
    return Timed(time.perf_counter() - start, filled)


def in_numpy(terrain: np.ndarray) -> np.ndarray:
    water, ground = flood(terrain), terrain[1:-1, 1:-1].copy()
    inner, lowered = water[1:-1, 1:-1], np.empty_like(ground)
    while True:
        np.minimum(inner, water[:-2, 1:-1], out=lowered)
        for neighbour in water[2:, 1:-1], water[1:-1, :-2], water[1:-1, 2:]:
            np.minimum(lowered, neighbour, out=lowered)
        np.maximum(lowered, ground, out=lowered)
        if np.array_equal(lowered, inner):
            return water
        inner[...] = lowered


@jax.jit
def in_jax(ground: jax.Array, water: jax.Array) -> jax.Array:
    def drain(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        water = state[0]
        lowered = inner = water[1:-1, 1:-1]
        for neighbour in water[:-2, 1:-1], water[2:, 1:-1], water[1:-1, :-2], water[1:-1, 2:]:
            lowered = jnp.minimum(lowered, neighbour)
        lowered = jnp.maximum(lowered, ground[1:-1, 1:-1])
        return water.at[1:-1, 1:-1].set(lowered), jnp.any(lowered < inner)

    return jax.lax.while_loop(lambda state: state[1], drain, (water, True))[0]


def in_skimage(terrain: np.ndarray) -> np.ndarray:
    cross = skimage.morphology.diamond(1)
    return skimage.morphology.reconstruction(flood(terrain), terrain, "erosion", cross)


def compare(name: str, terrain: np.ndarray) -> Race:
    contenders = {
        OURS: lambda: trio.run(ours, terrain),
        "NumPy": lambda: in_numpy(terrain),
        "jitted JAX": lambda: np.asarray(in_jax(terrain, flood(terrain))),
        "scikit-image": lambda: in_skimage(terrain),
    }
    return race(f"The main job, {name}", contenders, target=0.2, repeats=15)


def rows() -> Iterator[Race]:
    with srt.DeviceGuard("cpu"):
        yield compare(
            "default terrain", cbook.get_sample_data("jacksboro_fault_dem.npz")["elevation"]
        )
        yield compare("camera", skimage.data.camera())
