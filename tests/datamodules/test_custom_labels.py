import numpy as np
import pytest

from helpers import write_text_file
from lapsight.core.errors import UserError
from lapsight.core.records import Fold
from lapsight.datamodules import AnatomyDataModule, FrameDataModule, SequenceDataModule
from lapsight.sources import PreparedSurgeries

SIZE = (32, 32)
VIDEO_LABELS = {f"video{number:02}": number for number in range(1, 12)}


def build_second_labels(root):
    surgeries = PreparedSurgeries(root, "phases").dataset.surgeries
    return {name: 10.0 * np.arange(surgery.duration_s) for name, surgery in surgeries.items()}


def test_frame_batches_carry_labels_names_and_seconds(videos):
    labels = {"frame_labels": build_second_labels(videos), "video_labels": VIDEO_LABELS}
    batch = next(iter(FrameDataModule(videos, SIZE, every_s=3, **labels).train_dataloader()))
    assert batch.frame_labels.tolist() == (10 * batch.second).tolist()
    assert batch.video_labels.tolist() == [VIDEO_LABELS[name] for name in batch.surgery_names]


def test_sequence_batches_carry_labels_of_selected_seconds(timelines):
    data = SequenceDataModule(timelines, frame_labels=build_second_labels(timelines), steps=20)
    batch = next(iter(data.train_dataloader()))
    assert batch.frame_labels.tolist() == (10 * batch.second.clamp(min=0)).tolist()
    assert batch.duration_s.tolist() == data.data.get_durations_s(batch.surgery_names)


def test_mask_batches_carry_labels_and_surgeries(masks):
    labels = {"frame_labels": {str(n): n for n in range(21)}}
    labels["video_labels"] = {f"s{n}": [n, -n] for n in range(7)}
    batch = next(iter(AnatomyDataModule(masks, SIZE, **labels).test_dataloader()))
    assert batch.frame_labels.tolist() == [int(name) for name in batch.names]
    assert batch.surgery_names == [f"s{int(name) // 3}" for name in batch.names]
    assert batch.video_labels[:, 0].tolist() == [int(name) // 3 for name in batch.names]


def test_training_takes_only_labeled_seconds_of_table(videos, tmp_path):
    rows = "".join(f"{name}.mp4;4;0,5;\n{name};7;1;2\n" for name in VIDEO_LABELS)
    table = write_text_file(tmp_path / "a.csv", f"\ufeffVideo;Second;smoke;blood\r\n{rows}")
    data = FrameDataModule(videos, SIZE, frame_labels=table)
    (batch,) = data.train_dataloader()
    assert data.data.frame_labels.columns == ("smoke", "blood")
    assert set(batch.second.tolist()) == {4, 7}
    expected = np.where(batch.second[:, None] == 4, [0.5, np.nan], [1, 2])
    np.testing.assert_array_equal(batch.frame_labels, expected)


@pytest.mark.parametrize(
    ("parameter", "header", "extra_row", "message"),
    [
        ("video_labels", "video,score", "op1,2", "second row of 'op1'"),
        ("video_labels", "video,score", "op13,good", "good"),
        ("video_labels", "video,second", "", "has the column 'second'"),
        ("frame_labels", "video,second", "", "no label column"),
    ],
)
def test_invalid_table_is_rejected(timelines, tmp_path, parameter, header, extra_row, message):
    rows = "".join(f"op{number},1\n" for number in range(1, 13))
    table = write_text_file(tmp_path / "a.csv", f"{header}\n{rows}{extra_row}")
    with pytest.raises(UserError, match=message):
        PreparedSurgeries(timelines, "phases").add_labels(**{parameter: table})


@pytest.mark.parametrize("second", [3, -1, 10_000])
def test_repeated_or_impossible_second_is_rejected(timelines, tmp_path, second):
    rows = "".join(f"op{number},3,1\n" for number in range(1, 13))
    table = write_text_file(tmp_path / "a.csv", f"video,second,smoke\n{rows}op2,{second},0")
    with pytest.raises(UserError, match=f"second={second} is repeated, or is outside"):
        PreparedSurgeries(timelines, "phases").add_labels(frame_labels=table)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"video_labels": {"op1": 1}}, "no labels for op"),
        ({"video_labels": {f"op{n}": "good" for n in range(1, 13)}}, "must be numbers"),
        ({"frame_labels": {f"op{n}": [1, 2] for n in range(1, 13)}}, "one row for each"),
    ],
)
def test_invalid_arrays_are_rejected(timelines, labels, message):
    with pytest.raises(UserError, match=message):
        PreparedSurgeries(timelines, "phases").add_labels(**labels)


def test_frames_are_decoded_by_prepare_data_and_not_by_constructor(videos, tmp_path):
    data = FrameDataModule(videos, SIZE, cache=tmp_path / "cache")
    assert not (tmp_path / "cache").exists()
    data.prepare_data()
    assert data.data.is_cached()


def test_training_skips_video_with_empty_label(videos):
    name = FrameDataModule(videos, SIZE).fold.train[0]
    data = FrameDataModule(videos, SIZE, video_labels=VIDEO_LABELS | {name: np.nan})
    sampled = {name for batch in data.train_dataloader() for name in batch.surgery_names}
    assert sampled == set(data.fold.train) - {name}


def test_fold_without_training_surgeries_has_no_manifest(videos):
    data = FrameDataModule(videos, SIZE, fold=Fold((), (), (), ("video01",)))
    assert data.build_manifest() is None
