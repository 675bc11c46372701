"""Training provenance and leakage checks of weights, checkpoints, features and bundles."""

import shutil

import numpy as np
import pytest
import timm
import torch
from lightning import Trainer

from helpers import (
    TINY_OVERRIDES,
    read_csv_rows,
    reencode_video,
    run_cli,
    train_recipe,
    write_text_file,
)
from lapsight.core.errors import UserError
from lapsight.datamodules import AnatomyDataModule, SequenceDataModule
from lapsight.lightning_modules import MultiDecoderSeg

FEATURE_SETTINGS = [
    "data.inputs=features",
    "methods=[time-lstm]",
    "split.folds=1",
    "trainer.max_epochs=1",
]
PRETRAINED_SETTINGS = [*TINY_OVERRIDES, "model.pretrained=true", "model.norm=group"]
CAVEAT = "from elsewhere"
QUIET_TRAINER_OPTIONS = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
}


def write_swapped_split(run, path, first_subset, second_subset):
    """Write the split of `run` with two subsets exchanged."""
    swapped_subsets = {first_subset: second_subset, second_subset: first_subset}
    subsets = {
        row["case"]: row["split"].removesuffix("-cnn") for row in read_csv_rows(run / "splits.csv")
    }
    lines = [f"{name},{swapped_subsets.get(subset, subset)}" for name, subset in subsets.items()]
    return write_text_file(path, "\n".join(["video,split", *lines]))


def create_feature_dataset(model, videos, tmp_path):
    """Return the root of a dataset with individually copied feature files and no videos."""
    run_cli("extract", model, videos, "--out", tmp_path / "extracted")
    root = shutil.copytree(videos, tmp_path / "data", ignore=shutil.ignore_patterns("videos"))
    (root / "features").mkdir()
    for path in (tmp_path / "extracted").glob("*.npy"):
        shutil.copy(path, root / "features")
    return root


@pytest.fixture(scope="module")
def feature_root(trained, videos, tmp_path_factory):
    return create_feature_dataset(trained("rsd"), videos, tmp_path_factory.mktemp("features"))


@pytest.mark.parametrize(("subset", "role"), [("test", "test"), ("val", "validation")])
def test_features_reject_split_that_holds_out_extractor_training_data(
    trained, feature_root, tmp_path, subset, role
):
    split = write_swapped_split(trained("rsd"), tmp_path / "split.csv", "train", subset)
    with pytest.raises(UserError, match=f"extractor was trained.*are {role} surgeries"):
        train_recipe(
            "rsd-features", feature_root, tmp_path / "run", *FEATURE_SETTINGS, f"split.file={split}"
        )
    with pytest.raises(UserError, match="extractor was trained"):
        SequenceDataModule(feature_root, "features", split_file=split).setup("fit")


def test_features_on_original_split_have_no_caveat(trained, feature_root, tmp_path):
    split = f"split.file={trained('rsd')}/splits.csv"
    run = train_recipe("rsd-features", feature_root, tmp_path / "run", *FEATURE_SETTINGS, split)
    assert CAVEAT not in (run / "report.html").read_text()


def test_features_without_provenance_have_caveat(feature_root, tmp_path):
    root = shutil.copytree(feature_root, tmp_path / "data")
    for path in root.glob("features/*.npy"):
        np.save(path, np.load(path))
    run = train_recipe("rsd-features", root, tmp_path / "run", *FEATURE_SETTINGS)
    assert CAVEAT in (run / "report.html").read_text()


@pytest.mark.slow
def test_features_from_bundle_are_checked_for_leakage(trained, videos, tmp_path):
    run_cli("export", trained("rsd"), "--out", tmp_path / "bundle")
    root = create_feature_dataset(tmp_path / "bundle", videos, tmp_path)
    split = write_swapped_split(trained("rsd"), tmp_path / "split.csv", "train", "test")
    with pytest.raises(UserError, match="extractor was trained"):
        train_recipe(
            "rsd-features", root, tmp_path / "run", *FEATURE_SETTINGS, f"split.file={split}"
        )
    assert not any(b"video0" in path.read_bytes() for path in (tmp_path / "bundle").iterdir())


def test_features_of_renamed_reencoded_video_are_checked_for_leakage(trained, videos, tmp_path):
    subsets = {row["case"]: row["split"] for row in read_csv_rows(trained("rsd") / "splits.csv")}
    training_video = next(name for name, subset in subsets.items() if subset == "train-cnn")
    test_videos = [name for name, subset in subsets.items() if subset == "test"]
    root = tmp_path / "data"
    (root / "videos").mkdir(parents=True)
    for old_name, new_name in zip((training_video, *test_videos), "abc", strict=False):
        reencode_video(videos / f"videos/{old_name}.mp4", root / f"videos/{new_name}.mp4", 25)
    run_cli("extract", trained("rsd"), root, "--out", root / "features")
    split = write_text_file(tmp_path / "split.csv", "video,split\na,test\nb,train\nc,val\n")
    with pytest.raises(UserError, match="trained or validated on a, or on copies"):
        run_cli(
            "prepare", "rsd-features", f"data.root={root}", *FEATURE_SETTINGS, f"split.file={split}"
        )


