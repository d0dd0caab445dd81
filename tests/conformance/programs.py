"""Random programs over several streams, and a sequential NumPy model to hold them to."""

import numpy as np
import pytest
from hypothesis import strategies as st

import streamrt as srt
from streamrt.testing import hold
from tests.support import explode

SIDE, BUFFERS, STREAMS = 6, 4, 3
OPS = {"add": np.add, "maximum": np.maximum, "subtract": np.subtract}
ACTIONS = [*OPS, "copy", "copy", "call", "fail", "loop", "hold", "block", "renew", "look"]


def random_step(choose):
    """Return one step, given a function that chooses from a sequence."""
    rows, columns = choose([1, 2, 3, SIDE]), choose([1, 2, 3, SIDE])

    def axis(count):
        step = choose([1, 1, -1, 2] if count <= SIDE // 2 else [1, -1])
        span = (count - 1) * abs(step)
        low = choose(range(SIDE - span))
        if step > 0:
            return slice(low, low + span + 1, step)
        return slice(low + span, low - 1 if low else None, step)

    views = [(choose(range(BUFFERS)), (axis(rows), axis(columns))) for _ in range(3)]
    return choose(ACTIONS), choose(range(STREAMS)), views


@st.composite
def programs(draw):
    count = draw(st.integers(1, 25))
    return [random_step(lambda options: draw(st.sampled_from(options))) for _ in range(count)]


class Player:
    """Plays steps on streamrt and on the model, which also knows which cells are spoiled."""

    def __init__(self, devices):
        self.homes = [devices[index * len(devices) // BUFFERS] for index in range(BUFFERS)]
        self.streams = {each: [srt.Stream(each) for _ in range(STREAMS)] for each in devices}
        self.arrays = np.arange(BUFFERS * SIDE * SIDE, dtype="int32").reshape(BUFFERS, SIDE, SIDE)
        self.spoiled = np.zeros(self.arrays.shape, bool)
        self.tensors = []
        self.gates = []

    async def start(self):
        for array, home in zip(self.arrays, self.homes, strict=True):
            self.tensors.append(await srt.upload(array, home))

    async def step(self, action, lane, views):
        target, key = views[0]
        stream = self.streams[self.homes[target]][lane]
        if action != "copy":  # only a copy may read from another device
            views = [(i if self.homes[i] is stream.device else target, k) for i, k in views]
        out, a, b = (self.tensors[i][k] for i, k in views)
        old, left, right = (self.arrays[i][k].copy() for i, k in views)
        was_bad, left_bad, right_bad = (self.spoiled[i][k].any() for i, k in views)

        if action in OPS:
            getattr(srt, action)(a, b, out=out, stream=stream)
            new, bad = OPS[action](left, right), left_bad or right_bad
        elif action == "copy":
            srt.copy(a, out=out, stream=stream)
            new, bad = left, left_bad
        elif action == "call":
            stream.call(lambda array: np.negative(array, out=array), out)
            new, bad = -old, was_bad
        elif action == "fail":
            stream.call(explode, out)
            new, bad = old, True
        elif action == "loop":
            self._loop(out, lane, stream)
            new, bad = old + 3 * (lane + 1), was_bad
        else:
            await self._rearrange(action, stream, target, key)
            return
        self.arrays[target][key], self.spoiled[target][key] = new, bad

    def _loop(self, out, lane, stream):
        left = srt.full((), lane + 1, "int32", stream=stream)
        going = srt.full((), True, stream=stream)
        with srt.capture() as body:
            srt.add(srt.add(out, 1), 2, out=out)
            srt.greater(srt.subtract(left, 1, out=left), 0, out=going)
        srt.While(going, body, resolve="host" if lane == 1 else "device").launch(stream)

    async def _rearrange(self, action, stream, target, key):
        if action == "hold":
            self.gates.append(hold(stream))
        elif action == "block":
            stream.record().block(self.streams[self.homes[-1 - target]][0])
        elif action == "renew":  # frees memory that other streams may still be using
            self.tensors[target] = srt.copy(self.tensors[target], stream=stream)
            self.spoiled[target] = self.spoiled[target].any()
        else:
            await self.look(target, key)

    async def look(self, index, key):
        while self.gates:
            self.gates.pop().release()
        if self.spoiled[index][key].any():
            with pytest.raises(srt.StreamError, match="on purpose"):
                await self.tensors[index][key].numpy()
        else:
            assert (await self.tensors[index][key].numpy() == self.arrays[index][key]).all()

    async def finish(self):
        for index in range(BUFFERS):
            for row in range(SIDE) if self.spoiled[index].any() else [...]:
                await self.look(index, row)
        for stream in (each for streams in self.streams.values() for each in streams):
            while True:
                try:
                    await stream.drain()
                    break
                except srt.StreamError:
                    continue
            stream.close()


async def play(program, devices):
    player = Player(devices)
    await player.start()
    for step in program:
        await player.step(*step)
    await player.finish()
