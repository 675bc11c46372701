import json
import shutil

import numpy as np
import pytest
import torch

from helpers import (
    TINY_OVERRIDES,
    load_weights,
    read_csv_rows,
    read_directory_contents,
    read_metrics,
    run_cli,
    score_predictions,
    train_recipe,
    write_text_file,
)
from lapsight.core.errors import RunError, UserError
from lapsight.estimators.registry import SELECTABLE_ESTIMATOR_NAMES
from lapsight.experiments.config.recipe_files import list_builtin_files

ALL_METHODS = f"methods=[{','.join(SELECTABLE_ESTIMATOR_NAMES)}]"
FIXED_SPLIT_CSV = "video,split\n" + "".join(
    f"video{n:02},{'train' if n <= 8 else 'test'}\n" for n in range(1, 12)
)


def get_stage_mtimes(run, pattern="*"):
    return {
        path.parent.name: path.stat().st_mtime_ns
        for path in run.glob(f"stages/{pattern}/done.json")
    }


@pytest.mark.parametrize("recipe", list_builtin_files("recipes"))
@pytest.mark.slow
def test_recipe_writes_complete_run_directory(trained, recipe):
    run = trained(recipe)
    assert {"config.yaml", "splits.csv", "metrics.json", "report.html", "run.json"} <= {
        path.name for path in run.iterdir()
    }
    if "anatomy" in recipe:
        metric_name = "test/iou"
    elif recipe in ("classification", "tools"):
        metric_name = "test/map"
    elif recipe == "anticipation":
        metric_name = "test/phases/wmae_0.2min"
    elif recipe.startswith("phase"):
        metric_name = "test/phase/accuracy"
    else:
        metric_name = "test/naive-mean/mae_s"
    assert read_metrics(run)[metric_name] >= 0
    assert read_directory_contents(run / "predictions")


@pytest.mark.slow
def test_rsd_paper_cross_validates_all_methods(videos, tmp_path):
    run = train_recipe(
        "rsd-paper", videos, tmp_path, *TINY_OVERRIDES, "split.folds=4", "trainer.max_epochs=1"
    )
    for method in set(SELECTABLE_ESTIMATOR_NAMES) - {"forecast", "phase"}:
        assert len(list((run / "predictions" / method).glob("video*.csv"))) == 11
    assert list(read_csv_rows(run / "predictions/phase-lstm-mean/video01.csv")[0]) == [
        "second",
        "rsd_s",
        "phase",
    ]
    assert score_predictions("rsd", videos, run / "predictions/time-lstm")[
        "mae_s"
    ] == pytest.approx(read_metrics(run)["test/time-lstm/mae_s"])
    assert score_predictions("phases", videos, run / "predictions/phase-lstm-mean")[
        "accuracy"
    ] == pytest.approx(read_metrics(run)["test/phase/accuracy"])
    assert {"val/time-lstm/mae_s", "val/phase-lstm-mean/mae_s"} <= read_metrics(run).keys()
    assert {"train/time-lstm/grad_norm", "val/time-lstm/mae_medium_s"} <= read_csv_rows(
        run / "tables/history.csv"
    )[0].keys()


@pytest.mark.usefixtures("kept_checkpoints")
@pytest.mark.slow
def test_rsd_paper_trains_one_step_with_resnet_152(videos, tmp_path):
    settings = [
        "model.pretrained=false",
        "data.size=[32,32]",
        "trainer.max_steps=1",
        "run.folds=[0]",
    ]
    run = train_recipe(
        "rsd-paper", videos, tmp_path, *settings, "methods=[phase-cnn]", "cnn.batch_size=4"
    )
    checkpoint = torch.load(next(run.glob("stages/phase-cnn-*/last.ckpt")), weights_only=True)
    assert checkpoint["global_step"] == 1
    assert "net.encoder.layer3.35.conv3.weight" in checkpoint["state_dict"]
    shutil.rmtree(run)


@pytest.mark.slow
def test_training_is_independent_of_test_videos(videos, tmp_path):
    modified_root = shutil.copytree(videos, tmp_path / "changed")
    run_cli("synth", "cholec80", tmp_path / "long", "--videos=11", "--seconds=90", "--seed=1")
    for path in (tmp_path / "long").glob("*/video1[01]*"):
        shutil.copy(path, modified_root / path.parent.name)
    settings = [
        *TINY_OVERRIDES,
        ALL_METHODS,
        "trainer.accelerator=cpu",
        f"split.file={write_text_file(tmp_path / 'split.csv', FIXED_SPLIT_CSV)}",
    ]
    first, second = (
        train_recipe("rsd-paper", root, tmp_path / f"run{index}", *settings)
        for index, root in enumerate((videos, modified_root))
    )
    torch.testing.assert_close(load_weights(first), load_weights(second), rtol=0, atol=0)
    assert len({(run / "models/fold0/manifest.json").read_text() for run in (first, second)}) == 1
    assert (
        read_metrics(first)["test/naive-mean/mae_s"]
        != read_metrics(second)["test/naive-mean/mae_s"]
    )


