import pytest

from helpers import inspect_dataset, read_csv_rows, run_cli, train_recipe, write_text_file
from lapsight.core.errors import UserError
from lapsight.datamodules import SequenceDataModule
from lapsight.sources import PreparedImages
from lapsight.sources.surgeries.public_datasets import _CHOLECT50_VIDEOS

TEST_20 = [7, 8, 11, 14, 19, 23, 26, 27, 28, 30, 33, 35, 40, 54, 57, 59, 63, 65, 67, 68]


def write_cholec80_labels(root, numbers):
    for number in numbers:
        phases = ["Preparation"] * 5 + ["ClippingCutting"] * number
        rows = "".join(f"{25 * second}\t{phase}\n" for second, phase in enumerate(phases))
        write_text_file(
            root / f"phase_annotations/video{number:02}-phase.txt", f"Frame\tPhase\n{rows}"
        )
    return root


@pytest.fixture(scope="module")
def cholec80(tmp_path_factory):
    return write_cholec80_labels(tmp_path_factory.mktemp("cholec80"), range(1, 81))


def get_numbers(names):
    return [int(name[-2:]) for name in names]


@pytest.mark.parametrize(
    ("name", "val", "test"),
    [
        ("40-40", None, range(41, 81)),
        ("32-8-40", range(33, 41), range(41, 81)),
        ("40-8-32", range(41, 49), range(49, 81)),
        ("60-20", None, TEST_20),
    ],
)
def test_cholec80_split_has_published_subsets(cholec80, name, val, test):
    fold = SequenceDataModule(cholec80, split_name=name).fold
    assert get_numbers(fold.test) == list(test)
    assert len(fold.train_and_val) == 80 - len(test)
    assert fold.val_borrowed if val is None else get_numbers(fold.val) == list(val)


def test_run_and_evaluation_use_named_split(cholec80, tmp_path):
    run = train_recipe("rsd-baselines", cholec80, tmp_path / "run", "split.name=60-20")
    test_only = write_cholec80_labels(tmp_path / "test-only", [*TEST_20, 1])
    settings = [f"data.root={test_only}", "split.name=60-20", f"run.dir={tmp_path / 'again'}"]
    run_cli("evaluate", run, *settings)
    for directory in (run, tmp_path / "again"):
        rows = read_csv_rows(directory / "splits.csv")
        assert get_numbers(row["case"] for row in rows if row["split"] == "test") == TEST_20


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["split.name=40-4"], "no such split. Did you mean 40-40"),
        (["split.name=40-40"], "the data lacks video12, video13"),
        (["split.name=40-40", "split.file=a.csv"], "split.file is set too"),
    ],
)
def test_unusable_split_name_is_rejected(videos, tmp_path, settings, message):
    with pytest.raises(UserError, match=message.replace("40-40", "'?40-40")):
        train_recipe("rsd-baselines", videos, tmp_path, *settings)


def test_inspect_lists_splits_and_missing_surgeries(videos):
    description = inspect_dataset(videos)["established"]["Values of split.name"]
    assert "32-8-40 (32 train, 8 val, 40 test; 69 missing)" in description


def test_own_split_is_named_official(masks):
    assert PreparedImages(masks).named_splits["official"]["s3"] == "val"


def test_cholect50_has_50_videos():
    assert len(_CHOLECT50_VIDEOS) == 50
