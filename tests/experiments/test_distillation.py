"""Distillation with `seg.teacher` and `seg.unlabelled`, and its leakage checks."""

import shutil

import numpy as np
import pytest
import torch

from helpers import (
    TINY_OVERRIDES,
    encode_rgb_video,
    load_weights,
    read_metrics,
    run_cli,
    train_recipe,
    write_image,
    write_text_file,
)
from lapsight.core.batches import MaskBatch
from lapsight.core.errors import UserError
from lapsight.datamodules import AnatomyDataModule
from lapsight.datamodules.image_augmentation import Transform
from lapsight.inference import Teacher
from lapsight.lightning_modules import MultiDecoderSeg
from lapsight.lightning_modules.mask_pairs import add_class_image_pairs
from lapsight.models.losses.masks import compute_distillation_terms
from lapsight.sources.deduplication.provenance import TrainingProvenance
from lapsight.sources.io.images import read_rgb

SETTINGS = [
    *TINY_OVERRIDES,
    "data.classes=[liver,tool]",
    "seg.lr=1e-2",
    "seg.batch_size=3",
    "seg.stride=4",
]
LONG_TRAINING = "trainer.max_epochs=20"
NO_AUGMENTATION = {"scale": 0, "shift": 0, "rotation_deg": 0, "brightness": 0}


@pytest.fixture(scope="module")
def teacher(masks, tmp_path_factory):
    run = train_recipe(
        "anatomy", masks, tmp_path_factory.mktemp("teacher"), *SETTINGS, LONG_TRAINING
    )
    assert read_metrics(run)["test/iou"] > 0.5
    return run


@pytest.fixture
def unlabeled_directory(tmp_path):
    """Write unlabeled images of two surgeries, similar to those of the `masks` fixture."""
    rng = np.random.default_rng(7)
    for name in ("a_1", "a_2", "a_3", "b_1", "b_2", "b_3"):
        image = np.full((40, 48, 3), (60, 40, 40))
        for color in ((220, 60, 60), (60, 220, 60)):
            top, left = rng.integers(26, size=2)
            image[top : top + 14, left : left + 14] = color
        noisy = image + rng.integers(30, size=image.shape)
        write_image(tmp_path / f"unlabelled/{name}.png", noisy.astype(np.uint8))
    return tmp_path / "unlabelled"


def train_student(masks, output_directory, teacher, *settings):
    return train_recipe(
        "anatomy", masks, output_directory, *SETTINGS, f"seg.teacher={teacher}", *settings
    )


def create_datamodule(masks, teacher, **options):
    classes = ["liver", "tool"]
    return AnatomyDataModule(masks, (32, 32), classes=classes, teacher=Teacher(teacher), **options)


def count_pseudo_labeled_frames(masks, teacher, unlabeled_directory):
    datamodule = create_datamodule(masks, teacher, unlabelled=unlabeled_directory)
    return len(datamodule.train_source.distillation_targets.frames)


@pytest.mark.slow
def test_distillation_improves_class_with_few_masks(masks, teacher, tmp_path):
    root = shutil.copytree(masks, tmp_path / "data")
    lines = (root / "frames.csv").read_text().splitlines()
    reduced_lines = [line.replace("train,liver|tool", "train,liver") for line in lines]
    write_text_file(root / "frames.csv", "\n".join(reduced_lines))
    baseline_run = train_recipe("anatomy", root, tmp_path / "alone", *SETTINGS, LONG_TRAINING)
    student_run = train_student(root, tmp_path / "taught", teacher, LONG_TRAINING)
    assert (
        read_metrics(student_run)["test/iou/tool"]
        > read_metrics(baseline_run)["test/iou/tool"] + 0.1
    )


def test_distillation_defaults_to_training_images(masks, teacher):
    batch = next(iter(create_datamodule(masks, teacher, batch_size=99).train_dataloader()))
    assert (len(batch.names), batch.names.count("unlabelled")) == (18, 9)


