"""The phase recipes, from features and from video."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

from helpers import (
    TIMELINE_PHASES,
    TINY_OVERRIDES,
    assert_same_rows,
    load_weights,
    read_csv_rows,
    read_metrics,
    run_cli,
    score_predictions,
    train_recipe,
    write_text_file,
    write_timelines,
)
from lapsight.core.errors import UserError
from lapsight.inference import load
from lapsight.models.temporal.transformer import ATTENTION_HEAD_COUNT, _TransformerLayer
from lapsight.sources import Request
from lapsight.sources.formats import read_surgery_dataset

FEATURE_WIDTH = 140
SPLIT_CSV = "video,split\n" + "".join(
    f"op{number},{'test' if number > 10 else 'train'}\n" for number in range(1, 13)
)
ONLINE_RECIPES = ["phase", "phase-tecno", "phase-transformer"]


@pytest.fixture(scope="module")
def feature_dataset(tmp_path_factory):
    """Write a dataset of noisy features whose phase means have a surgery-specific offset."""
    root = write_timelines(tmp_path_factory.mktemp("featured"))
    (root / "features").mkdir()
    rng = np.random.default_rng(0)
    phase_means = rng.normal(size=(4, FEATURE_WIDTH))
    for name, surgery in read_surgery_dataset(Request(root)).surgeries.items():
        surgery_means = 0.15 * phase_means + 0.1 * rng.normal(size=phase_means.shape)
        noise = rng.normal(size=(surgery.duration_s, FEATURE_WIDTH))
        np.save(
            root / "features" / name, (surgery_means[surgery.phases] + noise).astype(np.float32)
        )
    write_text_file(root / "split.csv", SPLIT_CSV)
    return root


def train_on_features(recipe, root, run_directory, *settings):
    base_settings = ["data.inputs=features", f"split.file={root}/split.csv", "trainer.max_epochs=2"]
    return train_recipe(recipe, root, run_directory, *base_settings, *settings)


@pytest.fixture(scope="module")
def get_run(feature_dataset, tmp_path_factory):
    run_by_recipe = {}

    def get_or_train_run(recipe):
        if recipe not in run_by_recipe:
            overrides = ["trainer.max_epochs=25"] if recipe in ("phase", "phase-offline") else []
            run_by_recipe[recipe] = train_on_features(
                recipe, feature_dataset, tmp_path_factory.mktemp(recipe), *overrides
            )
        return run_by_recipe[recipe]

    return get_or_train_run


@pytest.mark.parametrize("recipe", ["phase", "phase-offline"])
@pytest.mark.slow
def test_temporal_model_is_smooth_and_outperforms_frame_probe(get_run, feature_dataset, recipe):
    run = get_run(recipe)
    probe_path = next(run.glob("stages/probe-*/op1.npy"))
    phases = read_surgery_dataset(Request(feature_dataset)).surgeries["op1"].phases
    targets = np.argsort(TIMELINE_PHASES)[phases]
    frame_accuracy = (np.load(probe_path).argmax(1) == targets).mean()
    assert 0.5 < frame_accuracy < read_metrics(run)["test/phase/accuracy"] - 0.03
    assert read_metrics(run)["test/phase/edit"] > 0.85
    assert read_metrics(run)["val/phase/f1_at_50"] > 0.85


@pytest.mark.slow
def test_score_command_matches_run_metrics(get_run, feature_dataset, tmp_path):
    run = get_run("phase-tecno")
    scores = score_predictions("phases", feature_dataset, run, "--out", tmp_path)
    prefix = "test/phase/"
    run_metrics = {
        key.removeprefix(prefix): value for key, value in read_metrics(run).items() if prefix in key
    }
    assert {
        "f1",
        "edit",
        "f1_at_10",
        "f1_at_25",
        "f1_at_50",
        "delay_s",
        "edit_sd",
    } <= run_metrics.keys()
    assert run_metrics == {key: scores[key] for key in run_metrics}
    table_name = "phase_per_video_and_phase.csv"
    assert len(read_csv_rows(tmp_path / table_name)) == 8
    assert read_csv_rows(tmp_path / table_name) == read_csv_rows(run / "tables" / table_name)


@pytest.mark.slow
def test_predictions_contain_normalized_probabilities(get_run):
    first_row = read_csv_rows(get_run("phase-tecno") / "predictions/phase/op11.csv")[0]
    assert list(first_row) == ["second", "phase", *(f"p_{phase}" for phase in TIMELINE_PHASES)]
    assert sum(float(value) for value in list(first_row.values())[2:]) == pytest.approx(1, abs=1e-3)


@pytest.mark.slow
def test_report_warns_about_unknown_feature_provenance(get_run):
    assert (
        "cannot know what their extractor" in (get_run("phase-tecno") / "report.html").read_text()
    )


@pytest.mark.parametrize("recipe", [*ONLINE_RECIPES, "phase-offline"])
@pytest.mark.slow
def test_bundle_matches_test_predictions(get_run, feature_dataset, tmp_path, recipe):
    run, output_directory = get_run(recipe), tmp_path / "out"
    run_cli("export", run, "--out", tmp_path / "bundle")
    run_cli(
        "predict",
        tmp_path / "bundle",
        feature_dataset / "features/op11.npy",
        "--out",
        output_directory,
    )
    expected = read_csv_rows(run / "predictions/phase/op11.csv")
    assert_same_rows(read_csv_rows(output_directory / "op11.csv"), expected)
    phases_from_segments = [
        segment["phase"]
        for segment in read_csv_rows(output_directory / "op11.segments.csv")
        for _ in range(int(segment["start_s"]), int(segment["end_s"]))
    ]
    assert phases_from_segments == [row["phase"] for row in expected]
    assert score_predictions("phases", feature_dataset, output_directory)["videos"] == 1


@pytest.mark.parametrize("recipe", ONLINE_RECIPES)
@pytest.mark.slow
def test_streaming_matches_test_predictions(get_run, feature_dataset, recipe):
    run = get_run(recipe)
    features = np.load(feature_dataset / "features/op11.npy")
    predictor = load(run)
    streamed_rows = [predictor.push_features(row).as_row() for row in features[:200]]
    string_rows = [{key: str(value) for key, value in row.items()} for row in streamed_rows]
    assert_same_rows(string_rows, read_csv_rows(run / "predictions/phase/op11.csv")[:200])


@pytest.mark.parametrize("recipe", ONLINE_RECIPES)
@pytest.mark.slow
def test_online_model_is_causal(get_run, feature_dataset, recipe):
    features = np.load(feature_dataset / "features/op11.npy")
    predictor = load(get_run(recipe))
    original = predictor.whole_features(features)
    perturbed = predictor.whole_features(np.concatenate([features[:150], features[:149:-1]]))
    assert perturbed[:150] == original[:150]
    assert perturbed[150:] != original[150:]


@pytest.mark.slow
def test_offline_flag_appears_in_metrics_tables_and_reports(get_run, feature_dataset, tmp_path):
    run = get_run("phase-offline")
    assert (
        read_metrics(run)["test/phase/offline"]
        == score_predictions("phases", feature_dataset, run)["offline"]
        == 1
    )
    assert read_metrics(get_run("phase"))["test/phase/offline"] == 0
    assert {row["timing"] for row in read_csv_rows(run / "tables/segment_scores.csv")} == {
        "offline"
    }
    assert "Offline: phase" in (run / "report.html").read_text()
    assert "(offline)" in run_cli("compare", get_run("phase"), run, "--out", tmp_path / "page.html")


@pytest.mark.slow
def test_weights_and_decoder_are_independent_of_test_surgeries(get_run, feature_dataset, tmp_path):
    modified_root = shutil.copytree(feature_dataset, tmp_path / "data")
    np.save(modified_root / "features/op11.npy", -np.load(modified_root / "features/op11.npy"))
    original_run = get_run("phase")
    modified_run = train_on_features(
        "phase", modified_root, tmp_path / "run", "trainer.max_epochs=25"
    )
    torch.testing.assert_close(
        load_weights(original_run), load_weights(modified_run), rtol=0, atol=0
    )
    assert (
        len(
            {
                (run / "models/fold0/manifest.json").read_text()
                for run in (original_run, modified_run)
            }
        )
        == 1
    )
    assert (
        read_metrics(original_run)["test/phase/accuracy"]
        != read_metrics(modified_run)["test/phase/accuracy"]
    )


def test_probe_probabilities_are_out_of_fold(feature_dataset, tmp_path):
    """Phase means are independent across surgeries, so high probe accuracy implies leakage."""
    root = shutil.copytree(feature_dataset, tmp_path / "data")
    rng = np.random.default_rng(1)
    surgeries = read_surgery_dataset(Request(root)).surgeries
    for name, surgery in surgeries.items():
        np.save(root / "features" / name, rng.normal(size=(4, FEATURE_WIDTH))[surgery.phases])
    run = train_on_features("phase", root, tmp_path / "run")
    is_correct = [
        np.load(path).argmax(1) == np.argsort(TIMELINE_PHASES)[surgeries[path.stem].phases]
        for path in run.glob("stages/probe-*/*.npy")
    ]
    assert len(is_correct) == 10
    assert np.concatenate(is_correct).mean() < 0.5


def test_run_rejects_duplicate_features_across_subsets(feature_dataset, tmp_path):
    root = shutil.copytree(feature_dataset, tmp_path / "data")
    duration_s = len(np.load(root / "features/op1.npy"))
    with (root / "phases.csv").open("a") as phases_file:
        phases_file.write(f"twin,0,{duration_s},access\n")
    shutil.copy(root / "features/op1.npy", root / "features/twin.npy")
    write_text_file(root / "split.csv", f"{SPLIT_CSV}twin,test\n")
    with pytest.raises(UserError, match="would leak"):
        train_on_features("phase", root, tmp_path / "run")


@pytest.mark.slow
def test_duration_bundle_from_features_matches_run_and_validates_inputs(feature_dataset, tmp_path):
    run = train_on_features("rsd", feature_dataset, tmp_path / "run", "forecast.members=2")
    run_cli("export", run, "--out", tmp_path / "bundle")
    run_cli("predict", tmp_path / "bundle", feature_dataset / "features", "--out", tmp_path / "out")
    assert_same_rows(
        read_csv_rows(tmp_path / "out/op12.csv"),
        read_csv_rows(run / "predictions/forecast/op12.csv"),
    )
    np.save(tmp_path / "turned.npy", np.load(feature_dataset / "features/op1.npy").T)
    with pytest.raises(UserError, match=r"turned\.npy.*transposed"):
        run_cli("predict", run, tmp_path / "turned.npy", "--out", tmp_path / "out")
    with pytest.raises(UserError, match="takes no frames"):
        load(run).push(np.zeros((32, 32, 3), np.uint8))


@pytest.mark.parametrize(("frozen_below", "is_frozen"), [(12, True), (0, False)])
@pytest.mark.slow
def test_frozen_below_freezes_cnn_or_trains_on_all_training_surgeries(
    videos, tmp_path, frozen_below, is_frozen
):
    run = train_recipe(
        "phase", videos, tmp_path / "run", *TINY_OVERRIDES, f"cnn.frozen_below={frozen_below}"
    )
    assert ("stayed frozen" in (run / "report.html").read_text()) == is_frozen
    assert ("val/phase-cnn/accuracy" in read_metrics(run)) != is_frozen
    stage_key = json.loads(next(run.glob("stages/phase-cnn-*/done.json")).read_text())["key"]
    training_rows = [
        row for row in read_csv_rows(run / "splits.csv") if row["split"].startswith("train")
    ]
    assert len(stage_key["train"]) == len(training_rows)
    assert "test/phase/relaxed_accuracy" in read_metrics(run)
    expected_path = next((run / "predictions/phase").iterdir())
    run_cli(
        "predict", run, videos / "videos" / f"{expected_path.stem}.mp4", "--out", tmp_path / "out"
    )
    assert_same_rows(
        read_csv_rows(tmp_path / "out" / expected_path.name), read_csv_rows(expected_path)
    )


def test_extract_reproduces_run_features(trained, videos, tmp_path):
    run = trained("rsd-paper")
    run_cli("extract", run, videos, "--out", tmp_path / "features")
    expected_path = next(run.glob("stages/test-features-*/*.npy"))
    actual = np.load(tmp_path / "features" / expected_path.name)
    np.testing.assert_allclose(actual, np.load(expected_path)[:, :-7], atol=1e-4)
    with pytest.raises(UserError, match="exists already"):
        run_cli("extract", run, videos, "--out", tmp_path / "features")
    shutil.copytree(videos / "phase_annotations", tmp_path / "phase_annotations")
    command = ["prepare", "phase", f"data.root={tmp_path}", "data.inputs=features"]
    assert "11 surgeries" in run_cli(*command, f"split.file={run / 'splits.csv'}")


def test_extract_accepts_encoder_name(videos, tmp_path):
    encoder = timm.create_model("test_resnet")
    save_file(encoder.state_dict(), tmp_path / "w.safetensors")
    options = ["--weights", tmp_path / "w.safetensors", "--size", 32, 48, "--out", tmp_path]
    run_cli("extract", "test_resnet", videos / "videos/video01.mp4", *options)
    duration_s = read_surgery_dataset(Request(videos)).surgeries["video01"].duration_s
    assert np.load(tmp_path / "video01.npy").shape == (duration_s, encoder.num_features)


def test_folded_attention_matches_torch_attention():
    layer = _TransformerLayer(5, 4)
    queries, tokens = torch.randn(3, 2, 5), torch.randn(3, 6, 5)
    head_projections = (
        projection(x).unflatten(2, (ATTENTION_HEAD_COUNT, -1)).transpose(1, 2)
        for projection, x in ((layer.query, queries), (layer.key, tokens), (layer.value, tokens))
    )
    attended = (
        torch.nn.functional.scaled_dot_product_attention(*head_projections)
        .transpose(1, 2)
        .flatten(2)
    )
    x = layer.norm(queries + layer.output(attended))
    torch.testing.assert_close(layer(queries, tokens), layer.norm(x + layer.feed_forward(x)))


@pytest.mark.slow
def test_export_of_offline_and_online_lstms_is_repeatable(feature_dataset, tmp_path):
    settings = ["data.inputs=features", f"split.file={feature_dataset / 'split.csv'}"]
    settings += ["methods=[phase,forecast]", "forecast.members=2", "trainer.max_epochs=1"]
    run = train_recipe("phase-offline", feature_dataset, tmp_path / "run", *settings)
    for name in ("first", "second"):
        run_cli("export", run, "--out", tmp_path / name)
        assert {"phase.onnx", "forecast.onnx"} <= {
            path.name for path in (tmp_path / name).iterdir()
        }
