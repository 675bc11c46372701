import shutil

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from helpers import (
    TINY_OVERRIDES,
    load_weights,
    read_csv_rows,
    read_metrics,
    run_cli,
    score_predictions,
    train_recipe,
    write_image,
    write_text_file,
)
from lapsight.core.errors import UserError
from lapsight.core.manifest import Manifest
from lapsight.inference import load
from lapsight.sources.io.images import read_rgb
from lapsight.sources.surgeries.cholec80 import TOOLS

FINE_TUNING = [*TINY_OVERRIDES, "trainer.max_epochs=25", "cnn.lr=5e-3", "cnn.batch_size=4"]


@pytest.fixture(scope="module", params=["fine-tuned", "frozen"])
def image_run(request, labelled_images, tmp_path_factory):
    settings = [*FINE_TUNING, "cnn.encoder_lr_scale=1", "cnn.keep_best=false"]
    if request.param == "frozen":
        settings = [*TINY_OVERRIDES, "model.frozen_stages=all"]
    return train_recipe(
        "classification", labelled_images, tmp_path_factory.mktemp("run"), *settings
    )


def read_columns(path, names):
    return np.array([[float(row[name]) for name in names] for row in read_csv_rows(path)])


def test_images_are_learned(image_run):
    metrics = read_metrics(image_run)
    assert metrics["test/map"] > 0.95 > 0.6 > metrics["test/prevalence/map"]
    assert metrics["val/map"] > 0.9
    assert "Precision and recall" in (image_run / "report.html").read_text()


def test_predicted_images_equal_test_predictions(image_run, labelled_images, tmp_path):
    run_cli("predict", image_run, labelled_images / "images", "--out", tmp_path, "--overlay")
    actual = {row["frame"]: row for row in read_csv_rows(tmp_path / "images.labels.csv")}
    expected = read_csv_rows(image_run / "predictions/classification/s6.csv")
    assert list(expected[0]) == ["frame", "red", "green"]
    for row in expected:
        assert float(actual[row["frame"]]["red"]) == pytest.approx(float(row["red"]), abs=1e-4)
    is_captioned = read_rgb(tmp_path / "s6_1.overlay.jpg")[10:22, 10:].min() < 20
    assert is_captioned


def test_score_equals_run_metrics(image_run, labelled_images):
    scores = score_predictions("classification", labelled_images, image_run)
    assert scores["test/map"] == read_metrics(image_run)["test/map"]
    assert (scores["videos"], scores["frames_not_predicted"]) == (2, 0)


def test_evaluation_equals_test_and_rejects_training_surgeries(
    image_run, labelled_images, tmp_path
):
    command = ["evaluate", image_run, f"data.root={labelled_images}", f"run.dir={tmp_path}"]
    with pytest.raises(UserError, match="was trained or validated on"):
        run_cli(*command)
    run_cli(*command, "split.name=official")
    key = "test/balanced_accuracy"
    assert read_metrics(tmp_path)[key] == read_metrics(image_run)[key]


def test_tool_scores_equal_scikit_learn_on_files(trained, videos):
    run, targets, scores = trained("tools"), [], []
    for path in sorted(run.glob("predictions/classification/*.csv")):
        assert list(read_csv_rows(path)[0]) == ["second", *TOOLS]
        scores.append(read_columns(path, ["Hook"]))
        table = np.loadtxt(videos / f"tool_annotations/{path.stem}-tool.txt", skiprows=1)
        targets.append(table[: len(scores[-1]), 1 + TOOLS.index("Hook")])
    expected = average_precision_score(np.concatenate(targets), np.concatenate(scores))
    assert read_metrics(run)["test/ap/Hook"] == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("frozen_stages", ["0", "all"])
def test_run_and_bundle_predict_video_as_in_test(videos, tmp_path, frozen_stages):
    settings = [*TINY_OVERRIDES, f"model.frozen_stages={frozen_stages}"]
    run = train_recipe("tools", videos, tmp_path / "run", *settings)
    run_cli("export", run, "--out", tmp_path / "bundle")
    expected = next(run.glob("predictions/classification/*.csv"))
    for model in (run, tmp_path / "bundle"):
        output_directory = tmp_path / f"from-{model.name}"
        video = videos / f"videos/{expected.stem}.mp4"
        run_cli("predict", model, video, "--out", output_directory, "--overlay")
        actual = read_columns(output_directory / expected.name, TOOLS)
        np.testing.assert_allclose(actual, read_columns(expected, TOOLS), atol=1e-3)


