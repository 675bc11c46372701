import os
import shutil
from fractions import Fraction

import numpy as np
import pytest

from helpers import decode_reference_frames, write_text_file, write_video
from lapsight.sources.base import Request
from lapsight.sources.cache.frames import cache_frames, resize_and_encode_frame
from lapsight.sources.formats import read_surgery_dataset
from lapsight.sources.video.decoding import decode_frames_at_1fps
from lapsight.sources.video.frame_sources import FileFrameSource

CONSTANT_RATE_TIMES_S = np.arange(135) / 25
VARIABLE_RATE_TIMES_S = np.concatenate(
    [np.arange(40) / 30, 3.2 + np.arange(12) / 7, 5 + np.arange(30) / 60]
)


@pytest.mark.parametrize("clip", ["clip1", "clip2", "clip3"])
@pytest.mark.slow
def test_decode_matches_reference_on_real_clips(real, clip):
    path = real / "clips" / f"{clip}.mp4"
    assert np.array_equal(
        list(decode_frames_at_1fps(path)), decode_reference_frames(path, duration_s=32)
    )


@pytest.mark.parametrize(
    ("name", "times_s", "options"),
    [
        ("ntsc.mp4", np.arange(1100) * 1001 / 30_000, {"fps": Fraction(30_000, 1001)}),
        ("variable.mp4", VARIABLE_RATE_TIMES_S, {}),
        ("variable.mkv", VARIABLE_RATE_TIMES_S, {}),
        ("late.mp4", CONSTANT_RATE_TIMES_S + 7.3, {}),
        ("late.mkv", CONSTANT_RATE_TIMES_S + 7.3, {}),
        ("late.ts", CONSTANT_RATE_TIMES_S + 7.3, {}),
        ("sound.mkv", CONSTANT_RATE_TIMES_S, {"has_audio": True}),
        ("sound.MOV", CONSTANT_RATE_TIMES_S, {"has_audio": True}),
        ("ten-bit.mp4", CONSTANT_RATE_TIMES_S, {"pixel_format": "yuv420p10le"}),
        ("h264.avi", CONSTANT_RATE_TIMES_S, {}),
        ("mpeg4.avi", CONSTANT_RATE_TIMES_S, {"codec": "mpeg4"}),
        ("mpeg2.mpg", CONSTANT_RATE_TIMES_S, {"codec": "mpeg2video"}),
    ],
)
def test_decode_matches_full_decode(tmp_path, name, times_s, options):
    path = write_video(tmp_path / name, times_s, **options)
    expected = decode_reference_frames(path, times_s, int(times_s[-1] - times_s[0]))
    assert np.array_equal(list(decode_frames_at_1fps(path)), expected)
    assert np.array_equal(list(decode_frames_at_1fps(path, thread_count=3)), expected)
    source = FileFrameSource(path, every_frame=True)
    assert np.array_equal(
        [frame for item in source for frame in item.frames_by_second.values()], expected
    )


def cache_dataset_frames(root, cache_directory, size=(32, 32)):
    surgeries = read_surgery_dataset(Request(root, True, cache_directory)).surgeries
    return cache_frames(list(surgeries.values()), cache_directory, list(size), crop=False)


def test_frame_cache_invalidates_only_changed_or_corrupt_entries(tmp_path):
    video, cache_directory = (
        write_video(tmp_path / "data" / "a.mp4", CONSTANT_RATE_TIMES_S),
        tmp_path / "cache",
    )
    original_store = cache_dataset_frames(video.parent, cache_directory)["a"].blob_store
    original_mtime_ns = original_store.path.stat().st_mtime_ns
    assert (
        cache_dataset_frames(video.parent, cache_directory)["a"].blob_store.path.stat().st_mtime_ns
        == original_mtime_ns
    )
    assert cache_dataset_frames(video.parent, cache_directory, (32, 48))["a"][0].shape == (
        32,
        48,
        3,
    )
    assert (
        cache_dataset_frames(shutil.copytree(video.parent, tmp_path / "copy"), cache_directory)[
            "a"
        ].blob_store.digest
        == original_store.digest
    )
    original_store.path.write_bytes(b"damaged")
    assert (
        cache_dataset_frames(video.parent, cache_directory)["a"].blob_store.digest
        == original_store.digest
    )
    original_stat = video.stat()
    os.utime(
        write_video(video, CONSTANT_RATE_TIMES_S, seed=1),
        ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns),
    )
    assert (
        cache_dataset_frames(video.parent, cache_directory)["a"].blob_store.digest
        != original_store.digest
    )


def test_cases_table_trims_and_concatenates_videos(tmp_path):
    root = tmp_path / "data"
    segment_paths = [
        write_video(root / f"part{number}.mp4", CONSTANT_RATE_TIMES_S, seed=number)
        for number in (1, 2)
    ]
    write_video(root / "whole.mp4", CONSTANT_RATE_TIMES_S, seed=3)
    write_text_file(root / "cases.csv", "video,file,start_s,end_s\nop,part1.mp4,2,5\nop,part2,,2\n")
    frames_by_surgery = cache_dataset_frames(root, tmp_path / "cache")
    expected = (
        decode_reference_frames(segment_paths[0])[2:]
        + decode_reference_frames(segment_paths[1])[:2]
    )
    assert {name: len(frames) for name, frames in frames_by_surgery.items()} == {
        "op": 5,
        "whole": 5,
    }
    assert [frames_by_surgery["op"].blob_store[index] for index in range(5)] == [
        resize_and_encode_frame(frame, [32, 32]) for frame in expected
    ]


def test_decode_accepts_non_utf8_metadata(tmp_path):
    utf8_path = write_video(tmp_path / "clean.avi", CONSTANT_RATE_TIMES_S, codec="mpeg4")
    assert b"Lavf" in utf8_path.read_bytes()
    latin1_path = tmp_path / "latin1.avi"
    latin1_path.write_bytes(utf8_path.read_bytes().replace(b"Lavf", "Opér".encode("latin-1")))
    assert np.array_equal(
        list(decode_frames_at_1fps(latin1_path)), decode_reference_frames(utf8_path)
    )
