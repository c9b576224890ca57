import numpy as np
import pytest
from PIL import Image

from support.photos import noise
from vergence.frontend.families import resize as module


@pytest.mark.parametrize("resample", [Image.Resampling.LANCZOS, Image.Resampling.BICUBIC])
def test_a_threaded_resize_is_bit_equal_to_pillows(resample, monkeypatch):
    monkeypatch.setattr(module, "_threads", lambda: 3)
    sides = np.random.default_rng(resample).integers(100, 500, (100, 4)).tolist()
    for seed, (width, height, *size) in enumerate([*sides, [384, 512, 128, 128]]):
        image, size = noise(seed, (width, height)), tuple(size)
        assert module.resize(image, size, resample) == image.resize(size, resample)
