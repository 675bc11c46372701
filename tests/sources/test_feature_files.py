"""User-supplied feature files: supported formats and validation errors."""

import shutil

import h5py
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from helpers import write_text_file
from lapsight.core.errors import UserError
from lapsight.sources.prepared.base import ReaderOptions
from lapsight.sources.prepared.surgeries import PreparedSurgeries

ROWS = np.arange(60, dtype=np.float32).reshape(20, 3)


@pytest.fixture
def features_directory(tmp_path):
    """Two surgeries of 20 s, of which only `b` has a feature file."""
    write_text_file(
        tmp_path / "data/phases.csv", "video,start_s,end_s,phase\na,0,20,open\nb,0,20,open\n"
    )
    (tmp_path / "data/features").mkdir()
    np.save(tmp_path / "data/features/b.npy", ROWS + 1)
    return tmp_path / "data/features"


def prepare_surgeries(features_directory):
    return PreparedSurgeries(
        features_directory.parent,
        "features",
        options=ReaderOptions(cache=features_directory.parents[1] / "cache"),
    )


def save_h5(path, **arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, compression="gzip")


TENSOR = torch.from_numpy(ROWS)
SAVERS = {
    "a.npy": lambda path: np.save(path, np.asfortranarray(ROWS)),
    "A.npy": lambda path: np.save(path, ROWS.astype(">f8")),
    "a.safetensors": lambda path: save_file({"x": TENSOR.bfloat16()}, path),
    "a.pt": lambda path: torch.save(TENSOR.half().requires_grad_(), path),
    "a.pth": lambda path: torch.save({"features": TENSOR, "labels": torch.ones(20)}, path),
    "a.h5": lambda path: save_h5(path, anything=ROWS.astype(np.uint8)),
}


@pytest.mark.parametrize("name", SAVERS)
def test_features_match_across_formats(features_directory, name):
    np.save(features_directory / "a.npy", ROWS)
    expected = prepare_surgeries(features_directory).features["a"]
    assert expected.path == features_directory / "a.npy"
    (features_directory / "a.npy").unlink()
    SAVERS[name](features_directory / name)
    actual = prepare_surgeries(features_directory).features["a"]
    assert actual.digest == expected.digest
    np.testing.assert_array_equal(np.load(actual.path), ROWS, strict=True)


@pytest.mark.parametrize(("row_count", "expected_last_value"), [(18, 17), (22, 19)])
def test_features_align_to_duration_within_tolerance(
    features_directory, row_count, expected_last_value
):
    np.save(
        features_directory / "a.npy", np.arange(row_count, dtype=np.float32)[:, None].repeat(3, 1)
    )
    assert np.load(prepare_surgeries(features_directory).features["a"].path)[:, 0].tolist()[
        -1:
    ] == [expected_last_value]
    assert len(np.load(prepare_surgeries(features_directory).features["a"].path)) == 20


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (ROWS.repeat(25, 0), "has 500 rows, but its labels last 20 s"),
        (ROWS.T, r"is transposed, as \[3, 20\]"),
        (np.where(ROWS == 22, np.nan, ROWS), "NaN or infinite values, first in row 7"),
        (ROWS[:, :2], "has a width of [23], expected [23]"),
        (ROWS[:, 0], r"has the shape \[20\]"),
        (ROWS.astype(str), "Save real numbers"),
        (ROWS.astype(object), "cannot be loaded safely"),
    ],
)
def test_features_reject_invalid_array(features_directory, array, message):
    np.save(features_directory / "a.npy", array)
    with pytest.raises(UserError, match=message):
        prepare_surgeries(features_directory).surgery_summaries  # noqa: B018


def test_features_report_missing_and_unlabeled_files(features_directory):
    shutil.copy(features_directory / "b.npy", features_directory / "c.npy")
    with pytest.raises(
        UserError, match=r"(?s)has no labels.*has no file for a|no file for a.*no labels"
    ):
        prepare_surgeries(features_directory).surgery_summaries  # noqa: B018


def test_features_reject_file_with_several_arrays(features_directory):
    save_h5(features_directory / "a.h5", rgb=ROWS, flow=ROWS)
    with pytest.raises(UserError, match="holds the arrays flow, rgb"):
        prepare_surgeries(features_directory).surgery_summaries  # noqa: B018