def test_distillation_loss_is_minimal_at_teacher_logits():
    teacher_logits = torch.tensor([[[-2.0, 0.5, 3.0, 9.0]]])
    is_distilled = torch.tensor([[[True, True, True, False]]])

    def compute_loss(*offset):
        logits = teacher_logits + torch.tensor(offset)
        return compute_distillation_terms(
            logits, teacher_logits, is_distilled, torch.tensor([5.0]), 1.0
        )[0][:, 0]

    for offset in (*torch.eye(4)[:3], *-torch.eye(4)[:3]):
        assert (compute_loss(*0.1 * offset) > compute_loss(0, 0, 0, 0)).all()
    assert torch.equal(compute_loss(0, 0, 0, -20), compute_loss(0, 0, 0, 0))


def test_teacher_logits_do_not_override_labels():
    module = MultiDecoderSeg(["a"], "test_resnet", (32, 32), pretrained=False)
    labels = torch.randint(2, (2, 32, 32), dtype=torch.uint8)
    labels[:, :4] = 255
    images = torch.rand(2, 32, 32, 3)
    supervised_batch = add_class_image_pairs(MaskBatch(images, labels), 1)
    distillation_batch = add_class_image_pairs(
        MaskBatch(images, labels, teacher_logits=torch.ones(2, 1, 8, 8)), 1
    )
    assert module.loss(distillation_batch) == module.loss(supervised_batch)


class Mirror(Transform):
    def __call__(self, image, labels, rng):
        axis = rng.integers(2)
        return np.flip(image, axis), np.flip(labels, axis)


@pytest.mark.parametrize(
    "augmentation", [{"shift": 0.3, "flip": True}, {"transform": f"{__name__}:Mirror"}]
)
def test_augmentation_keeps_teacher_logits_aligned_with_images(
    masks, teacher, unlabeled_directory, augmentation
):
    options = {"unlabelled": unlabeled_directory, "unlabelled_ratio": 2, "batch_size": 99}
    datamodule = create_datamodule(
        masks, teacher, augment=NO_AUGMENTATION | augmentation, **options
    )
    batch = datamodule.on_after_batch_transfer(next(iter(datamodule.train_dataloader())), 0)
    assert batch.names.count("unlabelled") == 2 * 9
    is_unlabeled = [name == "unlabelled" for name in batch.names]
    green_mask = batch.images[is_unlabeled][..., 1] > 170
    teacher_mask = (batch.teacher_logits[is_unlabeled][:, 1] > 0) & (
        batch.labels[is_unlabeled] != 255
    )
    assert (green_mask & teacher_mask).sum() > 0.5 * (green_mask | teacher_mask).sum()


@pytest.mark.slow
def test_unlabeled_images_affect_weights_and_provenance(
    masks, teacher, unlabeled_directory, tmp_path
):
    first_run = train_student(
        masks, tmp_path / "first", teacher, f"seg.unlabelled={unlabeled_directory}"
    )
    assert {"a", "b", "s0"} <= {
        surgery.name for surgery in TrainingProvenance.load(first_run / "models/fold0").surgeries
    }
    moved_directory = unlabeled_directory.rename(tmp_path / "moved")
    train_student(masks, first_run, teacher, f"seg.unlabelled={moved_directory}")
    assert len(list(first_run.glob("stages/seg-*"))) == 1
    (moved_directory / "b_1.png").unlink()
    with pytest.raises(UserError, match="another config"):
        train_student(masks, first_run, teacher, f"seg.unlabelled={moved_directory}")
    second_weights = load_weights(
        train_student(masks, tmp_path / "second", teacher, f"seg.unlabelled={moved_directory}")
    )
    assert not all(
        torch.equal(value, second_weights[key]) for key, value in load_weights(first_run).items()
    )


