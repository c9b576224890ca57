import numpy as np
import pytest
import transformers

from support.photos import noise
from vergence.frontend.families import InternVL, ItemShape, PartSettings

OURS = InternVL(tile=ItemShape(1, 28, 28, 4, 1), min_patches=1, max_patches=12)


def test_many_sizes_and_settings_are_bit_equal_to_transformers():
    reference = transformers.GotOcr2ImageProcessorPil(
        size={"height": 28, "width": 28}, crop_to_patches=True, do_rescale=False, do_normalize=False
    )
    random = np.random.default_rng(0)
    ties = [
        (side * a, side * b) for side in (10, 20, 28, 40, 60) for a in (1, 2, 3) for b in (1, 4)
    ]
    for seed, size in enumerate([*ties, *random.integers(4, 200, (150, 2)).tolist()]):
        least, most = sorted(random.integers(1, 25, 2).tolist()) if seed % 3 == 2 else (1, 12)
        kwargs, image = {"min_patches": least, "max_patches": most}, noise(seed, size)
        ours = OURS.configure(kwargs)
        tiles = np.concatenate(ours.cut(image))
        expected = np.stack(reference(image, **kwargs)["pixel_values"])
        assert np.array_equal(tiles.transpose(0, 3, 1, 2), expected), (size, kwargs)
        assert tiles.nbytes == ours.layout(*size).pixel_bytes


@pytest.mark.parametrize(
    ("kwargs", "tiles"),
    [
        ({}, 13),
        ({"max_dynamic_patch": 6}, 7),
        ({"max_pixels": 6 * 28**2}, 7),
        ({"max_pixels": 1}, 1),
        ({"dynamic_image_size": False}, 1),
    ],
)
def test_settings_choose_the_tiling(kwargs, tiles):
    configured = OURS.configure(kwargs)
    assert len(configured.layout(1024, 768).items) == tiles
    assert len(configured.low_detail().layout(1024, 768).items) == 1


@pytest.mark.parametrize(
    "kwargs", [{"min_patches": 13}, {"max_patches": 2, "max_dynamic_patch": 3}, {"fps": 1}]
)
def test_a_bad_setting_is_named(kwargs):
    with pytest.raises(ValueError, match=next(iter(kwargs))):
        OURS.configure(kwargs)


@pytest.mark.parametrize(
    ("part", "size", "tiles"),
    [
        (PartSettings(max_dynamic_patch=1), (1024, 768), 1),
        (PartSettings(detail="low", max_dynamic_patch=6), (1024, 768), 7),
        (PartSettings(detail="medium", max_pixels=10**9), (1024, 768), 13),
        (PartSettings(max_dynamic_patch=10**6), (1024, 768), 109),
        (PartSettings(min_pixels=3 * 28**2), (10, 10), 5),
        (PartSettings(resized_width=56, resized_height=28), (1024, 768), 3),
    ],
)
def test_a_parts_settings_choose_the_tiling(part, size, tiles):
    assert len(OURS.for_part(part, is_video=False).cut(noise(0, size))) == tiles
