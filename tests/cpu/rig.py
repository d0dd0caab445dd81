"""Drive the CPU back end through its protocol, on the memory of NumPy arrays."""

import os
import subprocess
import sys
import threading
from concurrent.futures import Future
from pathlib import Path
from unittest import mock

import numpy as np

from streamrt._model import dtypes
from streamrt._model.program import Block, Invoke, Loop, Program
from streamrt._model.specs import Input, Map, Step, Store
from streamrt.backends import cpu

PATIENCE = 60


def word(operand):
    if isinstance(operand, np.ndarray):
        return operand.ctypes.data
    return int(operand.view(f"u{operand.itemsize}"))


def describe(operand):
    return Input(operand.dtype, operand.strides if isinstance(operand, np.ndarray) else None)


def wait(queue, ticket):
    assert ticket > 0
    done = threading.Event()
    queue.notify(ticket, done.set)
    assert done.wait(PATIENCE)
    assert queue.completed() >= ticket


def start(queue, program):
    """Return a run and a future of its outcome."""
    outcome = Future()
    return queue.run(program, outcome.set_result), outcome


def run_script(source, threads):
    """Return what a new process prints. It must end well and without a complaint."""
    finished = subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", source],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"STREAMRT_THREADS": str(threads)},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert (finished.returncode, finished.stderr) == (0, "")
    return finished.stdout


class Rig:
    def __init__(self, **environment):
        with mock.patch.dict(os.environ, environment):
            self.backend = cpu.create()
        self.processor = self.backend.open(0, print)
        self.queue = self.processor.create_queue(0)
        self.true = np.ones(1, bool)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.backend.shutdown()

    def run(self, spec, *operands):
        kernel = self.processor.find(spec)
        wait(self.queue, self.queue.launch(kernel, [word(operand) for operand in operands]))

    def invoke(self, op, out, *inputs):
        """Return one operator as a node, which keeps no array alive."""
        count = len(inputs)
        steps = (Step(op, tuple(range(count)), dtypes.resolve(out.dtype)),) if op else ()
        store = Store(count if op else 0, out.strides)
        spec = Map(out.shape, tuple(map(describe, inputs)), steps, (store,))
        return Invoke(self.processor.find(spec), tuple(map(word, (*inputs, out))))

    def apply(self, op, out, *inputs):
        node = self.invoke(op, out, *inputs)
        wait(self.queue, self.queue.launch(node.kernel, node.words))
        return out

    def endless(self, *body):
        return Program(Loop(word(self.true), Block(0, ()), Block(1, body), None), 2)

    def hold(self, queue):
        """Occupy a queue until the run that this returns is stopped."""
        return start(queue, self.endless())[0]
