"""A reduced precision is used only if validation scores stay within tolerance."""

import json
import shutil

import numpy as np
import pytest

from helpers import (
    TINY_OVERRIDES,
    assert_same_rows,
    read_csv_rows,
    read_directory_contents,
    read_metrics,
    run_cli,
    train_recipe,
)
from lapsight.core import devices, precision
from lapsight.core.errors import UserError
from lapsight.core.manifest import Manifest
from lapsight.core.precision import PrecisionCheck
from lapsight.inference import load

BFLOAT16_OVERRIDES = [*TINY_OVERRIDES, "trainer.precision=bf16-mixed", "trainer.accelerator=cpu"]
BFLOAT16_CNN_OVERRIDES = [
    *TINY_OVERRIDES,
    "cnn.trainer.precision=bf16-mixed",
    "trainer.accelerator=cpu",
]
FRAME = np.random.default_rng(0).integers(256, size=(40, 48, 3), dtype=np.uint8)


@pytest.fixture
def set_cpu_flags(monkeypatch):
    """Return a setter of the CPU's feature flags. PyTorch emulates missing instructions."""

    def set_flags(*flags):
        monkeypatch.setattr(devices, "_read_cpu_flags", lambda: set(flags))
        monkeypatch.setattr(devices, "_has_avx512_bf16", lambda: "avx512_bf16" in flags)

    return set_flags


@pytest.fixture
def force_precision_check(monkeypatch):
    """Return a function that forces the check's outcome, which is arbitrary for a tiny model."""

    def set_tolerances(passes):
        tolerance = 9 if passes else 0
        monkeypatch.setattr(
            precision,
            "ABSOLUTE_TOLERANCES",
            dict.fromkeys(precision.ABSOLUTE_TOLERANCES, tolerance),
        )
        monkeypatch.setattr(precision, "MAE_RELATIVE_TOLERANCE", tolerance)

    return set_tolerances


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ({"iou": [0.5, 0.496]}, True),
        ({"iou": [0.5, 0.506]}, False),
        ({"mae_s": [400, 401.9], "accuracy": [0.8, 0.798]}, True),
        ({"mae_s": [400, 402.1], "accuracy": [0.8, 0.8]}, False),
        ({"mae_s": [400, 400], "accuracy": [0.8, 0.796]}, False),
        ({}, False),
    ],
)
def test_precision_check_applies_tolerances(scores, expected):
    assert PrecisionCheck("int8", scores).is_within_tolerance == expected


def predict_logits(model, **options):
    return np.array([*load(model, device="cpu", **options).push(FRAME).logits.values()])


@pytest.mark.parametrize("passes", [True, False])
@pytest.mark.slow
def test_anatomy_run_uses_bfloat16_only_within_tolerance(
    masks, tmp_path, set_cpu_flags, force_precision_check, passes
):
    set_cpu_flags("avx512_bf16")
    force_precision_check(passes)
    settings = [*BFLOAT16_OVERRIDES, "data.classes=[liver,tool]", "seg.lr=1e-2", "seg.batch_size=2"]
    run = train_recipe("anatomy", masks, tmp_path / "run", *settings, "trainer.max_epochs=4")
    float32_score, bfloat16_score = Manifest.load(run / "models/fold0").precision_check.scores[
        "iou"
    ]
    assert [float32_score, bfloat16_score] == pytest.approx(
        [read_metrics(run)["val/iou"]] * 2, abs=0.05
    )
    assert float32_score > 0.1
    assert np.array_equal(predict_logits(run), predict_logits(run, precision="float32")) != passes
    run_cli("predict", run, masks / "images", "--out", tmp_path / "out", "--device=cpu")
    assert (
        read_directory_contents(run / "predictions").items()
        <= read_directory_contents(tmp_path / "out").items()
    )
    set_cpu_flags()
    assert np.array_equal(predict_logits(run), predict_logits(run, precision="float32"))


def load_features(run, stage="features"):
    return [np.load(min(directory.glob("*.npy"))) for directory in run.glob(f"stages/{stage}-*")]


def is_bfloat16(values, column=-1):
    return not (values[:, column].copy().view(np.uint32) & 0xFFFF).any()


