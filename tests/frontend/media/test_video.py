import io
from fractions import Fraction

import av
import numpy as np
import pytest

from support.clips import clip, every_frame, panning, without_packets
from support.photos import encoded, noise
from vergence.frontend.errors import InvalidImage
from vergence.frontend.families import VideoHeader
from vergence.frontend.media import video_limits
from vergence.frontend.media.video import read_frames, read_video_header

NTSC = Fraction(30000, 1001)


def frames_of(data, numbers):
    return np.stack(list(read_frames(data, numbers)))


def remuxed(data, shift=0, options=None, file=None):
    file = file or io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", "mp4", options) as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                ticks = shift * packet.duration
                packet.pts, packet.dts, packet.stream = (
                    packet.pts - ticks,
                    packet.dts - ticks,
                    stream,
                )
                output.mux(packet)
    return file


@pytest.mark.parametrize(
    "how",
    [
        {"g": 12, "bf": 3},
        {"g": 12, "x264-params": "open-gop=1:bframes=3:b-adapt=0"},
        {"container": "mov", "codec": "libx265", "x265-params": "keyint=12:log-level=none"},
        {"container": "matroska", "g": 12},
        {"container": "webm", "codec": "libvpx-vp9", "g": 12, "cpu-used": 8},
        {"container": "avi", "codec": "mpeg4", "g": 12},
        {"container": "avi", "g": 12, "x264-params": "open-gop=1:bframes=3:b-adapt=0"},
        {"container": "mpegts", "g": 12},
        {"container": "mpegts", "g": 12, "x264-params": "intra-refresh=1"},
        {"container": "mpegts", "muxer": {"mpegts_m2ts_mode": "1"}},
        {"muxer": {"movflags": "frag_keyframe+empty_moov"}, "g": 12},
        {"container": "webm", "codec": "libvpx", "muxer": {"live": "1"}},
        {"container": "flv", "g": 12},
        {"container": "asf", "codec": "wmv2"},
        {"container": "mpeg2video", "codec": "mpeg2video", "bf": 2},
        {"container": "h264", "g": 12},
        {"container": "hevc", "codec": "libx265", "x265-params": "keyint=12:log-level=none"},
    ],
    ids=str,
)
def test_sampled_frames_equal_those_of_a_plain_decode(how):
    data = clip(60, NTSC, **how)
    assert read_video_header(data) == VideoHeader(
        (96, 64), 60, pytest.approx(float(NTSC), rel=1e-3)
    )
    expected = every_frame(data)
    for numbers in (range(60), [0, 0, 59], [11, 12, 35, 36, 47], [5, 23, 58]):
        assert np.array_equal(frames_of(data, numbers), expected[list(numbers)])


def test_a_variable_frame_rate_gives_the_frame_on_screen_at_each_time():
    data = clip(5, times_ms=[0, 100, 200, 300, 4000], container="matroska")
    assert read_video_header(data).fps == 1
    assert np.array_equal(frames_of(data, range(5)), every_frame(data)[[0, 3, 3, 3, 4]])


def test_frames_that_an_edit_trimmed_are_not_counted():
    whole = clip(24, bf=0)
    trimmed = remuxed(whole, shift=5).getvalue()
    assert read_video_header(trimmed).frames == 19
    assert np.array_equal(frames_of(trimmed, [0, 18]), every_frame(whole)[[5, 23]])


@pytest.mark.parametrize("quarters", [1, 2, 3])
def test_rotation_metadata_is_applied(quarters):
    data = clip(2, rotation=90 * quarters)
    expected = np.rot90(every_frame(data), quarters, axes=(1, 2))
    assert read_video_header(data).size == expected.shape[2:0:-1]
    assert np.array_equal(frames_of(data, [0, 1]), expected)


@pytest.mark.parametrize("quarters", range(4))
def test_mirroring_is_applied(quarters):
    data = clip(2, rotation=90 * quarters, mirror=True)
    expected = np.rot90(every_frame(data), quarters, axes=(1, 2))[:, :, ::-1]
    assert np.array_equal(frames_of(data, [0, 1]), expected)


