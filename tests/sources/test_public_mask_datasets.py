"""Public segmentation data sets, COCO exports, and external predictions."""

import json
import shutil

import numpy as np
import pytest
from pycocotools import mask as coco

from helpers import (
    TINY_OVERRIDES,
    inspect_dataset,
    read_csv_rows,
    read_expected_values,
    read_metrics,
    run_cli,
    score_predictions,
    train_recipe,
    write_image,
    write_text_file,
)
from lapsight.core.errors import UserError
from lapsight.sources.anatomy.public_datasets import CADIS_CLASSES
from lapsight.sources.formats import read_mask_dataset
from lapsight.sources.io.label_maps import read_label_map

IMAGE = np.random.default_rng(0).integers(256, size=(24, 32, 3), dtype=np.uint8)


def test_cadis_reads_real_masks(real, tmp_path):
    expected = np.zeros(len(CADIS_CLASSES), int)
    for name, mask in read_expected_values(real, "cadis").items():
        write_image(tmp_path / name[:7] / "Images" / name, np.zeros((540, 960, 3), np.uint8))
        (tmp_path / name[:7] / "Labels").mkdir()
        shutil.copy(real / "formats/cadis" / name, tmp_path / name[:7] / "Labels")
        for value, pixel_count in mask["pixels_per_value"].items():
            expected[int(value)] += pixel_count
    assert list(inspect_dataset(tmp_path)["pixels"].values()) == expected.tolist()
    assert read_mask_dataset(tmp_path).splits == {"Video10": "train", "Video12": "test"}


@pytest.mark.slow
def test_endoscapes_reads_real_files_in_official_layout(real, tmp_path):
    (tmp_path / "semseg").symlink_to(real / "endoscapes/masks")
    for row in read_csv_rows(real / "endoscapes/frames.csv"):
        directory = tmp_path / f"{row['split']}_seg"
        directory.mkdir(exist_ok=True)
        (directory / f"{row['frame']}.jpg").symlink_to(
            real / f"endoscapes/images/{row['frame']}.jpg"
        )
    actual, expected = inspect_dataset(tmp_path), inspect_dataset(real / "endoscapes")
    assert (actual["format"], actual["pixels"]) == ("endoscapes", expected["pixels"])
    assert len(actual["blank"]) == 7
    assert read_mask_dataset(tmp_path).splits == read_mask_dataset(real / "endoscapes").splits


def test_endoscapes_skips_missing_masks_and_undocumented_value(tmp_path):
    for name in ("train_seg/4_25", "train_seg/4_50", "test_seg/9_25"):
        write_image(tmp_path / f"{name}.jpg", IMAGE)
    for name in ("4_25", "9_25"):
        write_image(
            tmp_path / f"semseg/{name}.png",
            np.full_like(IMAGE, 5) + 2 * (IMAGE[..., :1] < 9).astype(np.uint8),
        )
    summary = inspect_dataset(tmp_path)
    assert summary["pixels"]["gallbladder"] == 2 * (IMAGE[..., 0] >= 9).sum()
    assert [(row["why"], row["files"]) for row in summary["unused"]] == [
        ("has no mask", ["4_50.jpg"])
    ]


def write_coco(root, names, file="annotations/instances_default.json", **overrides):
    """Write a 10 x 8 polygon of `I/A tip` over a 16 x 24 RLE of `../liver` in every image."""
    liver = np.zeros((24, 32), np.uint8, order="F")
    liver[4:20, 4:28] = 1
    rle = coco.encode(liver)
    shapes = {5: [[10, 10, 20, 10, 20, 18, 10, 18]], 9: rle | {"counts": rle["counts"].decode()}}
    document = {
        "categories": [{"id": 5, "name": "I/A tip"}, {"id": 9, "name": "../liver"}],
        "images": [
            {"id": image_id, "file_name": name, "height": 24, "width": 32}
            for image_id, name in enumerate(names)
        ],
        "annotations": [
            {"image_id": image_id, "category_id": category, "segmentation": shape} | overrides
            for image_id in range(len(names))
            for category, shape in shapes.items()
        ],
    }
    for name in names:
        noise = np.random.default_rng(list(name.encode())).integers(256, size=IMAGE.shape)
        write_image(root / "images" / name, noise.astype(np.uint8))
    return write_text_file(root / file, json.dumps(document))


