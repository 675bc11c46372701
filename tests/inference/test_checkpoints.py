"""A checkpoint of a built-in module from a plain Trainer is a model."""

import numpy as np
import pytest
import torch
from lightning import Trainer
from PIL import Image

from helpers import TINY_OVERRIDES, read_csv_rows, read_metrics, run_cli, train_recipe
from lapsight.core.errors import UserError
from lapsight.core.files import to_json
from lapsight.datamodules import AnatomyDataModule, FrameDataModule, SequenceDataModule
from lapsight.inference import load
from lapsight.lightning_modules import MultiDecoderSeg, PhaseCNN, SequenceLSTM
from lapsight.sources import PreparedSurgeries
from lapsight.sources.splits.files import write_split

ENCODER = {"encoder": "test_resnet", "pretrained": False, "lr": 1e-2}


def build_trainer(**options):
    return Trainer(
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def fit_and_save(module, data, directory, epochs=2):
    trainer = build_trainer(max_epochs=epochs)
    trainer.fit(module, data)
    trainer.save_checkpoint(directory / "model.ckpt")
    write_split(directory / "split.csv", [data.fold])
    return trainer, module, data, directory / "model.ckpt"


def evaluate_checkpoint(checkpoint, root, directory):
    split = f"split.file={checkpoint.with_name('split.csv')}"
    run_cli("evaluate", checkpoint, f"data.root={root}", split, f"run.dir={directory}")
    return read_metrics(directory)


@pytest.fixture(scope="module")
def segmentation(masks, tmp_path_factory):
    torch.manual_seed(0)
    data = AnatomyDataModule(masks, (32, 32), classes=["liver", "tool"], batch_size=2, seed=0)
    module = MultiDecoderSeg.for_data(data, **ENCODER)
    return fit_and_save(module, data, tmp_path_factory.mktemp("segmentation"), epochs=6)


@pytest.fixture(scope="module")
def frames(videos, tmp_path_factory):
    torch.manual_seed(0)
    data = FrameDataModule(videos, (32, 32), seed=0)
    module = PhaseCNN.for_data(data, **ENCODER | {"lr": 3e-3})
    return fit_and_save(module, data, tmp_path_factory.mktemp("cnn"), epochs=8)


@pytest.fixture(scope="module")
def features(timelines, tmp_path_factory):
    """Noisy one-hot phases, as a data set of features."""
    root = (timelines / "phases.csv").copy_into(tmp_path_factory.mktemp("features")).parent
    (root / "features").mkdir()
    rng = np.random.default_rng(0)
    for name, surgery in PreparedSurgeries(timelines, "phases").dataset.surgeries.items():
        rows = np.eye(4)[surgery.phases] + rng.normal(0, 0.6, (surgery.duration_s, 4))
        np.save(root / "features" / f"{name}.npy", rows.astype(np.float32))
    return root


@pytest.fixture(scope="module", params=["rsd", "quantiles", "phase"])
def sequence(request, features, tmp_path_factory):
    torch.manual_seed(0)
    data = SequenceDataModule(features, "features", steps=30, seed=0)
    module = SequenceLSTM.for_data(data, request.param, hidden=8)
    return fit_and_save(module, data, tmp_path_factory.mktemp("sequence"), epochs=15)


@pytest.mark.slow
def test_segmentation_bundle_equals_trainer_predict(segmentation, masks, tmp_path):
    trainer, module, data, checkpoint = segmentation
    run_cli("export", checkpoint, "--out", tmp_path / "bundle")
    run_cli("predict", tmp_path / "bundle", masks / "images", "--out", tmp_path / "out")
    pairs = [
        (mask, np.array(Image.open(tmp_path / "out" / structure / f"{name}.png")) > 0)
        for batch in trainer.predict(module, data)
        for name, result in zip(batch.names, batch.results, strict=True)
        for structure, mask in result.masks.items()
    ]
    expected, actual = np.array(pairs).swapaxes(0, 1)
    assert expected.shape == (18, 40, 48)
    assert 0.02 < expected.mean() < 0.5
    assert (actual == expected).all()


@pytest.mark.slow
def test_frame_bundle_equals_trainer_predict(frames, videos, tmp_path):
    trainer, module, data, checkpoint = frames
    run_cli("export", checkpoint, "--out", tmp_path / "bundle")
    name = data.fold.test[0]
    run_cli("predict", tmp_path / "bundle", videos / f"videos/{name}.mp4", "--out", tmp_path / "o")
    expected = [
        data.info.classes[logits.argmax()]
        for batch in trainer.predict(module, data)
        for surgery, logits in zip(batch.names, batch.logits, strict=True)
        if surgery == name
    ]
    assert len(set(expected)) > 1
    assert [row["phase"] for row in read_csv_rows(tmp_path / "o" / f"{name}.csv")] == expected


@pytest.mark.slow
def test_sequence_bundle_equals_trainer_predict(sequence, features, tmp_path):
    trainer, module, data, checkpoint = sequence
    run_cli("export", checkpoint, "--out", tmp_path / "bundle")
    expected = trainer.predict(module, data)[0][0]
    results = load(tmp_path / "bundle").whole_features(
        np.load(features / "features" / f"{expected.name}.npy")
    )
    assert expected.columns
    for column in expected.columns.keys() - {"probabilities", "phase"}:
        actual = [getattr(result, column) for result in results]
        assert actual == pytest.approx(expected.columns[column], abs=0.05)
    if "phase" in expected.columns:
        phases = [data.info.classes[index] for index in expected.columns["phase"]]
        assert [result.phase for result in results] == phases


def test_sequence_test_scores_equal_evaluate(sequence, features, tmp_path):
    trainer, module, data, checkpoint = sequence
    (logged,) = trainer.test(module, data, verbose=False)
    key = f"test/{load(checkpoint).method}/{module.metric_name}"
    expected = evaluate_checkpoint(checkpoint, features, tmp_path)[key]
    assert logged[f"test/{module.metric_name}"] == pytest.approx(expected, rel=1e-4)


def test_fit_calibrates_and_checkpoint_restores_it(sequence):
    _, module, _, checkpoint = sequence
    spec = module.spec
    assert spec.head == "rsd" or spec.calibrated_on or spec.phase_decoding
    assert SequenceLSTM.load_from_checkpoint(checkpoint).spec == spec


def test_segmentation_test_scores_equal_evaluate(segmentation, masks, tmp_path):
    trainer, module, data, checkpoint = segmentation
    (logged,) = trainer.test(module, data, verbose=False)
    expected = evaluate_checkpoint(checkpoint, masks, tmp_path)
    assert to_json(logged) == pytest.approx({key: expected[key] for key in logged})


def test_frame_test_scores_equal_evaluate(frames, videos, tmp_path):
    trainer, module, data, checkpoint = frames
    (logged,) = trainer.test(module, data, verbose=False)
    expected = evaluate_checkpoint(checkpoint, videos, tmp_path)["test/phase/accuracy"]
    assert logged["test/accuracy"] == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("per_class", [False, True])
def test_trainer_test_of_run_gives_its_postprocessed_scores(masks, tmp_path, per_class):
    settings = ["data.classes=[liver,tool]", "seg.lr=1e-2", "seg.batch_size=2"]
    settings += ["seg.validate_postprocessing=false", f"seg.per_class={per_class}"]
    run = train_recipe("anatomy-realtime", masks, tmp_path, *TINY_OVERRIDES, *settings)
    data = AnatomyDataModule(masks, (32, 32), classes=["liver", "tool"])
    (logged,) = build_trainer().test(MultiDecoderSeg.from_run(run), data, verbose=False)
    assert to_json(logged) == pytest.approx({key: read_metrics(run)[key] for key in logged})


@pytest.mark.parametrize("weights_only", [False, True])
def test_evaluate_rejects_training_surgeries_of_checkpoint(frames, videos, tmp_path, weights_only):
    frames[0].save_checkpoint(tmp_path / "a.ckpt", weights_only=weights_only)
    with pytest.raises(UserError, match="trained or validated on"):
        run_cli("evaluate", tmp_path / "a.ckpt", f"data.root={videos}", f"run.dir={tmp_path}/run")


def test_init_from_checkpoint_copies_weights_and_checks_leakage(frames, videos, tmp_path):
    _, module, _, checkpoint = frames
    settings = [*TINY_OVERRIDES, f"model.init_from={checkpoint}", "model.norm=auto", "cnn.lr=1e-30"]
    run = train_recipe("phase-cnn", videos, tmp_path / "a", *settings)
    weights = torch.load(run / "models/fold0/phase-cnn.pt")
    assert torch.equal(weights["head.weight"], module.net.head.weight)
    with pytest.raises(UserError, match="trained or validated on"):
        train_recipe("phase-cnn", videos, tmp_path / "b", *settings, "split.folds=4")


def test_extract_takes_checkpoint(frames, videos, tmp_path):
    run_cli("extract", frames[3], videos / "videos/video01.mp4", "--out", tmp_path)
    assert np.load(tmp_path / "video01.npy").shape[1] == frames[1].net.feature_width


def test_foreign_checkpoint_is_rejected(tmp_path):
    torch.save({"state_dict": {}}, tmp_path / "other.ckpt")
    with pytest.raises(UserError, match="no description of its model"):
        load(tmp_path / "other.ckpt")


def test_checkpoint_stores_no_covariate_category(timelines, tmp_path):
    (timelines / "phases.csv").copy_into(tmp_path)
    rows = "".join(f"op{n},{['meier', 'okafor'][n % 2]}\n" for n in range(1, 13))
    (tmp_path / "facts.csv").write_text(f"video,surgeon\n{rows}")
    data = SequenceDataModule(tmp_path, facts=["surgeon"])
    module = SequenceLSTM.for_data(data, "quantiles", hidden=4)
    trainer, *_, checkpoint = fit_and_save(module, data, tmp_path, epochs=1)
    assert b"okafor" not in checkpoint.read_bytes()
    expected = trainer.test(module, data, verbose=False)[0]["test/mae_s"]
    actual = evaluate_checkpoint(checkpoint, tmp_path, tmp_path / "run")["test/forecast/mae_s"]
    assert actual == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_also_merges_phase_and_duration_models(frames, trained, videos, tmp_path):
    video = videos / "videos/video01.mp4"
    models = {"phase": [frames[3]], "rsd": [trained("rsd")]}
    models["both"] = [frames[3], f"--also={trained('rsd')}"]
    for name, (model, *options) in models.items():
        run_cli("predict", model, video, "--out", tmp_path / name, *options)
    phase, rsd, both = (read_csv_rows(tmp_path / name / "video01.csv") for name in models)
    assert both == [rsd_row | phase_row for rsd_row, phase_row in zip(rsd, phase, strict=True)]
    assert both != rsd
