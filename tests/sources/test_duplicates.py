"""The duplicate detector matches copies of a surgery, and no distinct surgeries."""

import av
import numpy as np
import pytest
from PIL import Image, ImageDraw

from helpers import read_csv_rows, reencode_video
from lapsight.core.records import find_phase_boundaries_s
from lapsight.experiments.config.yaml_io import parse_overrides
from lapsight.experiments.loading import load_config
from lapsight.experiments.planning import prepare_run
from lapsight.sources.base import Request
from lapsight.sources.cache.frames import cache_subsecond_thumbnails
from lapsight.sources.deduplication import duplicates, image_matching
from lapsight.sources.deduplication.duplicates import DuplicateOverrides, find_duplicates
from lapsight.sources.deduplication.fingerprint import SurgeryFingerprint
from lapsight.sources.formats import read_surgery_dataset
from lapsight.sources.io.images import decode_jpeg, encode_jpeg, read_rgb, resize_frame
from lapsight.sources.io.perceptual_hash import compute_thumbnail, encode_thumbnails
from lapsight.sources.prepared.surgeries import PreparedSurgeries
from lapsight.sources.video.decoding import decode_frames_at_1fps


def find_pairs(*fingerprints):
    return {(first.name, second.name) for first, second, _ in find_duplicates(fingerprints)}


def fingerprint_frames(name, frames, **fields):
    return SurgeryFingerprint(
        name, thumbnails=encode_thumbnails([compute_thumbnail(frame) for frame in frames]), **fields
    )


@pytest.mark.parametrize(
    ("first", "second", "is_duplicate"),
    [
        ("video01", "Video 1", True),
        ("video01", "video01-phase - Copy (2)", True),
        ("op", "op copy", True),
        ("07", "7", True),
        ("op1_part1", "op1_part2", True),
        ("clip1", "clip2", False),
        ("op1", "op10", False),
        ("1_11", "11_1", False),
        ("op1", "new1", False),
    ],
)
def test_id_matching_normalizes_names(first, second, is_duplicate):
    assert bool(find_pairs(SurgeryFingerprint(first), SurgeryFingerprint(second))) == is_duplicate


def test_id_matching_separates_synthetic_and_real_surgeries():
    assert not find_pairs(
        SurgeryFingerprint("video01"), SurgeryFingerprint("video01", generated=True)
    )


@pytest.mark.parametrize(
    ("changes", "is_duplicate"),
    [
        ([0, 200, 1100, 1270, 2050, 2141], True),
        ([0, 160, 1060, 1230, 2010, 2060], True),
        ([0, 500, 671, 1450, 1540], True),
        ([0, 200, 1100, 1290, 2050, 2140], False),
        ([0, 200, 1100], False),
    ],
)
def test_timeline_matching_accepts_extended_or_trimmed_copy(changes, is_duplicate):
    original = SurgeryFingerprint("a", changes_s=[0, 200, 1100, 1270, 2050, 2140])
    assert bool(find_pairs(original, SurgeryFingerprint("b", changes_s=changes))) == is_duplicate


def test_timeline_matching_ignores_round_durations():
    assert not find_pairs(
        *(SurgeryFingerprint(name, changes_s=[0, 300, 900, 1500, 1800]) for name in "ab")
    )


def test_timeline_matching_finds_only_copies_in_real_data(real):
    originals, copies = [], []
    for dataset_name in ("cholec80", "cataract101"):
        for name, surgery in read_surgery_dataset(Request(real / dataset_name)).surgeries.items():
            originals.append(
                SurgeryFingerprint(name, changes_s=find_phase_boundaries_s(surgery.phases))
            )
            longer = np.append(surgery.phases, surgery.phases[-1])
            copies.append(
                SurgeryFingerprint(f"other {name}", changes_s=find_phase_boundaries_s(longer))
            )
    assert find_pairs(*originals) == set()
    pairs = {(copy.name, original.name) for copy, original, _ in find_duplicates(copies, originals)}
    assert pairs == {(f"other {original.name}", original.name) for original in originals}


@pytest.mark.slow
def test_video_matching_finds_only_copies_in_real_data(real, tmp_path):
    """The copies start 3.5 s in, so none of their seconds shows a frame of the original's."""
    clips = sorted(real.glob("clips/clip*.mp4"))
    copies = [reencode_video(clip, tmp_path / f"again-{clip.name}", 87) for clip in clips]
    videos = [*real.glob("cholec80-whole/videos/*"), *clips, *copies]
    fingerprints = [fingerprint_frames(path.stem, decode_frames_at_1fps(path)) for path in videos]
    for name, surgery in read_surgery_dataset(
        Request(real / "cholec80-frames", True)
    ).surgeries.items():
        seconds = sorted(surgery.images)
        frames = [read_rgb(surgery.images[second]) for second in seconds]
        fingerprints.append(fingerprint_frames(name, frames, seconds=seconds))
    assert find_pairs(*fingerprints) == {(f"again-{clip.stem}", clip.stem) for clip in clips}


