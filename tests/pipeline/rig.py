"""Stages and drivers that the pipeline tests share."""

import threading

import numpy as np

import streamrt as srt
from tests.support import tick


def row(value, size=4):
    return np.full(size, value, np.int32)


def rows(count):
    return [row(value) for value in range(count)]


def same(x):
    return x


def plus_one(x):
    return srt.add(x, 1)


def first(x):
    return int(x[0])


def spoil_if(number):
    """Return a device stage that passes its input on, and fails in stream order on one value."""

    def check(array):
        if array.flat[0] == number:
            raise ZeroDivisionError("on purpose")

    def checked(x):
        srt.current_stream().call(check, x)
        return x

    return checked


async def settle():
    for _ in range(30):
        await tick()


async def collect(pipe, source, **options):
    async with pipe.map(source, **options) as results:
        return [result async for result in results]


async def through(stages, source, *, return_exceptions=False, **options):
    async with srt.Pipeline(*stages, **options) as pipe:
        return await collect(pipe, source, return_exceptions=return_exceptions)


def outline(results):
    """Replace each error with its stage and item."""
    return [(r.stage, r.item) if isinstance(r, Exception) else r for r in results]


class Turnstile:
    """A host stage that stops at some items, or at all, until it is opened."""

    __name__ = "turnstile"

    def __init__(self, *stops):
        self.stops = stops
        self.seen = []
        self.opened = threading.Event()

    def __call__(self, x):
        self.seen.append(x)
        if not self.stops or x in self.stops:
            assert self.opened.wait(60)
        return x

    def open(self):
        self.opened.set()
