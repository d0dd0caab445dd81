"""The main job, against scikit-image."""

import numpy as np
import pytest
from PIL import Image

import streamrt as srt
from examples.fill_sinks import fill_sinks
from tests.examples.kit import SMALL, TERRAIN, example, reconstructed
from tests.support import assert_same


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


def test_several_files_at_once_with_bad_ones_among_them(tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMRT_DEVICE", "cpu")
    np.save(tmp_path / "a.npy", np.asfortranarray(SMALL.astype(">f4")))
    Image.fromarray(SMALL.astype("uint16")).save(tmp_path / "a.png")
    Image.new("RGB", (4, 4), "red").save(tmp_path / "red.png")
    np.save(tmp_path / "line.npy", np.arange(3))
    SMALL[:23, :23].astype(">i2").tofile(tmp_path / "N36W085.hgt")
    (tmp_path / "b.tif").write_bytes(b"II*\0")
    # A machine may lack rasterio, which only a TIFF needs.
    (tmp_path / "rasterio.py").write_text("raise ModuleNotFoundError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    names = ["a.npy", "a.png", "red.png", "line.npy", "missing.npy", "N36W085.hgt", "b.tif"]
    done = example(*(tmp_path / name for name in names), "-o", tmp_path)
    assert done.returncode == 1
    for cause in "in colour", "2-D grid", "No such file", "pip install rasterio":
        assert cause in done.stderr
    for number in 1, 2:
        assert (np.load(tmp_path / f"a_{number}_filled.npy") == reconstructed(SMALL)).all()
    assert_same(np.load(tmp_path / "N36W085_filled.npy"), reconstructed(SMALL[:23, :23]))
