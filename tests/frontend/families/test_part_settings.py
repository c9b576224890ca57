"""SmolVLM has none of the names that parts use, so each is translated."""

import pytest

from vergence.frontend.families import ItemShape, PartSettings, SmolVLM, VideoHeader

TILE = ItemShape(1, 512, 512, 1024, 64)
SMOLVLM = SmolVLM(
    tile=TILE, resample=1, longest_edge=2048, do_image_splitting=True, fps=1.0, max_frames=64
)


@pytest.mark.parametrize(
    ("part", "canvas"),
    [
        (PartSettings(max_dynamic_patch=1), (512, 512)),
        (PartSettings(max_dynamic_patch=4, min_pixels=3136), (1024, 1024)),
        (PartSettings(min_pixels=4e6), (2560, 2048)),
        (PartSettings(resized_width=1024, resized_height=500), (1024, 512)),
    ],
)
def test_a_part_chooses_the_grid(part, canvas):
    assert SMOLVLM.for_part(part, is_video=False).layout(1024, 768).size == canvas


def test_a_part_chooses_the_frames():
    part = PartSettings(video_start=10, video_end=19.9, total_pixels=4 * 512**2, fps=4)
    layout = SMOLVLM.for_part(part, is_video=True).video_layout(VideoHeader((64, 48), 600, 10.0))
    assert layout.frames == (100, 133, 166, 199)
