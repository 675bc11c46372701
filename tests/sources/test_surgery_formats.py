"""Tests of surgery readers and splits."""

import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import (
    TINY_OVERRIDES,
    score_predictions,
    start_cli_process,
    train_recipe,
    wait_for_exit,
    write_image,
    write_text_file,
    write_video,
)
from lapsight.core.errors import UserError
from lapsight.sources.base import Request
from lapsight.sources.formats import read_surgery_dataset
from lapsight.sources.splits.files import read_split, write_split
from lapsight.sources.splits.folds import complete_fold, make_folds
from lapsight.sources.splits.genetic import BalancingOptions, balance_subsets, compute_objectives
from lapsight.sources.surgeries.cholec80 import PHASES

TIMELINE = [0, 0, 1, 1, 1, 3, 6]


def write_phase_file(root, frames, fps=25, name="video01"):
    lines = [f"{frame}\t{PHASES[TIMELINE[min(6, frame // fps)]]}\n" for frame in frames]
    return write_text_file(
        root / "phase_annotations" / f"{name}-phase.txt", "Frame\tPhase\n" + "".join(lines)
    )


@pytest.mark.parametrize("frames", [range(175), range(190), range(0, 175, 25), range(150, -1, -25)])
def test_cholec80_reads_labels_by_frame_number(tmp_path, frames):
    write_phase_file(tmp_path, frames)
    for junk_file in (".DS_Store", "._video01-phase.txt", "Thumbs.db", "__MACOSX/a-phase.txt"):
        write_text_file(tmp_path / "phase_annotations" / junk_file, "\0")
    assert read_surgery_dataset(Request(tmp_path)).surgeries["video01"].phases.tolist() == TIMELINE


@pytest.mark.parametrize(("label_fps", "video_fps"), [(60, 60), (25, 10)])
def test_cholec80_infers_label_fps(tmp_path, label_fps, video_fps):
    write_phase_file(tmp_path, range(7 * label_fps), label_fps)
    write_video(
        tmp_path / "videos/video01.MP4", np.arange(7 * video_fps) / video_fps, fps=video_fps
    )
    assert (
        read_surgery_dataset(Request(tmp_path, True)).surgeries["video01"].phases.tolist()
        == TIMELINE
    )


def test_cholec80_indexes_sparse_frames_that_sequence_training_rejects(tmp_path):
    root = tmp_path / "data"
    write_phase_file(root, range(175))
    for number in (1, 4):
        write_image(root / f"frames/video01/video01_{number:06}.PNG", np.zeros((8, 8, 3), np.uint8))
    assert list(read_surgery_dataset(Request(root, True)).surgeries["video01"].images) == [0, 3]
    with pytest.raises(UserError, match="video01 are sparse"):
        train_recipe("rsd-paper", root, tmp_path / "run", *TINY_OVERRIDES)


def test_timelines_rasterizes_spans(tmp_path):
    write_text_file(
        tmp_path / "phases.csv",
        "video,start_s,end_s,phase\na,4,6.9,Close\nA,0.5,2.5,open\nb,0,2,OPEN\n",
    )
    dataset = read_surgery_dataset(Request(tmp_path))
    assert dataset.phases == ("Close", "open")
    assert dataset.surgeries["a"].phases.tolist() == [-1, 1, 1, -1, 0, 0]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("a,0,5,x\na,4,9,y", "line 3: overlaps line 2"),
        ("a,5,2,x", "before start_s"),
        ("../a,0,2,x", "valid file name"),
    ],
)
def test_timelines_rejects_invalid_rows(tmp_path, lines, message):
    write_text_file(tmp_path / "phases.csv", f"video,start_s,end_s,phase\n{lines}")
    with pytest.raises(UserError, match=message):
        read_surgery_dataset(Request(tmp_path))


