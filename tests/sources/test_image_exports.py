"""Exports of image annotation tools: their surgery ids, paths, classes and unannotated frames."""

import base64
import io
import json
from pathlib import PurePosixPath

import numpy as np
import pytest
from PIL import Image

from helpers import (
    TINY_OVERRIDES,
    inspect_dataset,
    read_csv_rows,
    run_cli,
    score_predictions,
    train_recipe,
    write_image,
    write_text_file,
)
from lapsight.core.errors import UserError
from lapsight.sources.cache.masked_images import cache_samples
from lapsight.sources.formats import read_mask_dataset

SQUARE = [[4, 4, 24, 4, 24, 24, 4, 24]]
LIVER = {"id": 1, "name": "liver"}
HASH = "0123456789abcdef" * 2


def write_noise(path):
    noise = np.random.default_rng(list(path.name.encode())).integers(256, size=(32, 32, 3))
    return write_image(path, noise.astype(np.uint8))


def write_export(
    root,
    names,
    file="annotations.json",
    categories=(LIVER,),
    annotated_indices=None,
    addresses=None,
):
    """Write a COCO file with a square of category 1 in the images at `annotated_indices`."""
    for name in names:
        write_noise(root / PurePosixPath(file).parent / name)
    images = [
        {"id": index, "file_name": address, "width": 32, "height": 32}
        for index, address in enumerate(addresses or names)
    ]
    shapes = [
        {"image_id": index, "category_id": 1, "segmentation": SQUARE, "bbox": [4, 4, 20, 20]}
        for index in (range(len(names)) if annotated_indices is None else annotated_indices)
    ]
    write_text_file(
        root / file, json.dumps({"images": images, "categories": categories, "annotations": shapes})
    )
    return root


def read_surgery_ids(root):
    return sorted({sample.surgery for sample in read_mask_dataset(root).samples})


@pytest.mark.parametrize(
    "template",
    [
        "op{op}_{frame:06}_jpg.rf.{hash}.jpg",
        "op{op}_mp4-{frame}_jpg.rf.{hash}.jpg",
        "a{frame}b{op}c0de-op{op}_{frame}.png",
        "op{op}_frame_{frame}_endo.png",
        "op{op}_{frame}_left.png",
        "op{op}_{frame} - Copy.png",
        "op{op} ({frame}).png",
        "op{op}_{frame}.5s.png",
        "op{op}_00-0{frame}-31.png",
        "op{op}_clip{frame}_0001.png",
        "op{op}_{frame}_aug2.png",
        "op{op}_{frame:06}_0.png",
        "op{op}/GH0{frame}_0001.png",
        "class{frame}x/op{op}_1.png",
        "op{op}.000{frame}.jpg",
        "op{op}_{frame}_v2.png",
        "op{op}/left/{frame}.png",
        "op{op}/video{frame}/1.png",
        "task_{frame}/op{op}_1.png",
        "op{op}/frame_{frame}.png",
        "op{op}/cam_{frame}.png",
        "op{op}/op{op}_0{frame}/frame_80_endo.png",
        "op{op}_{frame:05}/images/80.png",
    ],
)
def test_surgery_ids_ignore_export_prefixes_and_suffixes(tmp_path, template):
    names = [
        template.format(op=op, frame=frame, hash=HASH + str(frame))
        for op in (1, 2)
        for frame in (1, 2, 3)
    ]
    assert read_surgery_ids(write_export(tmp_path, names)) == ["op1", "op2"]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("chole_01_0{op}_{frame}.png", "chole_01_0{op}"),
        ("2024_000{op}_{frame}.png", "2024_000{op}"),
        ("2024011{op}-cam1-{frame}.png", "2024011{op}-cam1"),
        ("clip{op}/{frame}.png", "clip{op}"),
        ("task_{frame}/smith{op}_{frame}.png", "smith{op}"),
    ],
)
def test_surgery_ids_keep_identifying_numbers(tmp_path, template, expected):
    names = [template.format(op=op, frame=frame) for op in (1, 2) for frame in (25, 50, 100)]
    assert read_surgery_ids(write_export(tmp_path, names)) == [
        expected.format(op=op) for op in (1, 2)
    ]


def test_surgery_pattern_is_required_for_names_without_ids(tmp_path):
    names = [f"x{frame}y_op{op}_1.png" for op in range(4) for frame in range(2)]
    command = ["prepare", "anatomy", f"data.root={write_export(tmp_path, names)}", *TINY_OVERRIDES]
    with pytest.raises(UserError, match=r"8 of 8 images.*data\.surgery_pattern"):
        run_cli(*command)
    assert "4 surgeries are" in run_cli(*command, r"data.surgery_pattern=_(op\d+)_")
    assert "8 surgeries are" in run_cli(*command, "data.surgery_pattern=(.*)")


