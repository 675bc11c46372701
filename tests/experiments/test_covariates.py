"""Covariates and label-only surgeries, from the input table to a bundle, on synthetic data."""

import json
import shutil

import numpy as np
import pytest
import torch

from fake_wandb_server import serve_fake_wandb
from helpers import (
    KEEP_CHECKPOINTS_FAULT,
    assert_exit_success,
    assert_same_rows,
    load_weights,
    read_csv_rows,
    read_metrics,
    run_cli,
    start_cli_process,
    train_recipe,
    write_text_file,
)
from helpers import TIMELINE_PHASES as PHASES
from lapsight.core.errors import UserError
from lapsight.datamodules import SequenceDataModule, sequences
from lapsight.inference import load
from lapsight.processing.covariates import encode_covariates

DURATION_SCALE_BY_SURGEON = {"dr-quick-name": 1, "dr-slow-name": 3}
TRAIN_NUMBERS, TEST_NUMBERS = range(20), range(20, 28)
COVARIATES_OVERRIDE = "data.facts=[surgeon,weight]"
SMALL_MODEL_OVERRIDES = [
    "methods=[elapsed-median,forecast]",
    "forecast.hidden=16",
    "forecast.members=2",
    "forecast.steps=20",
]


def write_covariates(root, **row_overrides):
    lines = ["video,surgeon,weight,outcome"]
    for number in (*TRAIN_NUMBERS, *TEST_NUMBERS):
        default_row = f"{list(DURATION_SCALE_BY_SURGEON)[number % 2]},{60.12345 + number},good"
        lines.append(f"op{number},{row_overrides.get(f'op{number}', default_row)}")
    write_text_file(root / "facts.csv", "\n".join(lines))


def write_surgeries(root, numbers, prefix="op"):
    """Write labels and noisy one-hot phase features. Odd `numbers` last three times as long."""
    lines = ["video,start_s,end_s,phase"]
    (root / "features").mkdir(parents=True)
    for number in numbers:
        rng = np.random.default_rng(number)
        durations_s = (
            rng.integers(60, 140, 4) * list(DURATION_SCALE_BY_SURGEON.values())[number % 2]
        )
        boundaries_s = [0, *durations_s.cumsum()]
        lines += [
            f"{prefix}{number},{boundaries_s[index]},{boundaries_s[index + 1]},{phase}"
            for index, phase in enumerate(PHASES)
        ]
        features = np.eye(4).repeat(durations_s, 0) + rng.normal(0, 0.2, (boundaries_s[-1], 4))
        np.save(root / "features" / f"{prefix}{number}.npy", features.astype(np.float32))
    write_text_file(root / "phases.csv", "\n".join(lines))
    return root


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    root = write_surgeries(tmp_path_factory.mktemp("data"), [*TRAIN_NUMBERS, *TEST_NUMBERS])
    write_covariates(root)
    split_rows = [
        f"op{number},{'train' if number in TRAIN_NUMBERS else 'test'}"
        for number in (*TRAIN_NUMBERS, *TEST_NUMBERS)
    ]
    write_text_file(root / "split.csv", "\n".join(["video,split", *split_rows]))
    return root


def train_forecast(root, run_directory, *settings, epochs=2):
    base_settings = [
        *SMALL_MODEL_OVERRIDES,
        f"split.file={root}/split.csv",
        f"trainer.max_epochs={epochs}",
    ]
    return train_recipe("rsd-features", root, run_directory, *base_settings, *settings)


def are_weights_equal(first, second):
    return first.keys() == second.keys() and all(
        torch.equal(first[key], second[key]) for key in first
    )


@pytest.fixture(scope="module")
def run(data_root, tmp_path_factory):
    return train_forecast(data_root, tmp_path_factory.mktemp("run"), COVARIATES_OVERRIDE, epochs=60)


