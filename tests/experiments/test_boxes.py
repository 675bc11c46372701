import json
import zipfile

import numpy as np
import pytest
from PIL import Image

from helpers import score_predictions, write_text_file
from lapsight.core.errors import UserError
from lapsight.processing.mask_geometry import compute_mask_boxes
from lapsight.sources.anatomy.box_exports import read_box_annotations


def format_cvat_xml(boxes_by_image, scale=1):
    box_template = '<box label="Liver" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'
    images_xml = ""
    for name, boxes in boxes_by_image.items():
        boxes_xml = "".join(box_template.format(*np.multiply(box, scale)) for box in boxes)
        attributes = f'name="upload/{name}.png" width="{48 * scale}" height="{40 * scale}"'
        images_xml += f"<image {attributes}>{boxes_xml}</image>"
    return f"<annotations><meta><email>someone@example.org</email></meta>{images_xml}</annotations>"


def compute_target_boxes(masks, names):
    return {
        name: compute_mask_boxes(np.asarray(Image.open(masks / f"masks/{name}.png")) == 1).tolist()
        for name in names
    }


def test_score_boxes_ranks_readers_and_model(masks, trained, tmp_path):
    targets, readers_directory = compute_target_boxes(masks, ["12", "15"]), tmp_path / "readers"
    write_text_file(
        readers_directory / "idle/annotations.xml", format_cvat_xml({name: [] for name in targets})
    )
    with zipfile.ZipFile(readers_directory / "exact.zip", "w") as archive:
        archive.writestr("annotations.xml", format_cvat_xml(targets, scale=2))
        archive.writestr("__MACOSX/._annotations.xml", "\0")
    coco = {
        "categories": [{"id": 4, "name": "liver"}],
        "images": [
            {"id": image_id, "file_name": f"{image_id}.png", "width": 48, "height": 40}
            for image_id in (12, 15)
        ],
        "annotations": [
            {"image_id": 12, "category_id": 4, "bbox": [left, top, right - left, bottom - top]}
            for left, top, right, bottom in targets["12"]
        ],
    }
    write_text_file(readers_directory / "half.json", json.dumps(coco))
    readers_path = write_text_file(
        tmp_path / "who.csv",
        "Reader;Profession;Experience\nexact;surgeon;10 years\nidle;student;none\n",
    )
    options = [
        "--readers",
        readers_path,
        "--model",
        trained("anatomy"),
        "--out",
        tmp_path / "page.html",
    ]
    ranking = score_predictions("boxes", masks, readers_directory, *options)["ranking"]
    iou_by_reader = {row["name"]: row["iou"] for row in ranking if row["kind"] == "reader"}
    assert iou_by_reader == pytest.approx({"exact": 1, "half": 0.5, "idle": 0})
    assert (ranking[0]["rank"], ranking[0]["profession"], len(ranking)) == (1, "surgeon", 4)
    page = (tmp_path / "page.html").read_text()
    assert "colored by experience" in page
    assert "example.org" not in page


def test_score_boxes_skips_true_negatives_and_scores_false_positives_zero(tmp_path):
    target_path = write_text_file(
        tmp_path / "truth.xml", format_cvat_xml({"a": [[0, 0, 9, 9]], "b": [], "c": []})
    )
    reader_path = write_text_file(
        tmp_path / "r.xml", format_cvat_xml({"a": [[0, 0, 9, 9]], "b": [[1, 1, 2, 2]], "c": []})
    )
    (row,) = score_predictions("boxes", target_path, reader_path)["ranking"]
    assert (row["iou"], row["images_scored"]) == (0.5, 2)
    assert (row["rightly_empty"], row["false_boxes"]) == (1, 1)


def test_score_boxes_rejects_model_trained_on_the_images(masks, trained, tmp_path):
    reader_path = write_text_file(
        tmp_path / "r.xml", format_cvat_xml(compute_target_boxes(masks, ["1"]))
    )
    with pytest.raises(UserError, match="no held-out liver mask of 1"):
        score_predictions("boxes", masks, reader_path, "--model", trained("anatomy"))


def test_box_reader_parses_real_cvat_project(real):
    project = read_box_annotations(real / "cvat/datumaro_export_project.xml")
    assert project.get_boxes("Train/img0.jpg", "label1").tolist() == [[0, 0.25, 0.5, 0.5]]
    assert project.warning_counts["polygon shape(s) skipped"] == 3


def test_box_reader_warns_about_rotated_boxes(real):
    annotations = read_box_annotations(real / "cvat/images11_job_rotated.xml")
    assert any("rotated" in warning for warning in annotations.warning_counts)


def test_box_reader_parses_real_coco_export(real):
    coco = read_box_annotations(real / "cvat/coco_boxes.json")
    assert len(coco.get_boxes(next(iter(coco.images)), "duckie")) == 5


def test_box_reader_rejects_archive_over_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("lapsight.sources.anatomy.box_exports.MAX_TEXT_BYTES", 100)
    with zipfile.ZipFile(tmp_path / "big.zip", "w") as archive:
        archive.writestr("annotations.xml", " " * 101)
    with pytest.raises(UserError, match="unpacks to over"):
        read_box_annotations(tmp_path / "big.zip")
