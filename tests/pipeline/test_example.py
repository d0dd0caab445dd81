"""The tiled example against SciPy on the whole image."""

import subprocess
import sys

import numpy as np
import pytest
import trio
from PIL import Image
from scipy import ndimage

from examples.pipeline import MARGIN, find_edges
from tests.support import ROOT, assert_same


@pytest.mark.parametrize("machine", ["any", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tiles_leave_no_seams(machine):
    image = np.random.default_rng(0).integers(0, 60_000, (21, 30), np.uint16)
    whole = np.pad(image, MARGIN, "edge").astype(np.float32)
    whole = ndimage.grey_closing(ndimage.grey_opening(whole, 3), 3)
    expected = ndimage.morphological_gradient(whole, 3)[MARGIN:-MARGIN, MARGIN:-MARGIN]
    edges, pipe = trio.run(find_edges, image, 12)
    assert_same(edges, expected)
    assert pipe.statistics().completed == 6


def example(*args):
    command = [sys.executable, ROOT / "examples/pipeline.py", *args]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_the_command_writes_an_image_and_prints_the_statistics(tmp_path):
    picture = np.zeros((16, 20, 3), np.uint8)
    picture[:, 10:] = 200
    Image.fromarray(picture).save(tmp_path / "in.png")
    done = example(tmp_path / "in.png", "--out", tmp_path / "out.png")
    assert "bottleneck" in done.stdout, done.stderr
    with Image.open(tmp_path / "out.png") as edges:
        assert np.asarray(edges)[8].nonzero()[0].tolist() == [9, 10]


def test_the_command_names_a_file_that_it_cannot_read(tmp_path):
    done = example(tmp_path / "absent.png")
    assert done.returncode == 1
    assert done.stderr.startswith(f"cannot read {tmp_path}")
