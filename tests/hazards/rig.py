"""What the hazard tests share: a process of their own, and the simulator's controls."""

import functools
import importlib
import json
import os

import pytest

import streamrt as srt
from tests.support import run_python
from tools.gpucheck.raw import SIMULATED

gpusim = importlib.import_module("gpusim") if SIMULATED else None
simulated_only = pytest.mark.skipif(not SIMULATED, reason="needs the simulator's controls")

_CHILD = """
import faulthandler, functools, runpy, trio
faulthandler.dump_traceback_later(50, exit=True)
body = runpy.run_path({path!r})[{name!r}].__wrapped__
trio.run(functools.partial(body, **{arguments!r}))
"""


def isolated(*, gpus=1, says="", times=1, **faults):
    """Run an async test in a new process, where it may hang, fault, or be first to use a device.

    Its standard error must hold `says` so many `times`, or be empty.
    `faults` are simulator options.
    """

    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            if len(srt.devices("cuda")) < gpus:
                pytest.skip(f"needs {gpus} GPUs")
            env = (
                {"GPUSIM": json.dumps(json.loads(os.environ["GPUSIM"]) | faults)} if faults else {}
            )
            path = body.__code__.co_filename
            script = _CHILD.format(path=path, name=body.__name__, arguments=arguments)
            status, _, errors = run_python(script, env=env)
            assert status == 0, errors
            assert errors.count(says) == times if says else not errors, errors

        return simulated_only(test) if faults else test

    return decorate


def loop_between(start, limit, **options):
    """Return a loop that counts from `start` up to the tensor `limit`, and its counter."""
    count, going = srt.full((), start, "int64"), srt.empty((), bool)
    with srt.capture() as test:
        srt.less(count, limit, out=going)
    with srt.capture() as body:
        srt.add(count, 1, out=count)
    return srt.While(going, body, test, **options), count


async def start_endless_loop(stream):
    """Return an endless loop's handle and counter, once its graph has been built."""
    with srt.StreamGuard(stream):
        limit = srt.full((), 1, "int64")
        loop, count = loop_between(0, limit, resolve="device")
        await loop.run()
        srt.copy(2**62, out=limit)
        await stream.drain()
        return loop.launch(), count