def test_wide_pixels_widen_the_video():
    tags = {"sample_aspect_ratio": Fraction(4, 3)}
    assert read_video_header(clip(2, tags=tags)).size == (128, 64)
    assert read_video_header(clip(2, tags=tags, rotation=90)).size == (64, 128)


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts", "flv"])
@pytest.mark.parametrize("open_gop", [0, 1])
def test_a_start_between_keyframes_gives_the_frames_that_decode(container, open_gop):
    settings = {"x264-params": f"keyint=8:scenecut=0:b-adapt=0:open-gop={open_gop}"}
    whole = clip(24, container=container, **settings)
    data = without_packets(whole, range(3), container)
    assert read_video_header(data) == VideoHeader((96, 64), 16, 8)
    assert np.array_equal(frames_of(data, range(16)), every_frame(whole)[8:])


@pytest.mark.parametrize("container", ["mpegts", "h264"])
def test_a_stream_may_start_at_any_byte(container):
    whole = clip(24, container=container, g=8, sc_threshold=0)
    assert np.array_equal(frames_of(whole[1001:], range(16)), every_frame(whole)[8:])


@pytest.mark.parametrize(
    "how",
    [
        {"container": "mpegts"},
        {"muxer": {"movflags": "frag_keyframe+empty_moov"}},
        {"muxer": {"movflags": "frag_keyframe+empty_moov"}, "g": 8},
        {"muxer": {"movflags": "dash+frag_keyframe"}, "g": 8},
        {"container": "matroska", "muxer": {"live": "1"}},
    ],
    ids=str,
)
def test_a_recording_that_broke_off_gives_the_frames_that_it_has(how):
    whole = clip([np.asarray(noise(seed)) for seed in range(24)], bf=0, **how)
    data = whole[: len(whole) // 2]
    count = read_video_header(data).frames
    assert 8 < count < 14
    assert np.array_equal(frames_of(data, range(count))[:-1], every_frame(whole)[: count - 1])


def zeroed(data, numbers):
    """A video with zeros in place of these packets."""
    damaged = bytearray(data)
    with av.open(io.BytesIO(data)) as container:
        for number, packet in enumerate(container.demux()):
            if number in numbers:
                start = data.index(bytes(packet), packet.pos)
                damaged[start : start + packet.size] = bytes(packet.size)
    return bytes(damaged)


def test_the_frame_before_a_damaged_one_stays_on_screen():
    whole = clip(24, g=1)
    assert np.array_equal(frames_of(zeroed(whole, [9]), [2, 9, 10]), every_frame(whole)[[2, 8, 10]])


def test_a_video_that_is_mostly_damaged_is_refused():
    with pytest.raises(ValueError, match="most of its frames"):
        frames_of(zeroed(clip(24, fps=25, g=1), range(4, 24)), range(24))


def test_a_frame_does_not_stand_in_for_seconds_of_lost_ones():
    with pytest.raises(ValueError, match="over 1 s of its frames"):
        frames_of(zeroed(clip(48, g=1), range(4, 16)), range(48))


@pytest.mark.parametrize("container", ["mp4", "matroska", "avi", "flv"])
def test_a_damaged_start_does_not_move_later_frames_to_time_zero(container):
    whole = clip(24, container=container, g=8, sc_threshold=0, flags="+global_header")
    data = zeroed(whole, range(16))
    with pytest.raises(ValueError, match="first frames cannot"):
        read_video_header(data)


def test_frames_that_are_timed_by_counting_must_all_decode():
    whole = clip(32, container="avi", g=8, sc_threshold=0, b_strategy=0)
    frames = read_frames(zeroed(whole, range(8, 16)), [10])
    with pytest.raises(ValueError, match="some of its frames"):
        next(frames)


def test_an_mp4_copied_from_an_avi_has_its_frames_in_order():
    avi = clip(24, container="avi", g=12, b_strategy=0)
    file = io.BytesIO()
    with av.open(io.BytesIO(avi)) as source, av.open(file, "w", "mp4") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                packet.pts, packet.stream = packet.dts, stream
                output.mux(packet)
    assert np.array_equal(frames_of(file.getvalue(), range(24)), every_frame(avi))


def test_a_long_still_in_a_broadcast_keeps_its_length():
    data = clip(5, times_ms=[0, 1000, 2000, 31000, 32000], container="mpegts", bf=0)
    assert read_video_header(data).fps == 4 / 32
    assert np.array_equal(frames_of(data, range(5)), every_frame(data)[[0, 2, 2, 2, 4]])


def test_an_intra_refresh_broadcast_may_start_anywhere():
    whole = clip(48, container="mpegts", g=8, **{"x264-params": "intra-refresh=1"})
    data = without_packets(whole, range(3), "mpegts")
    expected = every_frame(data)
    assert np.array_equal(frames_of(data, range(read_video_header(data).frames)), expected)


def test_joined_streams_play_one_after_the_other():
    parts = [clip(panning(8, size), container="mpegts") for size in [(96, 64), (48, 32)]]
    data = b"".join(parts)
    assert read_video_header(data) == VideoHeader((96, 64), 16, 8)
    expected = [frame for part in parts for frame in every_frame(part)]
    for frame, pixels in zip(read_frames(data, range(16)), expected, strict=True):
        assert np.array_equal(frame, pixels)


def test_one_frame_is_a_video():
    assert read_video_header(clip(1)).frames == 1


def test_a_truncated_file_is_refused_not_shortened(tmp_path):
    frames = [np.asarray(noise(seed)) for seed in range(24)]
    header_first = tmp_path / "clip.mp4"
    remuxed(clip(frames), options={"movflags": "faststart"}, file=str(header_first))
    dash = tmp_path / "dash.mp4"
    remuxed(clip(frames, g=4), 0, {"movflags": "dash+frag_keyframe+global_sidx"}, str(dash))
    others = [clip(frames, container=container) for container in ("matroska", "flv")]
    for data in (header_first.read_bytes(), dash.read_bytes(), *others):
        assert read_video_header(data).frames == 24
        with pytest.raises(ValueError, match=r"of its 3\.\d seconds"):
            read_video_header(data[: len(data) // 2])


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clip.ts").write_bytes(clip(container="mpegts"))
    for playlist in (
        "ffconcat version 1.0\nfile clip.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\nclip.ts\n#EXT-X-ENDLIST\n",
    ):
        with pytest.raises(InvalidImage, match=r"is text\. Send an MP4"):
            read_video_header(playlist.encode())


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "AVIF"])
def test_an_image_is_refused_as_an_image(kind):
    with pytest.raises(InvalidImage, match=r"is an image\. Send"):
        read_video_header(encoded(noise(0), kind))


def test_an_mp4_that_lost_its_header_is_called_cut_off():
    with pytest.raises(InvalidImage, match="cut off"):
        read_video_header(clip()[:1000])


def test_mpeg_ps_is_refused_since_its_frames_would_be_mistimed():
    with pytest.raises(InvalidImage, match="Send an MP4"):
        read_video_header(clip(container="mpeg"))


def test_an_audio_only_file_is_refused():
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as output:
        stream = output.add_stream("aac", rate=8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 1024), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        output.mux([*stream.encode(silence), *stream.encode()])
    with pytest.raises(InvalidImage, match="no video track"):
        read_video_header(file.getvalue())


@pytest.mark.parametrize(
    ("limit", "message"), [("MAX_VIDEO_FRAMES", "over 10 frames"), ("MAX_FRAME_PIXELS", "96x64")]
)
def test_a_limit_is_named(monkeypatch, limit, message):
    monkeypatch.setattr(video_limits, limit, 10)
    with pytest.raises(InvalidImage, match=message):
        read_video_header(clip(panning(11)))
