"""Invariance of segmentation and duration prediction to black borders."""

import json
import shutil

import numpy as np
import pytest

from constant_gradient_module import create_quiet_trainer
from helpers import (
    decode_reference_frames,
    encode_rgb_video,
    read_csv_rows,
    read_metrics,
    run_cli,
    write_image,
    write_text_file,
)
from lapsight.datamodules import AnatomyDataModule
from lapsight.inference import load
from lapsight.lightning_modules import MultiDecoderSeg
from lapsight.sources.io.images import open_image, read_rgb
from lapsight.sources.prepared.images import PreparedImages
from lapsight.sources.prepared.surgeries import PreparedSurgeries

BORDER_WIDTHS = ((8, 16), (24, 8))  # (top, bottom), (left, right), in pixels


def add_borders(pixels):
    return np.pad(pixels, [*BORDER_WIDTHS, (0, 0)][: pixels.ndim])


def copy_with_borders(source_directory, output_directory):
    shutil.copytree(source_directory, output_directory)
    for path in output_directory.glob("*/*.png"):
        write_image(path, add_borders(np.asarray(open_image(path))))
    return output_directory


def test_evaluate_ignores_borders(trained, masks, tmp_path):
    root = copy_with_borders(masks, tmp_path / "data")
    run = trained("anatomy")
    settings = [
        f"data.root={root}",
        f"split.file={run / 'splits.csv'}",
        f"run.dir={tmp_path / 'e'}",
    ]
    run_cli("evaluate", run, *settings)
    assert read_metrics(tmp_path / "e")["test/iou"] == read_metrics(run)["test/iou"] > 0


def test_prepared_images_ignore_borders(masks, tmp_path):
    root = copy_with_borders(masks, tmp_path / "data")
    expected = PreparedImages(masks, (32, 32)).get_samples(["s0"])
    actual = PreparedImages(root, (32, 32)).get_samples(["s0"])
    np.testing.assert_equal(
        [sample.load() for sample in actual], [sample.load() for sample in expected]
    )


def test_prepared_surgeries_ignore_borders_only_with_crop(masks, tmp_path):
    write_text_file(
        tmp_path / "data/phase_annotations/op-phase.txt", "second,phase\n0,0\n1,0\n2,1\n"
    )
    digests = []
    for transform, crop in ((np.array, True), (add_borders, True), (add_borders, False)):
        for second in range(3):
            frame = transform(read_rgb(masks / f"images/{second}.png"))
            write_image(tmp_path / f"data/frames/op/{second}.png", frame)
        digests.append(
            PreparedSurgeries(tmp_path / "data", crop=crop).frames["op"].blob_store.digest
        )
    assert digests[0] == digests[1] != digests[2]


def test_predictor_returns_masks_in_frame_coordinates(trained, masks, tmp_path):
    image = read_rgb(masks / "images/20.png")
    run_cli("export", trained("anatomy"), "--out", tmp_path)
    for model in (trained("anatomy"), tmp_path):
        original, padded = (load(model).push(frame).masks for frame in (image, add_borders(image)))
        assert any(mask.any() for mask in original.values())
        assert all(np.array_equal(padded[name], add_borders(original[name])) for name in original)


def test_predict_video_areas_ignore_borders(trained, masks, tmp_path):
    images = [read_rgb(path) for path in sorted((masks / "images").iterdir())[:6]]
    areas = []
    for name, frames in (("plain", images), ("framed", list(map(add_borders, images)))):
        video = encode_rgb_video(frames, tmp_path / f"{name}.mp4")
        run_cli("predict", trained("anatomy"), video, "--out", tmp_path / "out", "--overlay")
        content_fraction = images[0].size / frames[0].size
        rows = read_csv_rows(tmp_path / f"out/{name}.anatomy.csv")
        areas.append([float(row["area"]) / content_fraction for row in rows])
    assert max(areas[0]) > 0.05
    assert areas[1] == pytest.approx(areas[0], abs=0.03)


def test_duration_model_ignores_borders_only_if_manifest_has_crop(trained, videos, tmp_path):
    frames = [frame.clip(40) for frame in decode_reference_frames(videos / "videos/video01.mp4")]
    fold_directory = shutil.copytree(trained("rsd") / "models/fold0", tmp_path / "fold")

    def is_border_invariant():
        return load(fold_directory).whole(frames) == load(fold_directory).whole(
            map(add_borders, frames)
        )

    assert is_border_invariant()
    manifest = json.loads((fold_directory / "manifest.json").read_text())
    del manifest["crop"]
    (fold_directory / "manifest.json").write_text(json.dumps(manifest))
    assert not is_border_invariant()


def test_trainer_predict_returns_full_frame_masks(masks, tmp_path):
    root = copy_with_borders(masks, tmp_path / "data")
    datamodule = AnatomyDataModule(root, (64, 80), classes=["liver"])
    module = MultiDecoderSeg.for_data(datamodule, encoder="test_resnet", pretrained=False)
    module.net.forward = lambda images: images[:, None, ..., 0] - 150.0  # the liver is red
    for batch in create_quiet_trainer().predict(module, datamodule):
        for name, (mask,) in zip(batch.names, batch.masks.numpy(), strict=True):
            target = np.asarray(open_image(root / f"masks/{name}.png")) == 1
            assert (mask & target).sum() > 0.8 * (mask | target).sum()
        assert batch.crop_boxes[0] == (8 / 64, 24 / 80, 48 / 64, 72 / 80)
