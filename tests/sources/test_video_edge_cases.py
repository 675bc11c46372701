"""Edge cases of video decoding, compared with a sequential decode of every frame."""

from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from PIL import Image

from helpers import decode_reference_frames, write_video
from lapsight.core.errors import UserError
from lapsight.sources.io.images import read_rgb
from lapsight.sources.video import decoding
from lapsight.sources.video.color_conversion import get_display_shape, to_rgb, to_yuv
from lapsight.sources.video.containers import build_packet_index
from lapsight.sources.video.decoding import decode_frames_at_1fps
from lapsight.sources.video.frame_sources import FileFrameSource

FOUR_SECOND_TIMES_S = np.arange(100) / 25
CODECS = [
    *(("libx264", suffix) for suffix in ("mp4", "mkv", "ts", "avi")),
    *(("mpeg2video", suffix) for suffix in ("mpg", "ts")),
    *(("mpeg4", suffix) for suffix in ("mp4", "avi")),
    ("libx265", "mp4"),
]


def build_gop_options(codec, gop_length, b_frame_count, is_open):
    if codec == "libx264":
        gop_parameters = f"keyint={gop_length}:bframes={b_frame_count}:open-gop={int(is_open)}"
        return {"x264-params": f"{gop_parameters}:scenecut=0:b-adapt=0:threads=1"}
    if codec == "libx265":
        gop_parameters = f"keyint={gop_length}:bframes={b_frame_count}:open-gop={int(is_open)}"
        return {
            "preset": "ultrafast",
            "x265-params": f"{gop_parameters}:rc-lookahead=9:log-level=none",
        }
    closed_gop_options = {} if is_open else {"flags": "+cgop", "sc_threshold": "1000000000"}
    return {"g": str(gop_length), "bf": str(b_frame_count)} | closed_gop_options


@settings(max_examples=80)
@given(
    codec_and_suffix=st.sampled_from(CODECS),
    gop_length=st.integers(1, 70),
    b_frame_count=st.integers(0, 4),
    is_open=st.booleans(),
    frame_rate=st.sampled_from([24, 25, Fraction(30_000, 1001), 30, 50]),
    thread_count=st.sampled_from([1, 3]),
)
@example(("libx264", "mp4"), 30, 3, True, 25, 1)
@example(("libx264", "mp4"), 17, 3, True, 25, 1)
@example(("libx264", "ts"), 33, 3, True, 25, 1)
@pytest.mark.slow
def test_decode_matches_reference_for_any_gop_structure(
    tmp_path_factory, codec_and_suffix, gop_length, b_frame_count, is_open, frame_rate, thread_count
):
    codec, suffix = codec_and_suffix
    times_s = np.arange(int(8.5 * frame_rate)) / float(frame_rate)
    path = tmp_path_factory.mktemp("video") / f"a.{suffix}"
    gop_options = build_gop_options(codec, gop_length, b_frame_count, is_open)
    write_video(path, times_s, codec=codec, fps=frame_rate, encoder_options=gop_options)
    # An MPEG program stream can misdate frames that are smaller than one of its packets. The
    # decoder follows a file's timestamps, so the reference holds only where they equal `times_s`.
    if suffix == "mpg":
        with av.open(str(path)) as container:
            stored_times_s = np.array([frame.time for frame in container.decode(video=0)])
        assume(np.allclose(stored_times_s - stored_times_s[0], times_s, atol=1e-3))
    actual = list(decode_frames_at_1fps(path, thread_count=thread_count))
    assert np.array_equal(actual, decode_reference_frames(path, times_s, 8))


@pytest.mark.parametrize("suffix", ["mp4", "ts"])
@pytest.mark.parametrize("is_open", [False, True])
def test_decode_h264_avoids_full_decode(tmp_path, monkeypatch, suffix, is_open):
    gop_options = build_gop_options("libx264", 30, 3, is_open)
    path = write_video(tmp_path / f"a.{suffix}", FOUR_SECOND_TIMES_S, encoder_options=gop_options)
    monkeypatch.delattr(decoding, "_decode_without_skipping")
    assert len(list(decode_frames_at_1fps(path))) == 4
    assert build_packet_index(path).is_idr.sum() == (1 if is_open else 4)


def test_decode_falls_back_when_skipping_drops_frame(tmp_path, monkeypatch):
    path, original_decode = (
        write_video(tmp_path / "a.mp4", FOUR_SECOND_TIMES_S),
        decoding.decode_all_frames,
    )

    def decode_with_missing_frame(path, packet_index, thread_count, skip_modes=None):
        frames = original_decode(path, packet_index, thread_count, skip_modes)
        return (pair for pair in frames if skip_modes is None or round(pair[0], 2) != 2)

    monkeypatch.setattr(decoding, "decode_all_frames", decode_with_missing_frame)
    assert np.array_equal(
        list(decode_frames_at_1fps(path)), decode_reference_frames(path, duration_s=4)
    )