@pytest.mark.slow
def test_still_matching_finds_only_downscaled_copy_in_real_data(real, tmp_path):
    settings = [f"data.root={real / 'endoscapes'}", "data.size=[64,96]"]
    summaries = prepare_run(
        load_config("anatomy", parse_overrides(settings))
    ).task.data.surgery_summaries
    row = read_csv_rows(real / "endoscapes/frames.csv")[3]
    small = resize_frame(read_rgb(real / f"endoscapes/images/{row['frame']}.jpg"), [240, 427])
    Image.fromarray(small).save(tmp_path / "copy.jpg", quality=50)
    copy = fingerprint_frames("copy", [read_rgb(tmp_path / "copy.jpg")], stills=True)
    assert find_pairs(*(summary.surgery_fingerprint for summary in summaries.values()), copy) == {
        ("copy", row["surgery"])
    }


def test_image_matching_ignores_title_cards_and_black_frames():
    rng = np.random.default_rng(0)
    card, black = rng.integers(256, size=(8, 8, 3), dtype=np.uint8), np.zeros((8, 8, 3), np.uint8)

    def generate_video(count):
        return (
            [card] * 5
            + [black] * 30
            + list(rng.integers(256, size=(count, 8, 8, 3), dtype=np.uint8))
        )

    assert not find_pairs(*(fingerprint_frames(name, generate_video(40)) for name in "ab"))
    stills = [fingerprint_frames(name, generate_video(3), stills=True) for name in "abcd"]
    assert not find_pairs(*stills)


def generate_frames(seed, count):
    return list(np.random.default_rng(seed).integers(256, size=(count, 8, 8, 3), dtype=np.uint8))


def generate_fixed_camera_frames(seed, count, is_smooth=False):
    """Two instruments over a constant background, which jump or drift from frame to frame."""
    rng = np.random.default_rng(seed)
    background = Image.fromarray(generate_frames(99, 1)[0]).resize((320, 180))
    steps = rng.normal(0, 1, (count, 2, 2))
    offsets = 40 * np.sin(steps.cumsum(0) / 5) if is_smooth else 30 * steps
    frames = []
    for tips in offsets + np.array([160, 90]):
        image = background.copy()
        for x, tip in zip((60, 260), tips, strict=True):
            ImageDraw.Draw(image).line([(x, 180), tuple(tip)], (110, 110, 115), 5)
        frames.append(np.asarray(image))
    return frames


@pytest.mark.parametrize("is_smooth", [False, True])
def test_video_matching_finds_only_copy_with_fixed_camera(is_smooth):
    recordings = [generate_fixed_camera_frames(seed, 90, is_smooth) for seed in range(12)]
    videos = [fingerprint_frames(f"take{index}", frames) for index, frames in enumerate(recordings)]
    copy = fingerprint_frames(
        "copy", [decode_jpeg(encode_jpeg(frame)) for frame in recordings[3][20:]]
    )
    assert find_pairs(*videos, copy) == {("copy", "take3")}


@pytest.mark.parametrize("surgery_count", [3, 8])
def test_still_matching_ignores_fixed_camera_background(surgery_count):
    recordings = [generate_fixed_camera_frames(seed, 15) for seed in range(surgery_count)]
    assert not find_pairs(
        *(
            fingerprint_frames(f"t{index}", frames, stills=True)
            for index, frames in enumerate(recordings)
        )
    )


@pytest.mark.parametrize("surgery_count", [2, 6])
@pytest.mark.parametrize("is_animated", [False, True])
def test_video_matching_ignores_shared_title_card(surgery_count, is_animated):
    card = generate_frames(99, 10) if is_animated else generate_frames(99, 1) * 60
    videos = [card + generate_frames(seed, 30) for seed in range(surgery_count)]
    assert not find_pairs(
        *(fingerprint_frames(f"op{index}", frames) for index, frames in enumerate(videos))
    )


def test_video_matching_ignores_long_common_animation():
    videos = [generate_frames(99, 30) + generate_frames(seed, 20) for seed in range(5)]
    assert not find_pairs(
        *(fingerprint_frames(f"op{index}", frames) for index, frames in enumerate(videos))
    )