def test_predictions_are_causal(tmp_path):
    """Later phases, even one absent from the training set, change no earlier prediction."""
    training_rows = "".join(
        f"v{n},0,{20 + n},open\nv{n},{20 + n},{50 + 5 * n},close\n" for n in range(6)
    )
    split = write_text_file(
        tmp_path / "split.csv", "video,split\nt,test\n" + "".join(f"v{n},train\n" for n in range(6))
    )
    runs = []
    for name, final_row in (("a", "t,30,45,close\n"), ("b", "t,30,200,bleeding\n")):
        write_text_file(
            tmp_path / name / "phases.csv",
            f"video,start_s,end_s,phase\n{training_rows}t,0,30,open\n{final_row}",
        )
        settings = [
            *TINY_OVERRIDES,
            f"split.file={split}",
            "forecast.steps=20",
            "forecast.backbone=tcn",
        ]
        runs.append(
            train_recipe("rsd-labels", tmp_path / name, tmp_path / f"run-{name}", *settings)
        )
    paths = list(runs[0].glob("predictions/*/t.csv"))
    assert len(paths) == 7
    for path in paths:
        first, second = (
            np.loadtxt(csv_path, delimiter=",", skiprows=1)[:30]
            for csv_path in (path, runs[1] / path.relative_to(runs[0]))
        )
        np.testing.assert_allclose(first, second, atol=0.011)


@pytest.mark.parametrize("target", ["auto", "none"])
@pytest.mark.slow
def test_rsd_trains_without_labels(videos, tmp_path, target):
    run = train_recipe("rsd", videos / "videos", tmp_path, *TINY_OVERRIDES, f"cnn.target={target}")
    assert ("val/phase-cnn/progress_mae" in read_metrics(run)) == (target == "auto")
    assert not (run / "predictions/phase-gt-mean").exists()
    for row in read_csv_rows(next((run / "predictions/forecast").iterdir())):
        assert list(row) == ["second", "rsd_s", "rsd_low_s", "rsd_high_s", "p_ends_soon"]
        assert 0 < float(row["rsd_low_s"]) <= float(row["rsd_s"]) <= float(row["rsd_high_s"])


@pytest.mark.slow
def test_rerun_reuses_current_stages_and_protects_results(trained, tmp_path):
    run = shutil.copytree(trained("rsd-paper"), tmp_path / "moved")
    command = ["run", run / "config.yaml", f"run.dir={run}"]
    original_mtimes, original_metrics = get_stage_mtimes(run), read_metrics(run)
    run_cli(*command, "data.workers=1")
    assert (get_stage_mtimes(run), read_metrics(run)) == (original_mtimes, original_metrics)
    with pytest.raises(UserError, match=r"of another config, with time_lstm.hidden=\d+\. "):
        run_cli(*command, "time_lstm.hidden=9")
    assert read_metrics(run) == original_metrics
    run_cli(*command, "time_lstm.hidden=9", "run.overwrite=true")
    new_stages = get_stage_mtimes(run).keys() - original_mtimes.keys()
    assert sorted(name[:-17] for name in new_stages) == ["test", "time-lstm"]
    assert read_metrics(run)["test/time-lstm/mae_s"] != original_metrics["test/time-lstm/mae_s"]


@pytest.mark.slow
def test_run_rejects_changed_labels_and_unrelated_directory(videos, tmp_path):
    root = shutil.copytree(videos, tmp_path / "data")
    run = train_recipe("rsd-baselines", root, tmp_path / "run")
    label_path = root / "phase_annotations/video01-phase.txt"
    write_text_file(label_path, label_path.read_text().replace("ClippingCutting", "Preparation"))
    with pytest.raises(UserError, match="finished results"):
        train_recipe("rsd-baselines", root, run)
    with pytest.raises(UserError, match="not a run's"):
        train_recipe(
            "rsd-baselines", root, write_text_file(tmp_path / "mine/config.yaml", "mine").parent
        )