@pytest.mark.slow
def test_coco_trains_predicts_and_scores_with_any_class_name(tmp_path):
    root = tmp_path / "data"
    for subset, surgeries in (("train", "123"), ("val", "4"), ("test", "56")):
        names = [f"{surgery}_{frame}.png" for surgery in surgeries for frame in (25, 50)]
        write_coco(root, names, f"annotations/instances_{subset}.json")
    assert inspect_dataset(root)["pixels"] == {"I/A tip": 12 * 80, "../liver": 12 * (384 - 80)}
    run = train_recipe(
        "anatomy", root, tmp_path / "run", *TINY_OVERRIDES, "seg.lr=1e-2", "trainer.max_epochs=9"
    )
    split_rows = read_csv_rows(run / "splits.csv")
    assert [row["case"] for row in split_rows if row["split"] == "test"] == ["5", "6"]
    scores = score_predictions("masks", root, run)
    assert scores["iou/../liver"] == read_metrics(run)["test/iou/../liver"] > 0
    run_cli("predict", run, root / "images/1_25.png", "--out", tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "%2E.%2Fliver",
        "I%2FA tip",
    ]


@pytest.mark.parametrize(
    ("names", "surgeries"),
    [
        (["a/frame_01.png", "b/frame_01.png"], ["a", "b"]),
        (["op 1_frame_7.png", "op 2_frame_7.png"], ["op 1", "op 2"]),
        (["frame_01.png", "frame_25_png.rf.77af.png"], ["instances_default"] * 2),
    ],
)
def test_coco_surgery_ids_come_from_paths_or_frames_table(tmp_path, names, surgeries):
    write_coco(tmp_path, names)
    assert [sample.surgery for sample in read_mask_dataset(tmp_path).samples] == surgeries
    write_text_file(tmp_path / "frames.csv", f"frame,surgery\n{names[0]},x\n{names[1]},y\n")
    assert [sample.surgery for sample in read_mask_dataset(tmp_path).samples] == ["x", "y"]


@pytest.mark.parametrize(
    ("segmentation", "message"),
    [
        ([[0, 0, 1e9, 0, 5, 5]], "far outside"),
        ({"size": [24, 32], "counts": [5, 5]}, "do not add up"),
        ({"size": [9000, 9000], "counts": "0"}, r"size \[9000, 9000\]"),
    ],
)
def test_coco_invalid_shape_error_names_image(tmp_path, segmentation, message):
    write_coco(tmp_path, ["a_1.png"], segmentation=segmentation)
    dataset = read_mask_dataset(tmp_path)
    with pytest.raises(UserError, match=f"{message}.*a_1"):
        read_label_map(dataset, dataset.samples[0])


def test_score_masks_reads_label_maps(masks, tmp_path):
    prediction_directory = tmp_path / "pred"
    for number in (18, 19, 20):
        write_text_file(prediction_directory / "classes.csv", "value,name\n2,Liver\n1,tool\n")
        shutil.copy(masks / f"masks/{number}.png", prediction_directory)
    assert (
        score_predictions("masks", masks, prediction_directory, "--classes=liver,tool")["iou"] == 0
    )
    (prediction_directory / "classes.csv").unlink()
    assert score_predictions("masks", masks, prediction_directory)["iou"] == 1
    (prediction_directory / "19.png").unlink()
    with pytest.raises(UserError, match=r"19\.png: is missing"):
        score_predictions("masks", masks, prediction_directory)


def test_score_boxes_reads_coco_results_list(masks, tmp_path):
    truth = write_coco(tmp_path, ["a.png", "b.png"], bbox=[0, 0, 10, 10])
    boxes = [([0, 0, 10, 5], 0.9), ([20, 0, 5, 5], 0.1)]
    detections = [
        {"image_id": 0, "category_id": 5, "bbox": box, "score": score} for box, score in boxes
    ]
    results = write_text_file(tmp_path / "model.json", json.dumps(detections))
    scores = score_predictions("boxes", truth, results, "--label=I/A tip")
    assert scores["iou/model"] == pytest.approx(0.25)
    with pytest.raises(UserError, match="--truth must be the COCO file"):
        score_predictions("boxes", masks, results)
