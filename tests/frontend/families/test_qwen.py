import numpy as np
import pytest
import transformers
from transformers.video_utils import VideoMetadata

from support.photos import noise
from vergence.frontend.families import Qwen2VL, Qwen3VL, VideoHeader

RAW = {"do_rescale": False, "do_normalize": False}


def qwen(family=Qwen2VL, cell=28, **settings):
    defaults = {"min_pixels": 4 * cell**2, "max_pixels": 16384 * cell**2, "max_tokens": 16384}
    video = {"fps": 2.0, "min_frames": 4, "max_frames": 768, "video_pixels": (3136, 12845056)}
    return family(merge_size=2, cell=cell, resample=3, **defaults | video | settings)


def random_size(random, largest):
    while True:
        size = [int(largest ** random.uniform(0.1, 1)) for _ in range(2)]
        if max(size) < 150 * min(size):  # the reference refuses thinner strips
            return tuple(size)


def test_many_sizes_and_settings_are_bit_equal_to_transformers():
    reference, random = transformers.Qwen2VLImageProcessorPil(), np.random.default_rng(0)
    for seed in range(200):
        image = noise(seed, random_size(random, 400))
        least, most = sorted(random.integers(800, 50_000, 2).tolist())
        size = {"shortest_edge": least, "longest_edge": most}
        ours = qwen().configure({"size": size})
        ((pixels,),), (shape,) = ours.cut(image), ours.layout(*image.size).items
        expected = reference(image, size=size, **RAW)
        patches, *_ = reference.patchify(pixels.transpose(2, 0, 1), 14, 2, 2)
        assert np.array_equal(patches, expected["pixel_values"]), (image.size, size)
        assert [2 * side for side in shape.grid] == list(expected["image_grid_thw"][0][1:])
        assert shape.patches == 4 * shape.tokens == len(patches)


@pytest.mark.parametrize("size", [(2000, 5), (1, 1), (1, 131072), (90, 70), (9000, 9000)])
def test_no_image_exceeds_what_the_engine_takes(size):
    ours = qwen(max_tokens=20, min_pixels=20 * 28**2, max_pixels=20 * 28**2)
    assert 10 < ours.layout(*size).items[0].tokens <= 20


@pytest.mark.parametrize(
    ("family", "cell", "name", "areas"),
    [
        (Qwen2VL, 28, "Qwen2VLVideoProcessor", (3136, 12845056)),
        (Qwen3VL, 32, "Qwen3VLVideoProcessor", (4096, 25165824)),
    ],
)
def test_videos_get_transformers_frames_and_sizes(monkeypatch, family, cell, name, areas):
    size = dict(zip(["shortest_edge", "longest_edge"], areas, strict=True))
    if family is Qwen2VL:  # the class's own limit, which a checkpoint's limit for images replaces
        size["longest_edge"] = transformers.Qwen2VLVideoProcessor.size["longest_edge"]
    reference, random = getattr(transformers, name)(size=size), np.random.default_rng(0)
    # Only the size is wanted, so that these videos need no pixels.
    monkeypatch.setattr(transformers.BaseVideoProcessor, "resize", lambda *_, size, **__: size)
    for trial in range(500):
        fps = float(random.choice([1, 7.5, 24, 30000 / 1001, 60]))
        clip = VideoHeader(random_size(random, 4000), int(20_000 ** random.uniform(0.3, 1)), fps)
        kwargs = [{"fps": 2}, {"fps": 0.3}, {"num_frames": int(random.integers(2, 18))}][trial % 3]
        layout = qwen(family, cell, video_pixels=areas).configure(kwargs).video_layout(clip)
        frames = reference.sample_frames(VideoMetadata(clip.frames, fps), **kwargs).tolist()
        frames = [frame for frame in frames if frame < clip.frames]  # its arange may overshoot
        assert list(layout.frames) == frames + frames[-1:] * (len(frames) % 2), (clip, kwargs)
        shaped = np.broadcast_to(0, (1, len(frames), 3, *clip.size[::-1]))
        expected = reference.resize(shaped, reference.size, 3, cell, 2, cap_pixels_per_frame=True)
        assert layout.size == (expected.width, expected.height), (clip, kwargs)


@pytest.mark.parametrize("family", [Qwen2VL, Qwen3VL])
def test_a_single_frame_is_repeated(family):
    assert qwen(family).video_layout(VideoHeader((64, 48), 1, 30.0)).frames == (0, 0)


@pytest.mark.parametrize("family", [Qwen2VL, Qwen3VL])
def test_max_pixels_and_low_detail_shrink_images_and_frames(family):
    for ours in (qwen(family).configure({"max_pixels": 256 * 28**2}), qwen(family).low_detail()):
        for header in [(1920, 1080), VideoHeader((1920, 1080), 300, 30.0)]:
            assert 200 < ours.layout_of(header).items[0].tokens <= 256


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"max_pixels": 16385 * 28**2}, "takes 12845056 at most"),
        ({"min_pixels": 9000, "max_pixels": 8000}, "min_pixels is above"),
        ({"max_pixels": 9000, "size": {"longest_edge": 8000}}, "disagree"),
        ({"fps": 1, "num_frames": 4}, "only one"),
        ({"num_frames": 769}, "num_frames"),
        ({"fps": 0}, "fps"),
    ],
)
def test_a_bad_setting_is_named(kwargs, message):
    with pytest.raises(ValueError, match=message):
        qwen().configure(kwargs)