@pytest.mark.parametrize("stills", [False, True])
def test_image_matching_pairs_all_copies_of_one_surgery(stills):
    copies = [fingerprint_frames(name, generate_frames(0, 20), stills=stills) for name in "abcde"]
    assert len(find_pairs(*copies)) == 10


@pytest.mark.slow
def test_still_matching_finds_source_of_subsecond_frames(real, tmp_path):
    clips = sorted(real.glob("clips/clip*.mp4"))
    copies = [reencode_video(clip, tmp_path / clip.name, 0) for clip in clips]
    thumbnails = cache_subsecond_thumbnails(copies, tmp_path / "cache")
    recordings = [
        fingerprint_frames(
            path.stem, decode_frames_at_1fps(path), subsecond_thumbnails=thumbnails[path]
        )
        for path in copies
    ]
    for clip in clips:
        with av.open(clip) as container:
            frames = [
                frame.to_ndarray(format="rgb24")
                for frame in list(container.decode(video=0))[12::75]
            ]
        for frame in frames:
            still = fingerprint_frames("still", [frame], stills=True)
            assert find_pairs(*recordings, still) == {("still", clip.stem)}


@pytest.mark.parametrize("unit_s", [60, 300])
@pytest.mark.parametrize("gap_s", [0, 1])
def test_timeline_matching_ignores_coarse_real_timelines(real, tmp_path, unit_s, gap_s):
    lines = ["video,start_s,end_s,phase"]
    for dataset_name in ("cholec80", "cataract101"):
        for name, surgery in read_surgery_dataset(Request(real / dataset_name)).surgeries.items():
            boundaries_s = (
                np.unique(np.ceil(np.divide(find_phase_boundaries_s(surgery.phases), unit_s)))
                * unit_s
            )
            for index in range(len(boundaries_s) - 1):
                lines.append(
                    f"{name},{boundaries_s[index]},{boundaries_s[index + 1] - gap_s},p{index}"
                )
    (tmp_path / "phases.csv").write_text("\n".join(lines))
    assert not PreparedSurgeries(tmp_path, "phases").find_duplicates(None, DuplicateOverrides())


@pytest.mark.parametrize("is_format_2", [False, True])
def test_timeline_matching_accepts_inclusive_end_times(is_format_2):
    starts_s = [0, 200, 1100, 1270, 2050, 2140]
    with_gaps_s = [0, 199, 200, 1099, 1100, 1269, 1270, 2049, 2050, 2139]
    copy = SurgeryFingerprint(
        "b", changes_s=with_gaps_s, phase_starts_s=() if is_format_2 else starts_s
    )
    assert find_pairs(SurgeryFingerprint("a", changes_s=starts_s), copy) == {("b", "a")}


def test_video_matching_verifies_only_index_candidates(monkeypatch):
    calls = []
    verify = image_matching._compute_matched_fraction
    monkeypatch.setattr(
        image_matching,
        "_compute_matched_fraction",
        lambda *args: calls.append(args) or verify(*args),
    )
    videos = [fingerprint_frames(f"op{seed}", generate_frames(seed, 20)) for seed in range(200)]
    copy = fingerprint_frames("copy", generate_frames(7, 20)[5:])
    assert find_pairs(*videos, copy) == {("copy", "op7")}
    assert len(calls) == 2


def test_duplicate_cache_is_reused_until_fingerprint_changes(monkeypatch, tmp_path):
    videos = [fingerprint_frames(name, generate_frames(0, 20)) for name in "ab"]
    expected = find_duplicates(videos, cache=tmp_path)
    monkeypatch.setattr(duplicates, "match_videos", lambda fingerprints: set())
    assert find_duplicates(videos, cache=tmp_path) == expected != []
    videos[1] = fingerprint_frames("b", generate_frames(0, 19))
    assert find_duplicates(videos, cache=tmp_path) == []


def test_overrides_exempt_only_named_pair_even_if_anonymized():
    first, second, third = (SurgeryFingerprint(name, picture_hashes=["x"]) for name in "abc")
    overrides = DuplicateOverrides(distinct_surgeries=[["a", "b"]])
    for stored in (first, first.to_anonymous()):
        matches = find_duplicates([second, third], [stored], overrides)
        assert [match.first.name for match in matches] == ["c"]


def test_timeline_matching_finds_exact_copy_among_many_short_surgeries():
    durations_s = np.random.default_rng(0).integers(40, 80, (1000, 4))
    others = [
        SurgeryFingerprint(f"op{index}", changes_s=[0, *row.cumsum().tolist()])
        for index, row in enumerate(durations_s)
    ]
    (match,) = find_duplicates([SurgeryFingerprint("copy", changes_s=others[7].changes_s)], others)
    assert match.second.name == "op7"