@pytest.mark.slow
def test_early_stopping_keeps_best_weights_and_stays_stopped(videos, tmp_path):
    settings = [
        *TINY_OVERRIDES,
        "methods=[time-lstm]",
        "trainer.max_epochs=200",
        "time_lstm.lr=0.3",
    ]
    settings += ["time_lstm.patience=20", "time_lstm.keep_best=true", "time_lstm.schedule=constant"]
    run = train_recipe("rsd-labels", videos, tmp_path, *settings)
    history = read_csv_rows(run / "tables/history.csv")
    mae_history = [float(row["val/time-lstm/mae_s"]) for row in history]
    best_weights = load_weights(run)
    assert len(mae_history) == np.argmin(mae_history) + 21
    assert read_metrics(run)["val/time-lstm/mae_s"] == min(mae_history)
    next(run.glob("stages/time-lstm-*/done.json")).unlink()
    train_recipe("rsd-labels", videos, run, *settings)
    assert len(read_csv_rows(run / "tables/history.csv")) == len(mae_history)
    torch.testing.assert_close(load_weights(run), best_weights, rtol=0, atol=0)


def test_nan_loss_raises_run_error(masks, tmp_path):
    with pytest.raises(RunError, match="loss is not finite"):
        train_recipe(
            "anatomy-realtime", masks, tmp_path, *TINY_OVERRIDES, "seg.lr=1e30", "seg.batch_size=2"
        )
    assert not list(tmp_path.glob("stages/*/last.ckpt")) + list(tmp_path.glob("metrics.json"))


@pytest.mark.slow
def test_validation_metrics_are_independent_of_batch_size(trained, masks, tmp_path):
    source_run = trained("anatomy")
    frozen_settings = [
        *TINY_OVERRIDES,
        "data.classes=[liver,tool]",
        f"model.init_from={source_run}",
        "seg.lr=1e-30",
    ]
    metrics = [
        read_metrics(
            train_recipe(
                "anatomy",
                masks,
                tmp_path / str(batch_size),
                *frozen_settings,
                f"seg.batch_size={batch_size}",
            )
        )
        for batch_size in (1, 8)
    ]
    for key in ("val/iou", "test/iou"):
        assert metrics[0][key] == metrics[1][key] == pytest.approx(read_metrics(source_run)[key])
    assert metrics[0]["test/iou"] > 0
    assert score_predictions("masks", masks, source_run)["iou"] == pytest.approx(
        read_metrics(source_run)["test/iou"]
    )


def test_init_from_rejects_model_trained_on_test_surgeries(trained, masks, tmp_path):
    with pytest.raises(UserError, match="was trained or validated on s"):
        train_recipe(
            "anatomy",
            masks,
            tmp_path,
            *TINY_OVERRIDES,
            "split.folds=2",
            f"model.init_from={trained('anatomy')}",
        )


def test_init_from_rejects_run_without_matching_network(trained, videos, masks, tmp_path):
    with pytest.raises(UserError, match=r"no network of .* \(phase-cnn\) can start"):
        train_recipe(
            "rsd-labels",
            videos,
            tmp_path,
            *TINY_OVERRIDES,
            f"model.init_from={trained('phase-cnn')}",
        )
    with pytest.raises(UserError, match=r"no network of .* \(seg-00, seg-01\) can start"):
        train_recipe(
            "anatomy",
            masks,
            tmp_path,
            *TINY_OVERRIDES,
            f"model.init_from={trained('anatomy-paper-single')}",
        )


def test_evaluate_scores_new_dataset_and_rejects_training_video(trained, videos, tmp_path):
    run, other_root = trained("rsd-paper"), tmp_path / "other"
    run_cli("synth", "cholec80", other_root, "--videos=2", "--seconds=60", "--seed=5")
    allow_id_collisions = "data.unrelated_ids=true"
    run_cli(
        "evaluate",
        run,
        f"data.root={other_root}",
        f"run.dir={tmp_path / 'out'}",
        allow_id_collisions,
    )
    assert len(json.loads((tmp_path / "out/run.json").read_text())["test_cases"]) == 2
    assert read_metrics(tmp_path / "out")["test/time-lstm/mae_s"] > 0
    training_video = next(
        row["case"] for row in read_csv_rows(run / "splits.csv") if row["split"] == "train"
    )
    shutil.copy(videos / "videos" / f"{training_video}.mp4", other_root / "videos/renamed.mp4")
    with pytest.raises(UserError, match="trained or validated on renamed"):
        run_cli("evaluate", run, f"data.root={other_root / 'videos'}", f"run.dir={tmp_path / 'no'}")


def test_evaluate_reproduces_test_iou_on_original_split(trained, masks, tmp_path):
    run = trained("anatomy")
    run_cli(
        "evaluate",
        run,
        f"data.root={masks}",
        f"split.file={run / 'splits.csv'}",
        f"run.dir={tmp_path / 'seg'}",
    )
    assert read_metrics(tmp_path / "seg")["test/iou"] == read_metrics(run)["test/iou"]