@pytest.mark.parametrize("pattern", ["op", "(op", "(op0)"])
@pytest.mark.slow
def test_surgery_pattern_requires_group_matching_every_image(tmp_path, pattern):
    root = write_export(tmp_path, ["op0_1.png", "op1_1.png"])
    with pytest.raises(UserError, match=r"data\.surgery_pattern=\(?op"):
        run_cli("prepare", "anatomy", f"data.root={root}", f"data.surgery_pattern={pattern}")


def test_surgery_pattern_without_effect_is_rejected(masks):
    with pytest.raises(UserError, match="would have no effect"):
        run_cli("prepare", "anatomy", f"data.root={masks}", "data.surgery_pattern=(.*)")


@pytest.mark.parametrize("prefix", ["op1_", "frame_"])
def test_export_split_is_ignored_if_surgery_spans_subsets(tmp_path, prefix):
    for index, subset in enumerate(("train", "val", "test")):
        write_export(tmp_path, [f"{prefix}{index}.png"], f"instances_{subset}.json")
    assert (len(read_surgery_ids(tmp_path)), read_mask_dataset(tmp_path).splits) == (1, {})


def test_export_without_test_file_gets_generated_split(tmp_path):
    for subset, ops in (("train", range(6)), ("val", range(6, 8))):
        names = [f"op{op}_{frame}.png" for op in ops for frame in range(2)]
        write_export(tmp_path / "data", names, f"instances_{subset}.json")
    run = train_recipe("anatomy", tmp_path / "data", tmp_path / "run", *TINY_OVERRIDES)
    assert [row["split"] for row in read_csv_rows(run / "splits.csv")].count("test") == 2


@pytest.mark.parametrize(
    "placeholder",
    [
        {"name": "my-project", "supercategory": "none"},
        {"name": "_background_"},
        {"name": "__ignore__"},
    ],
)
def test_coco_classes_exclude_placeholder_category(tmp_path, placeholder):
    categories = [
        placeholder | {"id": 0},
        LIVER | {"supercategory": "my-project"},
        {"id": 2, "name": "fat"},
    ]
    write_export(tmp_path, ["op1_1.png"], categories=categories)
    assert read_mask_dataset(tmp_path).classes == ("liver", "fat")


def test_box_labels_exclude_placeholder_category(tmp_path):
    categories = [{"id": 0, "name": "_background_"}, LIVER]
    export = write_export(tmp_path, ["op1_1.png"], categories=categories) / "annotations.json"
    assert score_predictions("boxes", export, export)["iou/annotations"] == 1


@pytest.mark.parametrize(
    ("template", "annotated_indices", "expected_count"),
    [("frame_{:06}.png", range(8), 8), ("op1_{}.png", range(3), 3), ("op1_{}.png", range(8), 10)],
)
def test_coco_empty_frames_are_negatives_only_in_reviewed_export(
    tmp_path, template, annotated_indices, expected_count
):
    write_export(
        tmp_path,
        [template.format(index) for index in range(10)],
        annotated_indices=annotated_indices,
    )
    assert len(read_mask_dataset(tmp_path).samples) == expected_count


def test_frames_table_marks_empty_frame_as_negative(tmp_path):
    write_export(tmp_path, [f"frame_{index:06}.png" for index in range(3)], annotated_indices=[0])
    write_text_file(
        tmp_path / "frames.csv", "frame,surgery,annotated\nframe_000000,a,\nframe_000002,a,liver\n"
    )
    assert [sample.name for sample in read_mask_dataset(tmp_path).samples] == [
        "frame_000000",
        "frame_000002",
    ]


def encode_file_uri(uri):
    return "/tasks/3/presign/?fileuri=" + base64.urlsafe_b64encode(uri.encode()).decode()


ADDRESS_FORMATTERS = [
    lambda name: f"..\\..\\server\\media\\upload\\7\\{name}",
    lambda name: f"/data/upload/7/0a1b2c3d-{name}",
    lambda name: f"/data/local-files/?d=archive/{name.replace(' ', '%20')}",
    lambda name: f"https://bucket.example/a/{name.replace(' ', '%20')}?Expires=1&Signature=x%2Fy.z",
    lambda name: encode_file_uri(f"s3://bucket/{name}"),
]