@pytest.mark.slow
def test_run_reports_all_data_errors_before_training(videos, tmp_path):
    root = shutil.copytree(videos, tmp_path / "data")
    video_directory, label_directory = root / "videos", root / "phase_annotations"
    video_bytes = write_video(
        tmp_path / "w.mp4", np.arange(500) / 25, movflags="faststart"
    ).read_bytes()
    (video_directory / "video01.mp4").write_bytes(video_bytes[: video_bytes.index(b"mdat") + 4])
    (video_directory / "video02.mp4").write_bytes(video_bytes[: len(video_bytes) * 3 // 4])
    (video_directory / "video03.mp4").write_bytes(
        (video_directory / "video03.mp4").read_bytes()[:5000]
    )
    write_phase_file(root, range(5000), name="video04")
    write_text_file(
        label_directory / "video05-phase.txt", "Frame\tPhase\n0\tPreparation\n25\tPreperation\n"
    )
    (video_directory / "video06.mp4").unlink()
    exit_status, output = wait_for_exit(
        start_cli_process("run", "rsd-paper", f"data.root={root}", f"run.dir={tmp_path / 'run'}")
    )
    assert (exit_status, "Traceback" in output, (tmp_path / "run").exists()) == (2, False, False)
    for name, expected_text in [
        ("video01.mp4", "no frames"),
        ("video02.mp4", "truncated"),
        ("video03.mp4", "truncated"),
        ("video04.mp4", "labels belong"),
        ("video05-phase.txt, line 3", "Did you mean Preparation"),
        ("video06", "no video"),
    ]:
        assert any(name in line and expected_text in line for line in output.splitlines()), (
            name,
            output,
        )


def test_reader_rejects_video_without_frames(real):
    with pytest.raises(UserError, match=r"no-frames.mp4: the video has no frames"):
        read_surgery_dataset(Request(real / "clips", True))


def test_reader_suggests_nested_dataset(videos, tmp_path):
    shutil.copytree(videos / "phase_annotations", tmp_path / "unpacked/phase_annotations")
    write_text_file(tmp_path / "papers/notes.md", "")
    with pytest.raises(UserError, match=rf"Did you mean {tmp_path / 'unpacked'}\?"):
        read_surgery_dataset(Request(tmp_path))


@pytest.mark.slow
def test_run_rejects_missing_root_before_importing_lightning(tmp_path):
    exit_status, output = wait_for_exit(
        start_cli_process("run", "rsd", f"data.root={tmp_path / 'no'}", PYTHONVERBOSE="1")
    )
    assert (exit_status, "no such directory" in output) == (2, True)
    assert "import 'lightning'" not in output


def test_reader_rejects_missing_root(tmp_path):
    with pytest.raises(UserError, match="nowhere: no such directory"):
        read_surgery_dataset(Request(tmp_path / "nowhere"))


def test_cholec80_reports_missing_directories(tmp_path):
    with pytest.raises(UserError, match=r"(?s)2 problems.*phase_annotations"):
        read_surgery_dataset(Request(tmp_path, True), "cholec80")


@settings(max_examples=12)
@given(
    st.lists(st.integers(1, 9000), min_size=6, max_size=60), st.integers(1, 5), st.integers(0, 9)
)
@pytest.mark.slow
def test_make_folds_partitions_surgeries(tmp_path_factory, durations, fold_count, seed):
    weights = {f"0{index}": duration for index, duration in enumerate(durations)}
    folds = make_folds(weights, fold_count, BalancingOptions(seed), trains_cnn_first=True)
    for fold in folds:
        assert all(fold.get_subsets().values())
        assert sorted(fold.train_and_val + fold.test) == sorted(weights)
    assert fold_count == 1 or sorted(name for fold in folds for name in fold.test) == sorted(
        weights
    )
    path = tmp_path_factory.mktemp("split") / "splits.csv"
    write_split(path, folds)
    assert (
        read_split(path, weights)
        == folds
        == make_folds(weights, fold_count, BalancingOptions(seed), True)
    )


def test_make_folds_matches_paper_subset_sizes():
    (fold,) = make_folds(
        {str(index): index + 1 for index in range(120)},
        1,
        BalancingOptions(),
        trains_cnn_first=True,
    )
    assert [len(names) for names in fold.get_subsets().values()] == [40, 40, 10, 30]


def test_balance_subsets_outperforms_random_splits():
    rng, sizes = np.random.default_rng(0), [27, 26, 7, 20]
    values, assignment = rng.lognormal(7.6, 0.4, 80), np.repeat(range(4), sizes)
    spread, diversity = compute_objectives(
        values, balance_subsets(values, sizes, BalancingOptions(weight_by_size=False)), False
    )
    random_objectives = np.array(
        [compute_objectives(values, rng.permutation(assignment), False) for _ in range(200)]
    )
    assert spread < random_objectives[:, 0].min()
    assert diversity > np.quantile(random_objectives[:, 1], 0.9)


def test_complete_fold_takes_validation_from_train(tmp_path):
    weights = {f"{index:02}": 100 + index for index in range(12)}
    path = write_text_file(
        tmp_path / "s.csv",
        "Video;Split\n"
        + "".join(f"{index};{'Train' if index < 9 else 'TEST'}\n" for index in range(12)),
    )
    fold = complete_fold(read_split(path, weights)[0], weights, BalancingOptions(), True, True)
    assert (fold.test, len(fold.val), len(fold.train_cnn)) == (("09", "10", "11"), 1, 4)


def test_read_split_rejects_unknown_and_overlapping_surgeries(tmp_path):
    weights = {f"{index:02}": 100 + index for index in range(12)}
    path = write_text_file(tmp_path / "s.csv", "video,split\n01,train\n01,test\n77,test\n")
    with pytest.raises(UserError, match=r"(?s)no '77'.*'01' is in both train"):
        read_split(path, weights)


def test_score_phases_reads_savetxt_output(tmp_path):
    label_file, frame_phase_pairs = (
        write_phase_file(tmp_path, range(175)),
        np.c_[np.arange(7) * 25, TIMELINE],
    )
    for name, array in (
        ("floats", frame_phase_pairs),
        ("seconds", frame_phase_pairs // [25, 1]),
        ("ids", TIMELINE),
    ):
        (tmp_path / name).mkdir()
        np.savetxt(tmp_path / name / "video01_pred.txt", array)
        assert score_predictions("phases", label_file, tmp_path / name)["accuracy"] == 1
    np.savetxt(tmp_path / "ids/video01_pred.txt", frame_phase_pairs[1:])
    with pytest.raises(UserError, match="start after the first second"):
        score_predictions("phases", label_file, tmp_path / "ids")