def test_test_labels_change_no_weight(labelled_images, trained, tmp_path):
    root = shutil.copytree(labelled_images, tmp_path / "data")
    table = (root / "labels.csv").read_text()
    write_text_file(root / "labels.csv", table.replace("test,1,1", "test,0,1"))
    run = train_recipe("classification", root, tmp_path / "run", *TINY_OVERRIDES)
    original = trained("classification")
    assert read_metrics(run)["test/prevalence/map"] != read_metrics(original)["test/prevalence/map"]
    expected = load_weights(original)
    assert all(tensor.equal(expected[key]) for key, tensor in load_weights(run).items())


def test_probe_leaves_out_own_validation_subset(labelled_images, tmp_path):
    root = shutil.copytree(labelled_images, tmp_path / "data")
    settings = [*TINY_OVERRIDES, "model.frozen_stages=all"]
    expected = load_weights(train_recipe("classification", root, tmp_path / "a", *settings))
    for path in root.glob("images/s5_*.png"):
        write_image(path, read_rgb(path)[::-1])
    actual = load_weights(train_recipe("classification", root, tmp_path / "b", *settings))
    assert actual["probe linear.weight"].equal(expected["probe linear.weight"])


def test_features_are_classified_by_probe(videos, tmp_path):
    root = shutil.copytree(videos, tmp_path / "data", ignore=shutil.ignore_patterns("*.mp4"))
    (root / "features").mkdir()
    for path in root.glob("tool_annotations/*.txt"):
        rows = np.loadtxt(path, skiprows=1, dtype=np.float32)[:, 1:]
        np.save(root / f"features/{path.stem.removesuffix('-tool')}.npy", rows)
    run = train_recipe(
        "tools", root, tmp_path / "run", "data.inputs=features", "data.targets=[hook]"
    )
    assert read_metrics(run)["test/map"] == 1
    assert load(run).push_features(np.eye(7)[2]).columns["Hook"] > 0.5


def test_compare_takes_seeds_and_external_predictions(videos, trained, tmp_path):
    settings = [*TINY_OVERRIDES, "seeds=[0,1]", "cnn.lr=1e-3"]
    seeds = train_recipe("tools", videos, tmp_path / "seeds", *settings)
    external = shutil.copytree(trained("tools") / "predictions/classification", tmp_path / "copy")
    run_cli("compare", trained("tools"), external, seeds, "--out", tmp_path / "table.csv")
    rows = read_csv_rows(tmp_path / "table.csv")
    scores = [row["mean"] for row in rows if row["metric"] == "test/map"]
    assert scores[0] == scores[1] != scores[2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("second,Hook\n0,85\n", "Hook is outside 0 to 1"),
        ("second,Hook\n0,0.5\n0,0.5\n", "second is repeated"),
        ("second,Hook\n2500,0.5\n", "past the end of video01"),
        ("second,Hock\n0,0.5\n", "has no label 'Hock'. Did you mean"),
    ],
)
def test_invalid_predictions_are_rejected(videos, tmp_path, content, message):
    write_text_file(tmp_path / "video01.csv", content)
    with pytest.raises(UserError, match=message):
        score_predictions("classification", videos, tmp_path)


def test_phase_cnn_learns_tools_as_second_head(videos, tmp_path):
    run = train_recipe("phase-cnn", videos, tmp_path / "run", *TINY_OVERRIDES, "cnn.tool_weight=1")
    spec = Manifest.load(run / "models/fold0").networks["phase-cnn"]
    assert (spec.label_count, spec.outputs) == (7, 14)
    assert 0 < read_metrics(run)["val/phase-cnn/map"] < 1
    row = np.zeros(spec.outputs + 96, np.float32)
    row[[-14, -1]] = 9, 5  # the first tool, and the last phase
    assert load(run).push_features(row).phase == "GallbladderRetraction"


@pytest.mark.parametrize(
    ("recipe", "setting", "message"),
    [
        ("tools", "seed=0", "has no tool labels"),
        ("rsd", "seed=0", "has single images"),
        ("anticipation", "seed=0", "has single images"),
        ("classification", "data.classes=[red]", "Use data.targets"),
        ("classification", "data.inputs=phases", "must be video or features"),
    ],
)
def test_unsuitable_recipe_is_rejected(labelled_images, tmp_path, recipe, setting, message):
    with pytest.raises(UserError, match=message):
        train_recipe(recipe, labelled_images, tmp_path, setting, *TINY_OVERRIDES)
