import numpy as np
import pytest

from streamrt._model import dtypes
from streamrt._model.specs import Pack, Unpack
from tests.support import assert_same


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("precision", [1, 3, 8, 13, 32])
def test_pack_and_unpack_match_numpy(isa_rig, precision, signed):
    rng = np.random.default_rng(precision)
    top = 2**precision - 1
    scale, bias = np.float64(2 / top), np.float64(-0.5)
    for count, dtype in zip([1, 67, 512, 70_003], dtypes.FLOATS, strict=True):
        values = rng.uniform(-3, 3, count).astype(dtype)
        levels = np.rint(values.astype(np.float64) / scale - bias)
        levels = levels.clip(-top * signed, top).astype(np.int64)
        rows = [abs(levels) >> bit & 1 for bit in range(precision)] + [levels < 0] * signed
        expected = np.packbits(np.array(rows, np.uint8), axis=1)

        planes = np.full(expected.size + 1, 0xFF, np.uint8)
        isa_rig.run(Pack(dtype, count, precision, signed), values, scale, bias, planes)
        assert_same(planes, np.append(expected, np.uint8(0xFF)))

        expected[:, -1] |= (1 << -count % 8) - 1
        restored = np.full(count + 1, 7, np.float32)
        isa_rig.run(Unpack(count, precision, signed), expected, scale, bias, restored)
        assert_same(restored, np.append(scale * (levels + bias), 7).astype(np.float32))


@pytest.mark.parametrize("bias", [0.0, 1e9])
def test_values_beside_a_tie_round_as_division_would(isa_rig, bias):
    scale, bias = np.float64(0.37), np.float64(bias)
    ties = (np.arange(4000) + 0.5 + bias) * scale
    for values in (np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf)):
        levels = np.rint(values / scale - bias).astype(np.int64)
        expected = np.packbits([levels >> bit & 1 for bit in range(12)], axis=1)
        planes = np.empty_like(expected)
        isa_rig.run(Pack(dtypes.FLOAT64, len(values), 12, False), values, scale, bias, planes)
        assert_same(planes, expected)