@pytest.fixture(scope="module")
def bundle(run, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("bundle")
    run_cli("export", run, "--out", output_directory)
    return output_directory


@pytest.mark.slow
def test_covariates_reduce_forecast_error(run):
    metrics = read_metrics(run)
    gain_s = metrics["test/forecast-no-facts/mae_s"] - metrics["test/forecast/mae_s"]
    assert metrics["test/facts/gain_s"] == pytest.approx(gain_s)
    assert metrics["test/facts/gain_first_minute_s"] > 100


@pytest.mark.slow
def test_report_shows_covariate_gain_and_types(run):
    page = (run / "report.html").read_text()
    assert "Gain from the covariates" in page
    assert "The fact surgeon is a category" in page
    assert "The fact weight is a number" in page


@pytest.mark.slow
def test_surgeon_median_uses_training_surgeries_of_that_surgeon(data_root, run):
    durations_s = [
        len(np.load(data_root / f"features/op{number}.npy")) for number in TRAIN_NUMBERS[1::2]
    ]
    predicted = read_csv_rows(run / "predictions/surgeon-median/op21.csv")
    assert float(predicted[100]["rsd_s"]) == np.median(durations_s) - 100


def test_weights_depend_only_on_selected_training_covariates(data_root, tmp_path):
    root = shutil.copytree(data_root, tmp_path / "data")
    before = train_forecast(root, tmp_path / "before", COVARIATES_OVERRIDE)
    write_covariates(root, op0="dr-quick-name,60.12345,bad", op20="7,400,", op21=",,")
    after = train_forecast(root, tmp_path / "after", COVARIATES_OVERRIDE)
    assert are_weights_equal(load_weights(after), load_weights(before))
    for method in ("surgeon-median", "elapsed-median"):  # op20's surgeon is not in the training set
        assert (
            read_csv_rows(after / f"predictions/{method}/op20.csv")[0]
            == read_csv_rows(before / "predictions/elapsed-median/op20.csv")[0]
        )
    assert read_metrics(after)["test/forecast/mae_s"] != read_metrics(before)["test/forecast/mae_s"]
    with pytest.raises(UserError, match=r"run\.overwrite"):
        train_forecast(root, before, COVARIATES_OVERRIDE)
    assert read_metrics(
        train_forecast(root, before, COVARIATES_OVERRIDE, "run.overwrite=true")
    ) == read_metrics(after)
    write_covariates(root, op0="dr-slow-name,60.12345,good")
    assert not are_weights_equal(
        load_weights(train_forecast(root, before, COVARIATES_OVERRIDE, "run.overwrite=true")),
        load_weights(after),
    )


def test_prediction_reuses_training_covariate_scaling(data_root, tmp_path, monkeypatch):
    """In a random split, the forecast also trains on validation surgeries; the baselines do not."""
    recorded_covariates = []

    def record_and_encode(covariates, values):
        recorded_covariates.append(covariates)
        return encode_covariates(covariates, values)

    monkeypatch.setattr(sequences, "encode_covariates", record_and_encode)
    settings = [
        *SMALL_MODEL_OVERRIDES,
        COVARIATES_OVERRIDE,
        "split.folds=1",
        "trainer.max_epochs=1",
    ]
    run = train_recipe("rsd-features", data_root, tmp_path, *settings)
    assert load(run).facts == recorded_covariates[-1]


@pytest.mark.slow
def test_ablated_forecast_matches_run_without_covariates(data_root, tmp_path):
    with_covariates, without_covariates = (
        train_forecast(data_root, tmp_path / "told", COVARIATES_OVERRIDE),
        train_forecast(data_root, tmp_path / "plain"),
    )
    assert (
        read_metrics(with_covariates)["test/forecast-no-facts/mae_s"]
        == read_metrics(without_covariates)["test/forecast/mae_s"]
    )


@pytest.mark.slow
def test_predict_with_covariates_matches_test_predictions(data_root, run, bundle, tmp_path):
    expected = read_csv_rows(run / "predictions/forecast/op21.csv")
    value_options = ["--fact", "Surgeon=DR-SLOW-NAME", "--fact", "weight=81,12345"]
    run_cli(
        "predict",
        bundle,
        data_root / "features/op21.npy",
        "--out",
        tmp_path / "one",
        *value_options,
    )
    assert_same_rows(read_csv_rows(tmp_path / "one/op21.csv"), expected)
    table_options = ["--facts", data_root / "facts.csv"]
    run_cli("predict", run, data_root / "features", "--out", tmp_path / "all", *table_options)
    for name in ("op20.csv", "op21.csv"):
        assert_same_rows(
            read_csv_rows(tmp_path / "all" / name),
            read_csv_rows(run / "predictions/forecast" / name),
        )


@pytest.mark.slow
def test_predictor_reset_sets_covariates_per_surgery(data_root, run, bundle):
    expected = read_csv_rows(run / "predictions/forecast/op21.csv")
    predictor = load(bundle, facts={"surgeon": "dr-slow-name"})
    predictor.reset({"weight": np.float64(81.12345)})
    streamed_rows = [
        predictor.push_features(row).as_row() for row in np.load(data_root / "features/op21.npy")
    ]
    assert_same_rows(streamed_rows, expected)
    predictor.reset()
    with pytest.raises(UserError, match=r"needs the fact\(s\) weight\."):
        predictor.push_features(np.zeros(4))


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        ([], r"needs the fact\(s\) surgeon, weight. Give --fact surgeon=VALUE"),
        (["surgeon=1"], r"needs the fact\(s\) weight"),
        (["surgon=1", "weight=70"], "no covariate 'surgon'. Did you mean surgeon?"),
        (["surgeon=1", "weight=heavy"], "weight: 'heavy' is not a number"),
        (["surgeon"], "Write --fact name=value"),
        (["surgeon=1", "Surgeon=2", "weight=70"], "given twice"),
    ],
)
@pytest.mark.slow
def test_predict_rejects_invalid_covariates_before_writing(
    data_root, bundle, tmp_path, assignments, message
):
    options = [f"--fact={assignment}" for assignment in assignments]
    with pytest.raises(UserError, match=message):
        run_cli("predict", bundle, data_root / "features", "--out", tmp_path / "out", *options)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_unseen_category_is_treated_as_missing_with_warning(bundle, capsys):
    def predict_first_second(**options):
        return load(bundle, **options).push_features(np.eye(4)[0])

    expected = predict_first_second(facts={"surgeon": None, "weight": float("nan")})
    assert predict_first_second(facts={"surgeon": "Dr New", "weight": ""}) == expected
    assert "No training surgery had the surgeon 'dr new'" in capsys.readouterr().err


