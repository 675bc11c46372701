import shutil

import numpy as np
import pytest

from helpers import inspect_dataset, write_text_file
from lapsight.core.errors import UserError
from lapsight.sources import ReaderOptions
from lapsight.sources.prepared.base import SplitOptions
from lapsight.sources.prepared.presence import read_labelled_frames

CLEAN_TABLE = "video,second,smoke,blood\na,0,0,1\na,2,1,\nb,1,0.34,0.5\n"


def read_labels(root, targets=(), inputs="phases", **options):
    return read_labelled_frames(
        root, inputs, (32, 32), True, ReaderOptions(**options), "table", targets
    )


@pytest.mark.parametrize(
    "table",
    [
        CLEAN_TABLE,
        "\ufeffVideo;Seconds;smoke;blood\r\nb;1;0,333;0,500\r\na;2;1,0;\r\n\r\na;0;0;1\r\n",
        "Export\ncase\tsecond\tsmoke\tblood\na\t0\tFALSE\tyes\nA \t2\tTrue\tNA\nb\t1\tno\t1\n",
    ],
    ids=["clean", "spreadsheet", "words"],
)
def test_table_variants_give_same_labels(tmp_path, table):
    labels = read_labels(write_text_file(tmp_path / "labels.csv", table).parent).frame_labels
    assert labels.columns == ("smoke", "blood")
    np.testing.assert_equal(labels.values["a"], [[0, 1], [np.nan, np.nan], [1, np.nan]])
    np.testing.assert_equal(labels.values["b"], [[np.nan, np.nan], [0, 1]])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("a,1,2,0", "line 5: smoke '2' is not 0, 1, a fraction"),
        ("a,1,0,-1", "line 5: blood '-1' is not 0, 1"),
        ("a,1,maybe,0", "list the labels in data.targets"),
        ("a,2,1,0", "line 5: second=2 is repeated"),
        ("a,1.5,1,0", "is not a whole number"),
        (",1,1,0", "line 5: 'video' is empty"),
        ("../a,1,1,0", "not a valid file name"),
    ],
)
def test_invalid_row_is_rejected(tmp_path, row, message):
    write_text_file(tmp_path / "labels.csv", f"{CLEAN_TABLE}{row}\n")
    with pytest.raises(UserError, match=message):
        read_labels(tmp_path)


def test_targets_select_columns_and_ignore_text(tmp_path):
    write_text_file(tmp_path / "labels.csv", "video,second,note,Smoke,blood\na,0,blurred,1,0\n")
    assert read_labels(tmp_path, ["blood", "smoke"]).label_names == ["blood", "Smoke"]
    with pytest.raises(UserError, match=r"data.targets: .* has no label 'blod'. Did you mean"):
        read_labels(tmp_path, ["blod"])


def test_split_column_of_video_table_is_own_split(tmp_path):
    table = "video id,second,subset,-x\na,0,train,1\nb,0,val,0\nc,0,test,1\nc,1,test,0\n"
    data = read_labels(write_text_file(tmp_path / "labels.csv", table).parent)
    assert data.official_splits == [{"a": "train", "b": "val", "c": "test"}]
    description = inspect_dataset(tmp_path)["established"]["Labels"]
    assert description == "-x (2 of 4 positive)"


def test_feature_file_gives_duration_of_sparse_labels(tmp_path):
    write_text_file(tmp_path / "features/readme.txt", "")
    np.save(tmp_path / "features/a.npy", np.ones((60, 2), np.float32))
    write_text_file(tmp_path / "labels.csv", "video,second,smoke\na,0,1\na,10,0\n")
    assert read_labels(tmp_path, inputs="features").get_durations_s(["a"]) == [60]


def test_reserved_label_name_is_rejected(tmp_path):
    write_text_file(tmp_path / "labels.csv", "video,second,Phase\na,0,1\n")
    with pytest.raises(UserError, match="'Phase' is reserved"):
        read_labels(tmp_path)


def test_missing_table_names_its_columns(videos):
    with pytest.raises(UserError, match="video,second for videos/"):
        read_labels(videos)


def test_rows_of_unknown_video_are_reported(videos, tmp_path, caplog):
    (tmp_path / "videos").mkdir()
    shutil.copy(videos / "videos/video01.mp4", tmp_path / "videos")
    write_text_file(tmp_path / "labels.csv", "video,second,smoke\nvideo01.mp4,3,1\nvidoe01,4,1\n")
    assert np.nansum(read_labels(tmp_path, inputs="video").get_row_labels("video01")) == 1
    assert "the data has no vidoe01" in caplog.text


@pytest.fixture
def image_root(labelled_images, tmp_path):
    return shutil.copytree(labelled_images, tmp_path / "data")


def test_images_are_grouped_by_surgery_with_own_split(labelled_images):
    data = read_labels(labelled_images, inputs="video")
    assert data.dataset.surgeries["s1"].image_names == ("s1_0", "s1_1", "s1_2", "s1_3")
    assert data.label_names == ["red", "green"]
    assert data.choose_folds(SplitOptions())[0].test == ("s6", "s7")
    assert inspect_dataset(labelled_images)["format"] == "frame-labels"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("absent,s0,train,1,0", "no image 'absent'"),
        ("s0_0.png,s0,train,1,0", "frame 's0_0' has two rows"),
    ],
)
def test_invalid_image_row_is_rejected(image_root, row, message):
    with (image_root / "labels.csv").open("a") as file:
        file.write(row)
    with pytest.raises(UserError, match=message):
        read_labels(image_root, inputs="video")


def test_images_copied_into_test_surgery_are_rejected(image_root):
    for index in range(4):
        shutil.copy(image_root / f"images/s0_{index}.png", image_root / f"images/s7_{index}.png")
    with pytest.raises(UserError, match="held-out data would leak"):
        read_labels(image_root, inputs="video").choose_folds(SplitOptions())
