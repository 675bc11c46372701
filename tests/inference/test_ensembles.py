"""`--fold all` and `split.train_on_all`, for every task."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from conftest import SMALL_STAGES

from helpers import (
    TINY_OVERRIDES,
    assert_same_rows,
    read_csv_rows,
    read_metrics,
    run_cli,
    train_recipe,
    write_text_file,
)
from lapsight.core.errors import UserError
from lapsight.core.manifest import Manifest, SavedModel, TrainingStatistics
from lapsight.inference import RowPredictor, load
from lapsight.inference.ensembles import RowEnsemble, combine_columns, combine_models, split_rows
from lapsight.processing.mask_postprocessing import MaskPostprocessor
from lapsight.sources.deduplication.provenance import read_weights_provenance
from lapsight.sources.io.images import read_rgb

ANATOMY = ["data.classes=[liver,tool]", "seg.lr=1e-2", "seg.batch_size=2"]
RECIPE_SETTINGS = {
    "rsd": SMALL_STAGES["rsd"],
    "phase": ["phase.hidden=8", "phase.members=2"],
    "tools": [],
    "anticipation": SMALL_STAGES["anticipation"],
}


def write_two_folds(path, names):
    """Write folds whose members have seen different surgeries, and that omit the rest."""
    test, val, *train = names
    rows = [(0, test, "test"), (0, val, "val"), (1, train[0], "test"), (1, test, "val")]
    rows += [(fold, name, "train") for fold in (0, 1) for name in train[fold:]]
    lines = ["fold,surgery,split", *(",".join(map(str, row)) for row in rows)]
    return f"split.file={write_text_file(path, '\n'.join(lines))}"


def write_test_split(path, name):
    return f"split.file={write_text_file(path, f'surgery,split\n{name},test')}"


def build_member(classes, inputs="phases", **fields):
    return SavedModel(Manifest("duration", classes, inputs, [8, 8], **fields))


def test_members_are_aligned_by_class_name():
    model = combine_models([build_member(list(order)) for order in ("abc", "bca", "cab")])
    rows = split_rows(model, np.array([[1, 0, 0, 7]]))
    assert [each.tolist() for each in rows] == [[[1, 0, 0, 7]], [[0, 0, 1, 7]], [[0, 1, 0, 7]]]
    probabilities = np.array([[0.5, 0.2, 0.3]] * 2)
    by_member = [
        {"second": np.arange(2), "phase": np.array(phases), "probabilities": probabilities * weight}
        for phases, weight in (([2, 0], 0), ([1, 0], 3), ([1, 0], 0))
    ]
    combined = combine_columns(model, by_member)
    assert combined["probabilities"][0] == pytest.approx([0.3, 0.5, 0.2])
    assert combined["phase"].tolist() == [2, 1]  # two votes for c, then a tie that b wins


def test_members_share_horizon_and_postprocessing():
    members = [
        build_member(["a", "b"], statistics=TrainingStatistics(horizon_s=horizon_s), masks=masks)
        for horizon_s, masks in (
            (60, MaskPostprocessor([1, 3], [[1], [0]])),
            (90, MaskPostprocessor([2, 0], [[], []])),
        )
    ]
    model = combine_models(members)
    assert [member.manifest.statistics.horizon_s for member in model.members] == [60, 60]
    assert model.manifest.masks == MaskPostprocessor([1.5, 1.5], [[], []])
    other = replace(members[0], manifest=replace(members[0].manifest, classes=["a", "c"]))
    with pytest.raises(UserError, match="Only some folds predict b, c"):
        combine_models([*members, other])


def test_custom_predictors_average_floats_and_vote_on_others():
    class Constant(RowPredictor):
        def predict_columns(self, image):
            return {"score": np.float32(self.value), "index": self.value, "name": str(self.value)}

    model = build_member([])
    predictors = [Constant(model) for _ in range(3)]
    for predictor, value in zip(predictors, (5, 2, 2), strict=True):
        predictor.value = value
    result = RowEnsemble(model, predictors).push(np.zeros((8, 8, 3), np.uint8))
    assert result.columns == {"score": 3, "index": 2, "name": "2"}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPE_SETTINGS)
def test_video_ensemble_is_mean_in_predict_evaluate_and_bundle(recipe, videos, tmp_path):
    split = write_two_folds(tmp_path / "folds.csv", [f"video{n:02}" for n in range(1, 7)])
    settings = [*TINY_OVERRIDES, *RECIPE_SETTINGS[recipe], split, "trainer.max_epochs=1"]
    run = train_recipe(recipe, videos, tmp_path / "run", *settings)

    def predict(model, *options):
        output_directory = tmp_path / f"{model.name}{options}"
        run_cli(
            "predict", model, videos / "videos/video11.mp4", "--out", output_directory, *options
        )
        return read_csv_rows(output_directory / "video11.csv")

    first, second, ensemble = (predict(run, f"--fold={fold}") for fold in (0, 1, "all"))
    assert first != second
    for key in ensemble[0].keys() - {"phase", "p_ends_soon"}:
        values = np.array([[row[key] for row in rows] for rows in (first, second, ensemble)], float)
        np.testing.assert_allclose(
            values[2], values[:2].mean(0), atol=0.011 if "rsd" in key else 2e-4
        )

    command = ["evaluate", run, f"data.root={videos}", f"run.dir={tmp_path}/evaluation"]
    with pytest.raises(UserError, match="was trained or validated on video01"):
        run_cli(*command, write_test_split(tmp_path / "a.csv", "video01"), "--fold=all")
    run_cli(*command, write_test_split(tmp_path / "a.csv", "video11"), "--fold=all")
    method = {"rsd": "forecast", "tools": "classification"}.get(recipe, recipe)
    evaluated = read_csv_rows(tmp_path / f"evaluation/predictions/{method}/video11.csv")
    assert_same_rows(ensemble, evaluated)

    run_cli("export", run, "--fold=all", "--out", tmp_path / "bundle")
    assert_same_rows(predict(tmp_path / "bundle"), ensemble)
    with pytest.raises(UserError, match="is an ensemble"):
        run_cli("extract", tmp_path / "bundle", videos / "videos", "--out", tmp_path / "features")
    shutil.rmtree(tmp_path / "bundle/member1")
    with pytest.raises(UserError, match="member1"):
        load(tmp_path / "bundle")


@pytest.mark.slow
def test_anatomy_ensemble_is_mean_in_predict_evaluate_and_bundle(masks, tmp_path):
    split = write_two_folds(tmp_path / "folds.csv", [f"s{number}" for number in range(5)])
    run = train_recipe(
        "anatomy-realtime",
        masks,
        tmp_path / "run",
        *TINY_OVERRIDES,
        *ANATOMY,
        split,
        "trainer.max_epochs=8",
    )
    image = read_rgb(masks / "images/20.png")
    first, second, ensemble = (load(run, fold).push(image) for fold in (0, 1, "all"))
    probabilities = [(1 + np.tanh(each.raw_logits / 2)) / 2 for each in (first, second, ensemble)]
    assert np.abs(probabilities[0] - probabilities[1]).max() > 0.01
    np.testing.assert_allclose(probabilities[2], np.mean(probabilities[:2], 0), atol=1e-5)

    command = [
        "evaluate",
        run,
        f"data.root={masks}",
        f"run.dir={tmp_path}/evaluation",
        "--fold=all",
    ]
    with pytest.raises(UserError, match="was trained or validated on s0"):  # only by fold 1
        run_cli(*command, write_test_split(tmp_path / "a.csv", "s0"))
    run_cli(*command, write_test_split(tmp_path / "a.csv", "s6"))
    assert any(mask.any() for mask in ensemble.masks.values())
    for name, mask in ensemble.masks.items():
        assert (mask == read_rgb(tmp_path / f"evaluation/predictions/{name}/20.png").any(2)).all()

    run_cli("export", run, "--fold=all", "--out", tmp_path / "bundle")
    exported = load(tmp_path / "bundle").push(image)
    np.testing.assert_allclose(exported.raw_logits, ensemble.raw_logits, atol=1e-2)
    assert len(read_weights_provenance(tmp_path / "bundle/seg.onnx").surgeries) == 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "dataset", "settings", "has_validation"),
    [
        ("anatomy-realtime", "masks", ANATOMY, False),
        ("classification", "labelled_images", [], False),
        ("classification", "labelled_images", ["model.frozen_stages=all"], False),
        ("rsd", "videos", RECIPE_SETTINGS["rsd"], True),
        ("phase-end-to-end", "videos", SMALL_STAGES["phase-end-to-end"], True),
        ("anticipation", "videos", RECIPE_SETTINGS["anticipation"], True),
    ],
)
def test_final_model_has_every_surgery_and_no_test(
    request, tmp_path, recipe, dataset, settings, has_validation
):
    root, run = request.getfixturevalue(dataset), tmp_path / "run"
    settings = [*TINY_OVERRIDES, *settings, "trainer.max_epochs=1", "split.train_on_all=true"]
    output = run_cli(
        "run", recipe, f"data.root={root}", f"run.dir={run}", *settings, "split.folds=4"
    )
    assert "Final model" in output
    subsets = [row["split"] for row in read_csv_rows(run / "splits.csv")]
    assert len(subsets) == {"masks": 7, "labelled_images": 8, "videos": 11}[dataset]
    assert ("test" in subsets, "val" in subsets) == (False, has_validation)
    assert not [key for key in read_metrics(run) if key.startswith("test/")]
    assert load(run).push(np.zeros((20, 30, 3), np.uint8)) is not None
    with pytest.raises(UserError, match="was trained or validated on"):
        run_cli("evaluate", run, f"data.root={root}", f"run.dir={tmp_path}/evaluation")
    with pytest.raises(UserError, match="has no test results"):
        run_cli("compare", run, "--out", tmp_path / "a.html")


def test_final_model_omits_surgeries_outside_split_file(masks, tmp_path):
    split = write_two_folds(tmp_path / "folds.csv", [f"s{number}" for number in range(5)])
    settings = [*TINY_OVERRIDES, *ANATOMY, split, "split.train_on_all=true"]
    run = train_recipe("anatomy-realtime", masks, tmp_path / "run", *settings)
    assert [row["case"] for row in read_csv_rows(run / "splits.csv")] == [f"s{n}" for n in range(5)]
    test_split = write_test_split(tmp_path / "a.csv", "s6")
    run_cli("evaluate", run, f"data.root={masks}", f"run.dir={tmp_path}/evaluation", test_split)
    assert read_metrics(tmp_path / "evaluation")["test/images/liver"] == 3
    with pytest.raises(UserError, match="needs validation surgeries"):
        train_recipe("anatomy-realtime", masks, run, *settings, "seg.false_alarm_rate=0.1")