def test_features_of_frozen_encoder_accept_any_split(videos, tmp_path):
    frozen_run = train_recipe(
        "rsd", videos, tmp_path / "frozen", *TINY_OVERRIDES, "cnn.target=none", "forecast.members=2"
    )
    root = create_feature_dataset(frozen_run, videos, tmp_path)
    split = write_swapped_split(frozen_run, tmp_path / "split.csv", "train", "test")
    run = train_recipe(
        "rsd-features", root, tmp_path / "run", *FEATURE_SETTINGS, f"split.file={split}"
    )
    assert CAVEAT not in (run / "report.html").read_text()


@pytest.mark.parametrize("is_copied", [False, True])
def test_run_weights_reject_split_that_tests_on_their_training_data(
    trained, masks, tmp_path, is_copied
):
    weights = trained("anatomy") / "models/fold0/seg.pt"
    weights = shutil.copy(weights, tmp_path / "copy.pth") if is_copied else weights
    command = [
        "prepare",
        "anatomy",
        f"data.root={masks}",
        *PRETRAINED_SETTINGS,
        f"model.weights={weights}",
    ]
    split = write_swapped_split(trained("anatomy"), tmp_path / "split.csv", "train", "test")
    with pytest.raises(UserError, match=r"model\.weights.* on s0, s1, s2, or on copies"):
        run_cli(*command, f"split.file={split}")
    assert "checked and ready" in run_cli(*command)


def test_run_inherits_provenance_of_initial_weights(trained, masks, tmp_path):
    split = write_text_file(tmp_path / "split.csv", "surgery,split\ns4,train\ns5,val\ns6,test\n")
    settings = [f"model.weights={trained('anatomy')}/models/fold0/seg.pt", f"split.file={split}"]
    run = train_recipe("anatomy", masks, tmp_path / "run", *PRETRAINED_SETTINGS, *settings)
    assert CAVEAT not in (run / "report.html").read_text()
    leaking_split = write_text_file(tmp_path / "other.csv", "surgery,split\ns1,test\n")
    with pytest.raises(UserError, match="trained or validated on s1"):
        run_cli("evaluate", run, f"data.root={masks}", f"split.file={leaking_split}")


def test_weights_without_provenance_have_caveat(masks, tmp_path):
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "other.pth")
    run = train_recipe(
        "anatomy",
        masks,
        tmp_path / "run",
        *PRETRAINED_SETTINGS,
        f"model.weights={tmp_path}/other.pth",
    )
    assert CAVEAT in (run / "report.html").read_text()
    evaluate_settings = [
        f"data.root={masks}",
        f"split.file={run}/splits.csv",
        f"run.dir={tmp_path}/again",
    ]
    run_cli("evaluate", run, *evaluate_settings)
    assert CAVEAT in (tmp_path / "again/report.html").read_text()


def test_features_from_different_extractors_are_rejected(trained, videos, feature_root, tmp_path):
    root = shutil.copytree(feature_root, tmp_path / "data")
    video = videos / "videos/video01.mp4"
    run_cli("extract", trained("rsd-paper"), video, "--out", root / "features", "--overwrite")
    with pytest.raises(UserError, match="different extractors"):
        train_recipe("rsd-features", root, tmp_path / "run", *FEATURE_SETTINGS)


def test_plain_trainer_checkpoint_is_checked_for_leakage(trained, masks, tmp_path):
    datamodule = AnatomyDataModule(masks, (32, 32))
    trainer = Trainer(max_steps=1, accelerator="cpu", **QUIET_TRAINER_OPTIONS)
    trainer.fit(
        MultiDecoderSeg.for_data(datamodule, encoder="test_resnet", pretrained=False), datamodule
    )
    trainer.save_checkpoint(tmp_path / "own.ckpt")
    split = write_swapped_split(trained("anatomy"), tmp_path / "split.csv", "train", "test")
    swapped_datamodule = AnatomyDataModule(masks, (32, 32), split_file=split)
    options = {"encoder": "test_resnet", "norm": "group", "weights": tmp_path / "own.ckpt"}
    with pytest.raises(UserError, match="trained or validated on s0, s1, s2"):
        Trainer(max_steps=1, accelerator="cpu", **QUIET_TRAINER_OPTIONS).fit(
            MultiDecoderSeg.for_data(swapped_datamodule, **options), swapped_datamodule
        )
    loaded_module = MultiDecoderSeg.load_from_checkpoint(tmp_path / "own.ckpt")
    with pytest.raises(UserError, match="checkpoint was trained or validated on s0, s1, s2"):
        Trainer(accelerator="cpu", **QUIET_TRAINER_OPTIONS).test(loaded_module, swapped_datamodule)
    untrained_module = MultiDecoderSeg.for_data(
        swapped_datamodule, encoder="test_resnet", pretrained=False
    )
    with pytest.raises(UserError, match="checkpoint was trained or validated on s0, s1, s2"):
        Trainer(accelerator="cpu", **QUIET_TRAINER_OPTIONS).test(
            untrained_module, ckpt_path=tmp_path / "own.ckpt", datamodule=swapped_datamodule
        )