@pytest.mark.slow
def test_ablated_forecast_requires_no_covariates(bundle):
    assert load(bundle, method="forecast-no-facts").push_features(np.eye(4)[0]).rsd_s > 0


@pytest.mark.slow
def test_evaluate_reads_covariates_of_evaluated_dataset(data_root, run, tmp_path):
    settings = [
        f"data.root={data_root}",
        f"split.file={data_root}/split.csv",
        f"run.dir={tmp_path}",
    ]
    run_cli("evaluate", run, *settings)
    for key in ("test/forecast/mae_s", "test/surgeon-median/mae_s", "test/facts/gain_s"):
        assert read_metrics(tmp_path)[key] == pytest.approx(read_metrics(run)[key])


@pytest.mark.slow
def test_covariate_values_are_absent_from_wandb_and_checkpoints(data_root, tmp_path):
    settings = [
        *SMALL_MODEL_OVERRIDES,
        COVARIATES_OVERRIDE,
        f"data.root={data_root}",
        f"run.dir={tmp_path}",
        "split.folds=1",
    ]
    with serve_fake_wandb() as server:
        command = ["run", "rsd-features", *settings, "trainer.max_epochs=1"]
        assert_exit_success(
            start_cli_process(*command, fault=KEEP_CHECKPOINTS_FAULT, **server.client_environment)
        )
    request_bytes = b"\n".join(server.received_requests)
    assert b"test/facts/gain_s" in request_bytes
    checkpoint_bytes = b"".join(path.read_bytes() for path in tmp_path.glob("stages/*/last.ckpt"))
    assert b"surgeon:category" in checkpoint_bytes
    assert b"dr-quick-name" not in request_bytes + checkpoint_bytes
    assert not any(
        f"{60 + number}.12345".encode() in request_bytes
        for number in (*TRAIN_NUMBERS, *TEST_NUMBERS)
    )


@pytest.mark.parametrize("setting", [COVARIATES_OVERRIDE, "data.label_only=elsewhere"])
def test_phase_recipe_rejects_unused_auxiliary_data(data_root, tmp_path, setting):
    with pytest.raises(UserError, match=f"{setting.partition('=')[0]}: .*Add"):
        train_recipe("phase", data_root, tmp_path, "data.inputs=features", setting)


@pytest.mark.slow
def test_label_only_surgeries_are_trained_on_and_checked_for_leakage(data_root, tmp_path):
    label_only_root = write_surgeries(tmp_path / "others", range(100, 110))
    labels = (label_only_root / "phases.csv").read_text()
    clean_run = train_forecast(data_root, tmp_path / "clean", f"data.label_only={label_only_root}")
    assert not are_weights_equal(
        load_weights(clean_run), load_weights(train_forecast(data_root, tmp_path / "plain"))
    )

    duplicates_path = (
        write_surgeries(tmp_path / "copies", [TEST_NUMBERS[0], TRAIN_NUMBERS[0]], "copy")
        / "phases.csv"
    )
    duplicate_rows = duplicates_path.read_text().partition("\n")[2]
    leaky_root = write_text_file(
        tmp_path / "leaky/phases.csv", f"{labels}\n{duplicate_rows}\nOP-21,0,99,access\n"
    ).parent
    run = train_forecast(data_root, tmp_path / "run", f"data.label_only={leaky_root}")
    assert are_weights_equal(load_weights(run), load_weights(clean_run))
    protocol = json.loads((run / "run.json").read_text())["protocol"]
    assert "trained on 10 surgeries with labels only" in protocol
    assert "3 more were left out" in protocol

    with pytest.raises(UserError, match="trained or validated on op100"):
        run_cli("evaluate", run, f"data.root={label_only_root}", f"run.dir={tmp_path}/evaluated")
    with pytest.raises(UserError, match="is in the data set too"):
        train_forecast(data_root, tmp_path / "same", f"data.label_only={data_root}")
    write_text_file(leaky_root / "phases.csv", labels.replace("closure", "suturing"))
    with pytest.raises(UserError, match="has the phases suturing"):
        train_forecast(data_root, tmp_path / "other", f"data.label_only={leaky_root}")


