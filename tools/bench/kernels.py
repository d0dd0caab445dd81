"""Large kernels, which should run at the speed of memory."""

import functools
import time
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import torch

import streamrt as srt
from tools.bench.harness import OURS, Contender, Race, Timed, download, race, upload

COUNT = 32 << 20


def on_stream(enqueue: Callable[[], object]) -> Contender:
    """Time an operator to its end. Its results are fetched once, outside the timing."""
    fetched = []

    def work() -> Timed:
        start = time.perf_counter()
        result = enqueue()
        srt.current_stream().synchronize()
        seconds = time.perf_counter() - start
        if not fetched:
            fetched.append(
                np.squeeze(
                    [*map(download, result)] if isinstance(result, tuple) else download(result)
                )
            )
        return Timed(seconds, fetched[0])

    return work


def fold_into(maximum: Callable[..., object], xs: list, out: object) -> object:
    maximum(xs[0], xs[1], out=out)
    for x in xs[2:]:
        maximum(out, x, out=out)
    return out


def donating(function: Callable[..., jax.Array], xs: list[jax.Array]) -> Contender:
    """JAX's form of out=: the last result's buffer is given back for the next."""
    jitted = jax.jit(lambda _, *xs: function(*xs), donate_argnums=0, keep_unused=True)
    state = [jnp.zeros_like(xs[0])]

    def work() -> object:
        state[0] = jitted(state[0], *xs).block_until_ready()
        return state[0]

    return work


def races(dtype: str) -> Iterator[Race]:
    rng = np.random.default_rng(0)
    arrays = [rng.integers(0, 250, COUNT, "uint8").astype(dtype) for _ in range(8)]
    ours, torches, jaxes = ([make(x) for x in arrays] for make in (upload, torch.tensor, jnp.array))
    out, numpy_out, torch_out = upload(arrays[0]), arrays[0].copy(), torches[0].clone()
    # NumPy has no vector code for float16 and takes seconds, so that row has fewer repeats.
    options = {"target": 1.0, "repeats": 5 if dtype == "float16" else 9}

    for n in 2, 8:
        contenders = {
            OURS: on_stream(functools.partial(srt.maximum, *ours[:n], out=out)),
            "NumPy": functools.partial(fold_into, np.maximum, arrays[:n], numpy_out),
            "PyTorch": functools.partial(fold_into, torch.maximum, torches[:n], torch_out),
            "jitted JAX": donating(lambda *xs: functools.reduce(jnp.maximum, xs), jaxes[:n]),
        }
        yield race(f"{n}-input max, 32 Mi {dtype}", contenders, **options)

    jax_minmax = jax.jit(lambda x: (x.min(), x.max()))
    contenders = {
        OURS: on_stream(lambda: srt.minmax(ours[0])),
        "NumPy": lambda: (arrays[0].min(), arrays[0].max()),
        "PyTorch": lambda: [each.item() for each in torch.aminmax(torches[0])],
        "jitted JAX": lambda: jax.block_until_ready(jax_minmax(jaxes[0])),
    }
    yield race(f"minmax, 32 Mi {dtype}", contenders, **options)

    if dtype == "float32":
        contenders = {
            OURS: on_stream(lambda: srt.copy(ours[1], out=out)),
            "NumPy": lambda: np.copyto(numpy_out, arrays[1]) or numpy_out,
            "PyTorch": lambda: torch_out.copy_(torches[1]),
        }
        yield race("Contiguous copy, 128 MiB", contenders, **options)


def rows() -> Iterator[Race]:
    with srt.DeviceGuard("cpu"):
        for dtype in "float32", "float16", "uint8":
            yield from races(dtype)