def test_unlabeled_data_excludes_held_out_surgeries(masks, teacher, unlabeled_directory, tmp_path):
    test_image = masks / "images/20.png"
    shutil.copy(test_image, unlabeled_directory / "b_4.png")
    shutil.copy(unlabeled_directory / "a_1.png", unlabeled_directory / "S3_0001.png")
    shutil.copy(masks / "images/0.png", unlabeled_directory / "trained_1.png")
    frames = [read_rgb(masks / "images/15.png")] * 25 + [
        read_rgb(unlabeled_directory / "a_2.png")
    ] * 25
    encode_rgb_video(
        [np.kron(frame, np.ones((6, 6, 1), np.uint8)) for frame in frames],
        unlabeled_directory / "v.mp4",
    )
    run = train_student(masks, tmp_path / "run", teacher, f"seg.unlabelled={unlabeled_directory}")
    surgery_names = {
        surgery.name for surgery in TrainingProvenance.load(run / "models/fold0").surgeries
    }
    assert surgery_names == {"a", "trained", "s0", "s1", "s2", "s3"}
    assert count_pseudo_labeled_frames(masks, teacher, unlabeled_directory) == 4
    with pytest.raises(UserError, match="is of validation or test"):
        train_student(masks, tmp_path / "none", teacher, f"seg.unlabelled={test_image}")


def test_teacher_trained_on_test_surgery_is_rejected(masks, teacher, tmp_path):
    split = write_text_file(tmp_path / "split.csv", "surgery,split\ns4,train\ns5,val\ns0,test\n")
    with pytest.raises(UserError, match="trained or validated on s0"):
        train_student(masks, tmp_path / "run", teacher, f"split.file={split}")
    with pytest.raises(UserError, match="trained or validated on s0"):
        create_datamodule(masks, teacher, split_file=split).setup("fit")


def test_student_inherits_teacher_provenance(masks, teacher, tmp_path):
    split = write_text_file(tmp_path / "split.csv", "surgery,split\ns4,train\ns5,val\ns6,test\n")
    run = train_student(masks, tmp_path / "run", teacher, f"split.file={split}")
    leaking_split = write_text_file(tmp_path / "other.csv", "surgery,split\ns1,test\n")
    with pytest.raises(UserError, match="trained or validated on s1"):
        run_cli("evaluate", run, f"data.root={masks}", f"split.file={leaking_split}")


def test_invalid_distillation_settings_are_rejected(masks, teacher, trained, tmp_path):
    for settings, message in [
        ([f"seg.unlabelled={tmp_path}"], "needs seg.teacher"),
        ([f"seg.teacher={tmp_path}"], "is not a run directory"),
        ([f"seg.teacher={trained('rsd')}"], "must be an anatomy run"),
        ([f"seg.teacher={teacher}", f"seg.unlabelled={tmp_path}"], "no videos or images"),
        ([f"seg.teacher={teacher}", "data.classes=[liver,rare]"], "lacks rare"),
    ]:
        with pytest.raises(UserError, match=message):
            train_recipe("anatomy", masks, tmp_path / "run", *SETTINGS, *settings)


def test_teacher_trained_on_validation_surgery_is_rejected(masks, teacher, tmp_path):
    split = write_text_file(tmp_path / "split.csv", "surgery,split\ns3,train\ns0,val\ns6,test\n")
    with pytest.raises(UserError, match="trained on s0, or on copies, which are validation"):
        train_student(masks, tmp_path / "run", teacher, f"split.file={split}")


def test_unlabeled_video_containing_test_image_is_excluded(masks, teacher, unlabeled_directory):
    frames = [read_rgb(unlabeled_directory / "a_2.png")] * 50
    frames[12] = read_rgb(masks / "images/15.png")  # not at a whole-second timestamp
    encode_rgb_video(
        [np.kron(frame, np.ones((6, 6, 1), np.uint8)) for frame in frames],
        unlabeled_directory / "v.mp4",
    )
    assert count_pseudo_labeled_frames(masks, teacher, unlabeled_directory) == 6


def test_unlabeled_directory_excludes_masks_and_test_surgeries(masks, teacher, unlabeled_directory):
    for index, image in enumerate(sorted(unlabeled_directory.glob("*.png"))):
        surgery = "s5" if index < 2 else "op9"
        directory = unlabeled_directory / surgery / f"{surgery}_{index:05}"
        directory.mkdir(parents=True)
        image.rename(directory / f"frame_{index}_endo.png")
        shutil.copy(masks / "masks/1.png", directory / f"frame_{index}_endo_color_mask.png")
    assert count_pseudo_labeled_frames(masks, teacher, unlabeled_directory) == 4


def test_unlabeled_dataset_is_grouped_by_frames_table(masks, teacher):
    assert count_pseudo_labeled_frames(masks, teacher, masks) == 9