@pytest.mark.parametrize("format_address", ADDRESS_FORMATTERS)
def test_label_studio_images_resolve_from_server_address(tmp_path, format_address):
    names = ["op 1_1.png", "op 1_2.png"]
    write_export(
        tmp_path, [f"images/{name}" for name in names], addresses=list(map(format_address, names))
    )
    assert [sample.image.name for sample in read_mask_dataset(tmp_path).samples] == names


def test_relative_path_does_not_match_another_directory(tmp_path):
    write_export(tmp_path, ["op2/1.png"], addresses=["op1/1.png"])
    with pytest.raises(UserError, match="is not under"):
        read_mask_dataset(tmp_path)


@pytest.mark.parametrize("format_address", ADDRESS_FORMATTERS)
@pytest.mark.parametrize("is_minimal", [False, True])
def test_label_studio_timelines_accept_any_data_key_and_address(
    tmp_path, format_address, is_minimal
):
    data = {"surgeon": "x", "recording": format_address("op 1.mp4")}
    value = {"ranges": [{"start": 1, "end": 250}], "timelinelabels": ["access"]}
    annotation = {"result": [{"from_name": "phases", "value": value}, {"type": "relation"}]}
    task = data | {"phases": [value]} if is_minimal else {"data": data, "annotations": [annotation]}
    write_text_file(tmp_path / "export.json", json.dumps([task]))
    expected = {"op 1": {"seconds": 10, "phases": {"access": 10}}}
    assert inspect_dataset(tmp_path, "--fps=25")["cases"] == expected


def test_label_studio_image_json_error_suggests_coco(tmp_path):
    task = {"data": {"image": "/data/upload/1/a.png"}, "annotations": [{"completed_by": 1}]}
    write_text_file(tmp_path / "export.json", json.dumps([task]))
    with pytest.raises(UserError, match="as COCO"):
        inspect_dataset(tmp_path)


def test_labelme_shapes_become_masks(tmp_path):
    patch = io.BytesIO()
    Image.new("L", (3, 2), 1).save(patch, "PNG")
    shapes = [
        {"label": "a", "shape_type": "polygon", "points": [[0, 0], [10, 0], [10, 4], [0, 4]]},
        {"label": "b", "shape_type": "rectangle", "points": [[20, 5], [12, 0]]},
        {"label": "c", "shape_type": "circle", "points": [[16, 20], [24, 20]]},
        {"label": "d", "shape_type": "mask", "points": [[0, 28], [2, 29]]}
        | {"mask": base64.b64encode(patch.getvalue()).decode()},
        {"label": "e", "shape_type": "point", "points": [[30, 30]]},
        {"label": "_background_", "shape_type": "rectangle", "points": [[0, 0], [2, 2]]},
    ]
    document = {"version": "5.5", "shapes": shapes, "imagePath": "old.jpg", "imageData": None}
    write_text_file(
        tmp_path / "op1_1.json", json.dumps(document | {"imageHeight": 32, "imageWidth": 32})
    )
    for name in ("op1_1.jpg", "op1_2.jpg"):
        write_noise(tmp_path / name)
    expected = {"a": 36, "b": 40, "c": pytest.approx(np.pi * 64, rel=0.05), "d": 6, "e": 0}
    assert inspect_dataset(tmp_path)["pixels"] == expected
    (sample,) = read_mask_dataset(tmp_path).samples
    assert (sample.surgery, sample.annotated) == ("op1", (0, 1, 2, 3))


def test_cached_labels_follow_a_class_renamed_in_another_surgery(tmp_path):
    def write_document(stem, label):
        shapes = [{"label": label, "shape_type": "rectangle", "points": [[4, 4], [24, 24]]}]
        document = {"shapes": shapes, "imageHeight": 32, "imageWidth": 32}
        write_text_file(tmp_path / f"data/{stem}.json", json.dumps(document))

    def read_cached_class(surgery):
        dataset = read_mask_dataset(tmp_path / "data")
        (cached,) = cache_samples(dataset, tmp_path / "cache", [32, 32], crop=False)[surgery]
        return dataset.classes[cached.load()[1].max() - 1]

    for stem, label in (("op1_1", "liver"), ("op2_1", "colon")):
        write_noise(tmp_path / f"data/{stem}.jpg")
        write_document(stem, label)
    assert read_cached_class("op1") == "liver"
    write_document("op2_1", "tumor")  # which now sorts after liver
    assert read_cached_class("op1") == "liver"
