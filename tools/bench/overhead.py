"""What scheduling itself costs: an enqueue, an await, a round of a loop."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator

import jax
import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import pyopencl as cl
import torch
import trio

import streamrt as srt
from tools.bench.harness import OURS, Race, Timed, download, race, upload

CALLS, AWAITS, ROUNDS = 5_000, 1_000, 100_000
A, B = np.random.default_rng(0).normal(size=(2, 256)).astype("float32")


def ours_with_out() -> Callable[[], object]:
    a, b, out = upload(A), upload(B), upload(A)

    def work() -> Timed:
        start = time.perf_counter()
        for _ in range(CALLS):
            srt.maximum(a, b, out=out)
        srt.current_stream().synchronize()
        return Timed(time.perf_counter() - start, download(out))

    return work


def ours_allocating() -> Callable[[], object]:
    a, b = upload(A), upload(B)

    def work() -> Timed:
        start = time.perf_counter()
        for _ in range(CALLS):
            out = srt.maximum(a, b)
        srt.current_stream().synchronize()
        return Timed(time.perf_counter() - start, download(out))

    return work


def with_jax() -> Callable[[], object]:
    a, b, maximum = jnp.asarray(A), jnp.asarray(B), jax.jit(jnp.maximum)

    def work() -> object:
        for _ in range(CALLS):
            out = maximum(a, b)
        return out.block_until_ready()

    return work


def with_mlx() -> Callable[[], object]:
    a, b = mx.array(A), mx.array(B)

    def work() -> object:
        # MLX is lazy, and at its best when it is given many operators to evaluate at once.
        for _ in range(CALLS // 100):
            outs = [mx.maximum(a, b) for _ in range(100)]
            mx.async_eval(outs)
        mx.synchronize()
        return np.array(outs[-1])

    return work


def with_opencl() -> Callable[[], object]:
    context = cl.Context(dev_type=cl.device_type.CPU)
    queue = cl.CommandQueue(context)
    source = """kernel void maximum(global float *a, global float *b, global float *out) {
        size_t i = get_global_id(0); out[i] = fmax(a[i], b[i]); }"""
    kernel = cl.Kernel(cl.Program(context, source).build(), "maximum")
    buffers = [cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=x) for x in (A, B, A)]
    kernel.set_args(*buffers)

    def work() -> object:
        for _ in range(CALLS):
            cl.enqueue_nd_range_kernel(queue, kernel, A.shape, None)
        cl.enqueue_copy(queue, out := np.empty_like(A), buffers[2])
        return out

    return work


def with_torch() -> Callable[[], object]:
    a, b, out = torch.tensor(A), torch.tensor(B), torch.tensor(A)

    def work() -> object:
        for _ in range(CALLS):
            torch.maximum(a, b, out=out)
        return out.numpy()

    return work


def enqueues() -> Iterator[Race]:
    ours = ours_with_out()
    peers = {"jitted JAX": with_jax(), "MLX": with_mlx()}
    try:
        peers["PyOpenCL on PoCL"], target = with_opencl(), 0.5
    except cl.Error as error:  # its compiler does not know processors newer than itself
        print(f"PoCL cannot run here, and without the fastest peer there is no target:\n{error}")
        target = None
    name, options = "Enqueue and run a 256-float maximum", {"units": CALLS, "repeats": 15}
    yield race(name, {OURS: ours, **peers}, target=target, **options)
    yield race(f"{name}, without out=", {OURS: ours_allocating(), **peers}, **options)
    yield race(
        f"{name}, beside a synchronous call", {OURS: ours, "PyTorch": with_torch()}, **options
    )


def awaits(library: str, run: Callable[..., Timed], to_thread: Callable[..., Awaitable]) -> Race:
    a, b, out = upload(A), upload(B), upload(A)

    async def ours() -> Timed:
        start = time.perf_counter()
        for _ in range(AWAITS):
            await srt.maximum(a, b, out=out).wait()
        return Timed(time.perf_counter() - start, await out.numpy())

    async def threaded() -> Timed:
        await to_thread(np.maximum, A, B)  # starts the thread
        start = time.perf_counter()
        for _ in range(AWAITS):
            result = await to_thread(np.maximum, A, B)
        return Timed(time.perf_counter() - start, result)

    contenders = {OURS: lambda: run(ours), "to_thread": lambda: run(threaded)}
    name = f"Enqueue a tiny operator and await it, on {library}"
    return race(name, contenders, target=0.15, units=AWAITS, repeats=15)


def rounds() -> Race:
    b, x = upload(B), upload(A)
    count, going = srt.zeros((), "int32"), srt.empty((), bool)
    with srt.capture() as test:
        srt.less(count, ROUNDS, out=going)
    with srt.capture() as body:
        srt.maximum(x, b, out=x)
        srt.add(count, 1, out=count)
    loop = srt.While(going, body, test)

    async def ours() -> Timed:
        start = time.perf_counter()
        srt.copy(0, out=count)
        done = await loop.run()
        return Timed(time.perf_counter() - start, [done, *await x.numpy()])

    @jax.jit
    def while_loop(x: jax.Array, b: jax.Array, limit: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.lax.while_loop(
            lambda state: state[0] < limit,
            lambda state: (state[0] + 1, jnp.maximum(state[1], b)),
            (0, x),
        )

    def in_jax() -> Timed:
        start = time.perf_counter()
        done, x = jax.block_until_ready(while_loop(A, B, ROUNDS))
        return Timed(time.perf_counter() - start, [done, *np.asarray(x)])

    def in_numpy() -> object:
        x, done = A.copy(), 0
        while done < ROUNDS:
            np.maximum(x, B, out=x)
            done += 1
        return [done, *x]

    contenders = {OURS: lambda: trio.run(ours), "jax.lax.while_loop": in_jax, "NumPy": in_numpy}
    return race("One round of a device loop", contenders, target=1.0, units=ROUNDS)


def rows() -> Iterator[Race]:
    with srt.DeviceGuard("cpu"):
        yield from enqueues()
        yield awaits("trio", trio.run, trio.to_thread.run_sync)
        yield awaits("asyncio", lambda main: asyncio.run(main()), asyncio.to_thread)
        yield rounds()