@pytest.mark.slow
def test_features_share_precision_in_training_test_and_live(
    videos, tmp_path, set_cpu_flags, force_precision_check
):
    set_cpu_flags("avx512_bf16")
    force_precision_check(True)
    run = train_recipe(
        "rsd", videos, tmp_path / "run", *BFLOAT16_CNN_OVERRIDES, "forecast.members=2"
    )
    assert (
        list(map(is_bfloat16, load_features(run) + load_features(run, "test-features")))
        == [True] * 2
    )
    float32_score, bfloat16_score = Manifest.load(run / "models/fold0").precision_check.scores[
        "mae_s"
    ]
    assert float32_score != bfloat16_score == pytest.approx(float32_score, rel=0.05)
    predictor = load(run, device="cpu")
    predictor.push(FRAME)
    assert is_bfloat16(predictor.last_row)
    test_predictions = next((run / "predictions/forecast").iterdir())
    video = videos / "videos" / f"{test_predictions.stem}.mp4"
    run_cli("predict", run, video, "--out", tmp_path, "--device=cpu")
    assert_same_rows(
        read_csv_rows(tmp_path / test_predictions.name), read_csv_rows(test_predictions)
    )

    stages = set(run.glob("stages/*"))
    set_cpu_flags()
    run_cli("run", run / "config.yaml")
    assert set(run.glob("stages/*")) == stages


def test_features_outside_tolerance_are_recomputed_in_float32(
    videos, tmp_path, set_cpu_flags, force_precision_check
):
    set_cpu_flags("avx512_bf16")
    force_precision_check(False)
    run = train_recipe("rsd", videos, tmp_path, *BFLOAT16_CNN_OVERRIDES, "forecast.members=2")
    assert sorted(map(is_bfloat16, load_features(run))) == [False, True]
    assert not is_bfloat16(*load_features(run, "test-features"))
    (record,) = run.glob("stages/folds-*/tested/0/stages.json")
    forecast = run / "stages" / json.loads(record.read_text())["fits"][-1]
    feature_stage = json.loads((forecast / "done.json").read_text())["key"]["features"]
    assert not is_bfloat16(np.load(min((run / "stages" / feature_stage).glob("*.npy"))))


@pytest.mark.slow
def test_export_quantizes_to_int8_only_after_validation(
    masks, tmp_path, set_cpu_flags, force_precision_check, capsys
):
    set_cpu_flags("avx512_vnni")
    force_precision_check(True)
    data = shutil.copytree(masks, tmp_path / "data")
    run = train_recipe(
        "anatomy", data, tmp_path / "run", *TINY_OVERRIDES, "model.encoder=test_convnext"
    )
    bundle = tmp_path / "bundle"
    run_cli("export", run, "--out", bundle)
    assert "in int8 and" in capsys.readouterr().err
    float32_logits = predict_logits(bundle, precision="float32")
    assert float32_logits == pytest.approx(predict_logits(run), abs=1e-3)
    assert not np.array_equal(predict_logits(bundle), float32_logits)
    assert predict_logits(bundle) == pytest.approx(float32_logits, abs=0.3)
    assert str(tmp_path).encode() not in (bundle / "seg.int8.onnx").read_bytes()
    set_cpu_flags()
    assert np.array_equal(predict_logits(bundle), float32_logits)

    set_cpu_flags("avx512_vnni")
    shutil.rmtree(data)
    run_cli("export", run, "--out", tmp_path / "unchecked")
    assert "cannot be read to check it" in capsys.readouterr().err
    assert [path.name for path in (tmp_path / "unchecked").glob("*.onnx")] == ["seg.onnx"]


def test_load_rejects_explicit_reduced_precision(trained):
    with pytest.raises(UserError, match="Use auto or float32"):
        load(trained("anatomy"), precision="int8")


def test_lstm_trains_in_float32_on_cpu_without_bfloat16(timelines, tmp_path, set_cpu_flags, capsys):
    set_cpu_flags("avx2")
    train_recipe("rsd-labels", timelines, tmp_path, *BFLOAT16_OVERRIDES, "methods=[time-lstm]")
    assert "Precision: 32 to train time_lstm." in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "frozen_stages", "metric", "passes"),
    [("tools", 0, "map", True), ("tools", "all", "map", False), ("anticipation", 0, "wmae", True)],
)
def test_label_tasks_check_their_precision(
    videos, tmp_path, set_cpu_flags, force_precision_check, recipe, frozen_stages, metric, passes
):
    set_cpu_flags("avx512_bf16")
    force_precision_check(passes)
    settings = [*BFLOAT16_CNN_OVERRIDES, f"model.frozen_stages={frozen_stages}"]
    settings += ["anticipation.horizons_min=[0.1]"] * (recipe == "anticipation")
    run = train_recipe(recipe, videos, tmp_path, *settings)
    assert list(Manifest.load(run / "models/fold0").precision_check.scores) == [metric]
    (features,) = load_features(run, "test-features")
    assert is_bfloat16(features, features.std(0).argmax()) == passes
