import shutil

import numpy as np
import pytest

from helpers import (
    TINY_OVERRIDES,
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

SETTINGS = [
    *("data.inputs=annotations", "split.folds=1", "anticipation.horizons_min=[0.5,1]"),
    *("anticipation.hidden=16", "anticipation.members=2", "anticipation.steps=40"),
]


@pytest.fixture(scope="module")
def signalled(tmp_path_factory):
    """Timelines in which `signal` starts 40 s before `finish`, at an unpredictable time."""
    rng, rows = np.random.default_rng(0), ["video,start_s,end_s,phase"]
    for number in range(12):
        start_s, tail_s = rng.integers(70, 300), rng.integers(20, 60)
        times_s = [0, start_s, start_s + 40, start_s + 40 + tail_s]
        for index, phase in enumerate(("start", "signal", "finish")):
            rows.append(f"op{number},{times_s[index]},{times_s[index + 1]},{phase}")
    return write_text_file(tmp_path_factory.mktemp("signal") / "phases.csv", "\n".join(rows)).parent


@pytest.fixture(scope="module")
def annotation_run(signalled, tmp_path_factory):
    settings = [
        *SETTINGS,
        "trainer.max_epochs=120",
        "anticipation.stretch=0",
        "anticipation.lr=0.03",
    ]
    return train_recipe("anticipation", signalled, tmp_path_factory.mktemp("run"), *settings)


def load_table(path):
    return np.loadtxt(path, delimiter=",", skiprows=1)


def test_signalled_phase_is_anticipated(annotation_run):
    errors = {
        (row["event"], row["horizon_min"]): float(row["wmae"])
        for row in read_csv_rows(annotation_run / "tables/events.csv")
    }
    assert errors["finish", "0.5"] < 0.04 < errors["signal", "0.5"]
    metrics = read_metrics(annotation_run)
    assert metrics["test/phases/wmae_1min"] < metrics["test/mean-hist/phases/wmae_1min"]
    assert "Time until finish" in (annotation_run / "report.html").read_text()


def test_pushed_annotations_equal_test_predictions(annotation_run, signalled):
    path = next(annotation_run.glob("predictions/anticipation/*.csv"))
    predictor = load(annotation_run)
    rows = [
        predictor.push_annotations(span["phase"]).as_row()
        for span in read_csv_rows(signalled / "phases.csv")
        if span["video"] == path.stem
        for _ in range(int(span["start_s"]), int(span["end_s"]))
    ]
    expected = ["second", "signal_0.5min", "signal_1min", "finish_0.5min", "finish_1min"]
    assert list(rows[0]) == list(read_csv_rows(path)[0]) == expected
    np.testing.assert_allclose([[*row.values()] for row in rows], load_table(path), atol=0.002)
    assert predictor.format_caption(rows[0] | {"signal_1min": 1, "finish_1min": 0.5}) == [
        "finish in 0:30"
    ]


def test_annotation_model_takes_no_video(annotation_run, videos, tmp_path):
    with pytest.raises(UserError, match="cannot predict from frames"):
        run_cli("predict", annotation_run, videos / "videos/video01.mp4", "--out", tmp_path)


def test_score_evaluate_and_compare_agree_with_run(annotation_run, signalled, tmp_path):
    expected = {k: v for k, v in read_metrics(annotation_run).items() if k.startswith("test/")}
    scores = score_predictions("anticipation", signalled, annotation_run)
    assert scores["test/phases/wmae_1min"] == expected["test/phases/wmae_1min"]
    settings = [f"data.root={signalled}", f"split.file={annotation_run / 'splits.csv'}"]
    run_cli("evaluate", annotation_run, *settings, f"run.dir={tmp_path / 'evaluation'}")
    assert read_metrics(tmp_path / "evaluation") == expected
    external = shutil.copytree(annotation_run / "predictions/anticipation", tmp_path / "copy")
    run_cli("compare", annotation_run, external, "--out", tmp_path / "table.csv")
    rows = read_csv_rows(tmp_path / "table.csv")
    first, second = (row["mean"] for row in rows if row["metric"] == "test/phases/wmae_1min")
    assert first == second


def test_skipped_seconds_ignore_later_frame(trained):
    predictor, rows = load(trained("anticipation")), []
    for value in (40, 250):
        predictor.reset()
        predictor.push(np.full((32, 32, 3), 100, np.uint8))
        results = predictor.advance(np.full((32, 32, 3), value, np.uint8), 3)
        rows.append([result.as_row() for result in results])
    assert rows[0][:2] == rows[1][:2]
    assert rows[0][2] != rows[1][2]


def test_warm_start_keeps_own_region_weights(annotation_run, signalled, tmp_path):
    settings = [*SETTINGS, "anticipation.horizons_min=[1,2]", "trainer.max_epochs=1"]
    cold = train_recipe("anticipation", signalled, tmp_path / "cold", *settings)
    settings.append(f"model.init_from={annotation_run}")
    warm = train_recipe("anticipation", signalled, tmp_path / "warm", *settings)
    key = "anticipation median_weights"
    assert load_weights(warm)[key].equal(load_weights(cold)[key])


def test_predictions_are_causal(signalled, tmp_path):
    """A test surgery's later phases, even an unknown one, change no earlier prediction."""
    subsets = "".join(f"op{number},train\n" for number in range(12))
    split = write_text_file(tmp_path / "split.csv", f"video,split\nt,test\n{subsets}")
    tables = []
    for name, final_row in (("a", "t,90,100,signal"), ("b", "t,90,400,bleeding")):
        table = f"{(signalled / 'phases.csv').read_text()}\nt,0,90,start\n{final_row}"
        root = write_text_file(tmp_path / name / "phases.csv", table).parent
        settings = [*SETTINGS, f"split.file={split}", "trainer.max_epochs=2"]
        run = train_recipe("anticipation", root, tmp_path / f"run-{name}", *settings)
        tables.append(load_table(run / "predictions/anticipation/t.csv"))
    np.testing.assert_allclose(tables[0][:90], tables[1][:90], atol=0.0011)
    assert not np.allclose(tables[0][90:100], tables[1][90:100], atol=0.0011)


@pytest.mark.slow
def test_run_and_bundle_predict_video_as_in_test(trained, videos, tmp_path):
    run = trained("anticipation")
    run_cli("export", run, "--out", tmp_path / "bundle")
    expected = next(run.glob("predictions/anticipation/*.csv"))
    assert list(read_csv_rows(expected)[0])[:3] == ["second", "Bipolar_0.1min", "Bipolar_0.2min"]
    for model in (run, tmp_path / "bundle"):
        output_directory = tmp_path / f"from-{model.name}"
        options = ["--out", output_directory, "--overlay", "--also", trained("tools")]
        run_cli("predict", model, videos / f"videos/{expected.stem}.mp4", *options)
        actual = load_table(output_directory / expected.name)
        np.testing.assert_allclose(actual[:, :-7], load_table(expected), atol=0.002)
    assert score_predictions("anticipation", videos, output_directory)["videos"] == 1
    assert score_predictions("classification", videos, output_directory)["videos"] == 1


@pytest.mark.parametrize(("width", "has_probe"), [(4, False), (80, True)])
def test_feature_files_are_predicted_as_in_test(tmp_path, width, has_probe):
    root, rng = write_timelines(tmp_path / "data"), np.random.default_rng(0)
    (root / "features").mkdir()
    for row in read_csv_rows(root / "phases.csv")[3::4]:
        features = rng.random((int(row["end_s"]), width), np.float32)
        np.save(root / f"features/{row['video']}.npy", features)
    settings = [*SETTINGS, "data.inputs=features", "trainer.max_epochs=1"]
    run = train_recipe("anticipation", root, tmp_path / "run", *settings)
    assert (run / "models/fold0/probe.pt").exists() == has_probe
    run_cli("predict", run, root / "features", "--out", tmp_path / "out")
    expected = next(run.glob("predictions/anticipation/*.csv"))
    np.testing.assert_equal(load_table(tmp_path / "out" / expected.name), load_table(expected))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("anticipation.backbone=bilstm", "reads later seconds"),
        ("anticipation.horizons_min=[2,2]", "different numbers of minutes"),
        ("anticipation.horizons_min=[]", "different numbers of minutes"),
        ("anticipation.loss=pinball", "has a fixed loss"),
        ("data.targets=[finsh]", "has no label 'finsh'. Did you mean"),
    ],
)
def test_invalid_setting_is_rejected(signalled, tmp_path, setting, message):
    with pytest.raises(UserError, match=message):
        train_recipe("anticipation", signalled, tmp_path, *SETTINGS, setting)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("second,finish_1min\n0,45\n", "outside 0 to 1. Check its unit"),
        ("second,finish_1min\n0,1\n", "lasts 1 s"),
        ("second,finish\n0,1\n", "columns such as Clipper_5min"),
        ("second,finish_1min,signal_2min\n0,1,1\n", "has no column 'finish_2min'"),
    ],
)
def test_invalid_predictions_are_rejected(signalled, tmp_path, content, message):
    write_text_file(tmp_path / "op0.csv", content)
    with pytest.raises(UserError, match=message):
        score_predictions("anticipation", signalled, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "metric", "key"),
    [("anticipation", "val/wmae", "anticipation.lr"), ("tools", "val/map", "cnn.lr")],
)
def test_sweep_ranks_trials_by_validation_metric(videos, tmp_path, recipe, metric, key):
    sweep = write_text_file(
        tmp_path / "sweep.yaml",
        f"method: grid\nmetric: {{name: {metric}}}\nparameters:\n  {key}: {{values: [0.01]}}\n"
        f'command: [lapsight, run, {recipe}, "${{args_no_hyphens}}"]',
    )
    run_cli("sweep", sweep, f"data.root={videos}", f"run.dir={tmp_path / 'out'}", *TINY_OVERRIDES)
    assert "lr: 0.01" in (tmp_path / "out/best.yaml").read_text()
