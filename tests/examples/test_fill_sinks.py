"""The main job, against scikit-image."""

import subprocess
import sys

import numpy as np
import pytest
from matplotlib import cbook
from PIL import Image
from skimage.morphology import diamond, reconstruction

import streamrt as srt
from examples.fill_sinks import fill_sinks, load
from tests.support import ROOT, assert_same

TERRAIN = cbook.get_sample_data("jacksboro_fault_dem.npz")["elevation"]
SMALL = TERRAIN[100:124, 200:230]


def reconstructed(terrain):
    flooded = terrain.copy()
    flooded[1:-1, 1:-1] = terrain.max()
    return reconstruction(flooded, terrain, "erosion", diamond(1)).astype(terrain.dtype)


def example(*args):
    command = [sys.executable, ROOT / "examples/fill_sinks.py", *args]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_the_default_terrain(tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMRT_DEVICE", "cpu")
    done = example("-o", tmp_path)
    assert "on cpu:0: 432 rounds" in done.stdout
    assert "raised 10,370 cells" in done.stdout
    assert_same(np.load(tmp_path / "jacksboro_fault_dem_filled.npy"), reconstructed(TERRAIN))
    assert Image.open(tmp_path / "jacksboro_fault_dem_filled.png").size == (1200, 500)


@pytest.mark.parametrize("resolve", ["device", "host"])
async def test_a_small_terrain_on_each_device_in_each_mode(device, resolve):
    filled, rounds = await fill_sinks(SMALL, resolve)
    assert_same(filled, reconstructed(SMALL))
    with srt.DeviceGuard("cpu"):
        assert rounds == (await fill_sinks(SMALL))[1]


async def test_a_nan_cell_drains_its_basin(device):
    basin = np.full((5, 7), 9, "float32")
    basin[1:4, 1:3] = basin[1:4, 4:6] = 1
    basin[2, 1] = np.nan
    expected = basin.copy()
    expected[:, 3:] = 9
    assert_same((await fill_sinks(basin))[0], expected)


@pytest.mark.parametrize("shape", [(1, 1), (1, 5), (2, 2), (5, 2)])
async def test_a_terrain_that_is_all_border(shape):
    with srt.DeviceGuard("cpu"):
        assert_same((await fill_sinks(np.ones(shape)))[0], np.ones(shape))


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA", "LA", "P"])
def test_a_grey_image_reads_the_same_however_it_was_saved(tmp_path, mode):
    grey = (SMALL // 8).astype("uint8")
    Image.fromarray(grey).convert(mode).save(tmp_path / "grey.png")
    assert_same(load(tmp_path / "grey.png"), grey)


def test_several_files_at_once_with_bad_ones_among_them(tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMRT_DEVICE", "cpu")
    np.save(tmp_path / "a.npy", np.asfortranarray(SMALL.astype(">f4")))
    Image.fromarray(SMALL.astype("uint16")).save(tmp_path / "a.png")
    Image.new("RGB", (4, 4), "red").save(tmp_path / "red.png")
    np.save(tmp_path / "line.npy", np.arange(3))
    names = ["a.npy", "a.png", "red.png", "line.npy", "missing.npy"]
    done = example(*(tmp_path / name for name in names), "-o", tmp_path)
    assert done.returncode == 1
    for cause in "in colour", "2-D grid", "No such file":
        assert cause in done.stderr
    for number in 1, 2:
        assert (np.load(tmp_path / f"a_{number}_filled.npy") == reconstructed(SMALL)).all()