def test_datamodule_accepts_covariates_and_label_only_surgeries(data_root, tmp_path):
    label_only_root = write_surgeries(tmp_path, range(100, 110))
    baseline = SequenceDataModule(data_root, "features")
    extended = SequenceDataModule(
        data_root, "features", facts=["surgeon", "weight"], label_only=label_only_root
    )
    assert extended.info.width == baseline.info.width + 4
    assert extended.train_items == baseline.train_items + 10
    assert {
        inputs.shape[1] for batch in extended.train_dataloader() for inputs in batch.inputs
    } == {extended.info.width}
    assert extended.hparams["label_only"] == str(label_only_root)


@pytest.mark.parametrize("recipe", ["rsd-features", "rsd-paper"])
@pytest.mark.slow
def test_feature_recipes_report_paper_methods(data_root, tmp_path, recipe):
    settings = [
        "phase_lstm.hidden=4",
        "time_lstm.hidden=4",
        "trainer.max_epochs=1",
        "split.folds=1",
    ]
    run = train_recipe(recipe, data_root, tmp_path, "data.inputs=features", *settings)
    methods = {row["method"] for row in read_csv_rows(run / "tables/mae.csv")}
    assert methods >= {"phase-gt-mean", "phase-lstm-mean", "phase-lstm-median", "time-lstm"}
    assert ("forecast" in methods) == (recipe == "rsd-features")


@pytest.fixture(scope="module")
def covariate_run(data_root, tmp_path_factory):
    return train_forecast(data_root, tmp_path_factory.mktemp("covariates"), COVARIATES_OVERRIDE)


@pytest.mark.slow
def test_prediction_rejects_a_covariate_in_another_unit(covariate_run):
    with pytest.raises(UserError, match="weight=70000 is over the plausible limit"):
        load(covariate_run, facts={"weight": 70_000})


@pytest.mark.slow
def test_prediction_reports_a_clipped_covariate(covariate_run, capsys):
    load(covariate_run, facts={"weight": 100, "surgeon": None}).push_features(np.zeros(4))
    assert "weight=100 is over 3 SDs" in capsys.readouterr().err


def test_run_rejects_a_test_covariate_in_another_unit(data_root, tmp_path):
    root = shutil.copytree(data_root, tmp_path / "data")
    write_covariates(root, op25="dr-slow-name,85000,good")
    with pytest.raises(UserError, match="'op25': weight=85000"):
        train_forecast(root, tmp_path / "run", COVARIATES_OVERRIDE)


@pytest.mark.parametrize(
    "convert", [lambda seconds: 25 * seconds, lambda seconds: round(seconds / 60), np.log]
)
def test_covariate_that_equals_the_outcome_is_rejected(data_root, tmp_path, convert):
    root = shutil.copytree(data_root, tmp_path / "data")
    durations_s = {row["video"]: int(row["end_s"]) for row in read_csv_rows(root / "phases.csv")}
    lines = [f"{name},{convert(duration_s)}" for name, duration_s in durations_s.items()]
    write_text_file(root / "facts.csv", "\n".join(["video,length", "op0,0", *lines[1:]]))
    with pytest.raises(UserError, match="length has a correlation"):
        train_forecast(root, tmp_path / "run", "data.facts=[length]")


@pytest.mark.slow
def test_bundle_distinguishes_surgeons_without_storing_names(covariate_run, tmp_path):
    run_cli("export", covariate_run, "--out", tmp_path)
    assert not any(b"-name" in path.read_bytes() for path in tmp_path.iterdir())
    from_run, from_bundle = (
        [
            load(model, facts={"surgeon": name, "weight": 70}).push_features(np.zeros(4)).rsd_s
            for name in (*DURATION_SCALE_BY_SURGEON, "new")
        ]
        for model in (covariate_run, tmp_path)
    )
    assert from_bundle == pytest.approx(from_run, abs=0.1)
    assert len(set(from_bundle)) == 3
