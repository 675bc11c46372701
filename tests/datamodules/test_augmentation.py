"""Frame sampling, image augmentation and sequence inputs."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lapsight.core.errors import UserError
from lapsight.datamodules.frames import FrameBatchSource, LabeledVideo
from lapsight.datamodules.image_augmentation import ImageAugmentation, apply_batch_transforms
from lapsight.processing.input_features import InputBuilder, InputSpec


class NumberedFrames(SimpleNamespace):
    """Frames whose pixel values equal their second."""

    def __getitem__(self, index):
        return np.full((2, 2, 3), self.seconds[index], np.uint8)


def test_frame_source_samples_one_frame_per_interval():
    dense = LabeledVideo(
        "a", NumberedFrames(seconds=np.arange(10)), np.arange(10), np.arange(1, 10)
    )
    sparse = LabeledVideo(
        "a", NumberedFrames(seconds=np.array([8, 9, 30])), np.arange(40), np.arange(3)
    )
    source = FrameBatchSource([dense, sparse], ImageAugmentation(), every_s=4)
    indices = list(range(len(source)))
    validation = source.build_batch(indices, None)
    assert validation.phases.tolist() == [1, 4, 8, 8, 30]
    assert validation.surgery.tolist() == [0, 0, 0, 1, 1]
    epochs = [
        source.build_batch(indices, [np.random.default_rng([epoch, index]) for index in indices])
        for epoch in range(40)
    ]
    sampled_phases = [{int(batch.phases[index]) for batch in epochs} for index in indices]
    assert sampled_phases == [{1, 2, 3}, {4, 5, 6, 7}, {8, 9}, {8, 9}, {30}]
    assert epochs[0].images[:, 0, 0, 0].tolist() == epochs[0].phases.tolist()


def test_augmentation_warps_each_image_with_its_mask():
    labels = torch.zeros(2, 60, 90, dtype=torch.uint8)
    labels[:, 10:35, 20:50] = 1
    images = (255 * labels)[..., None].expand(-1, -1, -1, 3)
    rngs = [np.random.default_rng(seed) for seed in (1, 2)]
    transforms = ImageAugmentation(0.3, 0.1, 20, 0, flip=True).prepare_batch_transforms(
        rngs, images.numpy()
    )
    warped_images, warped_labels = apply_batch_transforms(images, transforms, labels)
    assert not torch.equal(warped_labels[0], warped_labels[1])
    assert (warped_labels == 255).any()
    assert ((warped_images[..., 0] > 127) != (warped_labels == 1)).float().mean() < 0.002


def test_custom_transform_runs_only_in_training():
    images = np.ones((1, 4, 4, 3), np.uint8)
    rngs = [np.random.default_rng(0)]
    blackout = ImageAugmentation.from_config({"transform": "custom_components:Blackout"})
    blackout.prepare_batch_transforms(None, images)
    assert images.all()
    blackout.prepare_batch_transforms(rngs, images)
    assert not images.any()


def test_custom_transform_must_keep_dtype():
    images = np.zeros((1, 4, 4, 3), np.uint8)
    augmentation = ImageAugmentation.from_config({"transform": "custom_components:ToFloats"})
    with pytest.raises(UserError, match="into float64") as raised:
        augmentation.prepare_batch_transforms([np.random.default_rng(0)], images)
    assert raised.value.key == "augment.transform"


def test_input_builder_appends_means_totals_and_elapsed_time():
    inputs = InputBuilder(InputSpec(2, 20.0, True, True)).build_inputs(
        np.array([[1], [0], [1]], np.float32)
    )
    # The row, its mean over the stride, its total, and the elapsed time on two scales.
    assert inputs[2] == pytest.approx([1, 0.5, math.log(3) / 2, 0.1, math.log(3) / 2])
