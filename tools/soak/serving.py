"""Requests as a server sees them: some bad, some cancelled, and all through reused buffers.

Each has a number. It must get the answer for that number, and a bad one its own error.
"""

import contextvars
import random
import threading
from collections import UserDict
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.util import find_spec

import numpy as np

import streamrt as srt
from streamrt.pipeline import StageError
from tests.support import background
from tools.soak.tasks import pause, together

_tenant = contextvars.ContextVar("tenant", default=None)


class BadRequestError(Exception):
    pass


def _is_bad(number: int) -> bool:
    return number % 5 == 0


def _vet(number: int) -> None:
    if _is_bad(number):
        raise BadRequestError(int(number))


async def _serve(rng: random.Random, handle: Callable[[int], Awaitable[object]]) -> None:
    """Run requests at once, and check at the end that each answer is thrice its number."""
    answers = {}

    async def request(number: int) -> None:
        _tenant.set(number)
        try:
            answers[number] = await handle(number)
        except (BadRequestError, srt.StreamError, StageError) as error:
            while error.__cause__:
                error = error.__cause__
            answers[number] = error

    async def client(number: int, own: random.Random) -> None:
        await pause(own)
        if own.random() < 0.3:
            async with background(request, number):
                await pause(own)
        else:
            await request(number)
            assert number in answers

    numbers = rng.sample(range(1, 10**6), rng.randrange(1, 12))
    await together([partial(client, n, random.Random(rng.random())) for n in numbers])
    for number, answer in answers.items():
        if _is_bad(number):
            assert repr(answer) == repr(BadRequestError(number)), (number, answer)
            continue
        assert isinstance(answer, tuple), (number, answer)
        for part in answer:
            array = await part.numpy() if isinstance(part, srt.Tensor) else part
            assert (array == 3 * number).all(), (number, array)


async def calls(rng: random.Random, devices: list[srt.Device]) -> None:
    """Calls on pooled streams, or on one that all share, with shared weights and kept arrays."""
    device, size = rng.choice(devices), rng.choice([1, 50, 70_000])
    size = size if device.type == "cpu" else min(size, 50)
    weights, pool = srt.full(size, 3, "int64", device=device), srt.StreamPool(3, device)
    shared = srt.Stream(device) if rng.random() < 0.3 else None

    def scale(x: np.ndarray, w: np.ndarray, kept: list[np.ndarray]) -> None:
        _vet(x[0])
        x *= w
        kept.append(x[:])

    async def work(number: int, stream: srt.Stream) -> object:
        x, kept = srt.empty(size, "int64", device=device), []
        await srt.upload(np.full(size, number), out=x)
        await stream.call(scale, x, weights.readonly(), kept).wait()
        answer = srt.copy(x)
        srt.copy(-1, out=x)
        return answer, *kept

    async def handle(number: int) -> object:
        if shared:
            with srt.StreamGuard(shared):
                return await work(number, shared)
        async with pool.acquire() as stream:
            return await work(number, stream)

    await _serve(rng, handle)
    assert (await weights.numpy() == 3).all()


async def model_calls(rng: random.Random, devices: list[srt.Device]) -> None:
    """A model that returns the same buffer to every request on its stream."""
    if not find_spec("torch"):
        return
    import torch

    device = rng.choice([each for each in devices if each.type == "cpu"])
    weights, pool = srt.full(8, 3, "int64", device=device), srt.StreamPool(2, device)
    static = threading.local()

    def model(inputs: UserDict, w: torch.Tensor) -> UserDict:
        _vet(inputs["x"][0])
        assert _tenant.get() == inputs["x"][0]
        buffer = vars(static).setdefault("buffer", torch.empty_like(w))
        return UserDict(y=torch.mul(inputs["x"], w, out=buffer), head=buffer.numpy()[:2])

    async def handle(number: int) -> object:
        async with pool.acquire():
            x = await srt.upload(np.full(8, number))
            return tuple((await srt.torch.call(model, UserDict(x=x), weights.readonly())).values())

    await _serve(rng, handle)
    assert (await weights.numpy() == 3).all()


async def pipeline(rng: random.Random, devices: list[srt.Device]) -> None:
    """A host stage and a batched device stage, each of which writes into its one buffer."""
    batch = rng.choice([2, 4])

    def decode(item: dict, buffer: np.ndarray) -> tuple[np.ndarray, int]:
        assert _tenant.get() == item["x"][0]
        buffer[:] = item["x"]
        return buffer, int(buffer[0])

    def infer(items: list, buffer: srt.Tensor) -> tuple[srt.Tensor, list]:
        numbers = [number for _, number in items]
        assert _tenant.get() is None or numbers == [_tenant.get()]
        for row, (x, _) in enumerate(items):
            srt.multiply(x, 3, out=buffer[row])
        labels = [BadRequestError(n) if _is_bad(n) else np.array([3 * n]) for n in numbers]
        return buffer[: len(items)], labels

    request = np.empty(4, "int64")

    async def handle(number: int) -> object:
        request[:] = number
        return await pipe.submit({"x": request})

    async with srt.Pipeline(
        srt.Stage(decode, workers=2, setup=partial(np.empty, 4, "int64")),
        srt.Stage(
            infer,
            on=rng.choices(devices, k=rng.choice([1, 2])),
            setup=partial(srt.empty, (batch, 4), "int64"),
            batch=batch,
            max_wait=0.002,
        ),
    ) as pipe:
        await _serve(rng, handle)