@pytest.mark.parametrize("second_start_s", [0, 3600])
@pytest.mark.parametrize(
    ("codec", "suffix"), [("libx264", "ts"), ("mpeg2video", "ts"), ("mpeg2video", "mpg")]
)
def test_decode_orders_concatenated_segments(tmp_path, codec, suffix, second_start_s):
    segment_paths = [
        write_video(
            tmp_path / f"{index}.{suffix}", FOUR_SECOND_TIMES_S + start_s, codec=codec, seed=index
        )
        for index, start_s in enumerate((0, second_start_s))
    ]
    concatenated_path = tmp_path / f"joined.{suffix}"
    concatenated_path.write_bytes(
        b"".join(segment_path.read_bytes() for segment_path in segment_paths)
    )
    expected = [
        frame
        for segment_path in segment_paths
        for frame in decode_reference_frames(segment_path, FOUR_SECOND_TIMES_S, 4)
    ]
    assert np.array_equal(list(decode_frames_at_1fps(concatenated_path)), expected)
    source = FileFrameSource(concatenated_path, every_frame=True)
    assert np.array_equal(
        [frame for item in source for frame in item.frames_by_second.values()], expected
    )


@pytest.mark.parametrize(
    ("codec", "suffix"),
    [
        ("libx264", "ts"),
        ("libx264", "m2ts"),
        ("libx264", "mkv"),
        ("libx264", "flv"),
        ("mpeg2video", "mpg"),
        ("mpeg2video", "vob"),
        ("mpeg2video", "mxf"),
        ("mpeg4", "avi"),
        ("wmv2", "wmv"),
    ],
)
def test_packet_index_rejects_only_truncated_file(tmp_path, codec, suffix):
    """In containers that support the test's audio codec, the audio outlasts the video."""
    has_audio = suffix in ("ts", "mkv", "flv", "wmv")
    encoder_options = {"bf": "0"} if codec == "wmv2" else None
    path = tmp_path / f"a.{suffix}"
    write_video(
        path,
        FOUR_SECOND_TIMES_S,
        (320, 240),
        codec,
        has_audio=has_audio,
        encoder_options=encoder_options,
    )
    assert build_packet_index(path).duration_s == pytest.approx(4, abs=0.05)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2 // 4096 * 4096 + 1])
    with pytest.raises(UserError, match=f"a.{suffix}: .*truncated"):
        build_packet_index(path)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_decode_applies_display_matrix(tmp_path, quarter_turns, mirrored):
    unrotated_path = write_video(tmp_path / "plain.mp4", FOUR_SECOND_TIMES_S)
    with (
        av.open(str(unrotated_path)) as source,
        av.open(str(tmp_path / "rotated.mp4"), "w") as target,
    ):
        stream = target.add_stream_from_template(source.streams.video[0])
        # Rotate counterclockwise, then flip.
        stream.set_display_rotation(90 * quarter_turns, hflip=mirrored)
        for packet in source.demux(video=0):
            if packet.size:
                packet.stream = stream
                target.mux(packet)
    expected = np.rot90(
        decode_reference_frames(unrotated_path, duration_s=4), quarter_turns, axes=(1, 2)
    )
    expected = expected[:, :, ::-1] if mirrored else expected
    assert np.array_equal(list(decode_frames_at_1fps(tmp_path / "rotated.mp4")), expected)
    frame = next(iter(FileFrameSource(tmp_path / "rotated.mp4", every_frame=True))).frame
    assert get_display_shape(frame) == expected[0].shape[:2]
    upright = next(iter(FileFrameSource(unrotated_path, every_frame=True))).frame
    scaled = np.rot90(to_rgb(upright, [40, 24] if quarter_turns % 2 else [24, 40]), quarter_turns)
    assert np.array_equal(to_rgb(frame, [24, 40]), scaled[:, ::-1] if mirrored else scaled)
    assert np.abs(to_rgb(to_yuv(frame)).astype(int) - expected[0]).mean() < 8


@pytest.mark.parametrize(("orientation", "quarter_turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_read_rgb_applies_exif_orientation(tmp_path, orientation, quarter_turns):
    pixels = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(pixels).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(read_rgb(tmp_path / "a.png"), np.rot90(pixels, quarter_turns))


def test_packet_index_detects_truncation_in_open_gop(tmp_path):
    """Most MPEG pack boundaries are inside a frame, some in an open GOP's leading frames."""
    path = tmp_path / "a.vob"
    write_video(
        path, FOUR_SECOND_TIMES_S, (320, 240), "mpeg2video", encoder_options={"threads": "1"}
    )
    video_bytes = path.read_bytes()
    for size in range(8192, len(video_bytes) - 4096, 2048):
        path.write_bytes(video_bytes[:size])
        with av.open(path) as container:
            *_, last_size = (packet.size for packet in container.demux(video=0) if packet.size)
        if last_size < 20:  # only a header, equivalent to truncation between two frames
            continue
        with pytest.raises(UserError, match="truncated"):
            build_packet_index(path)
