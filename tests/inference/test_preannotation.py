"""`predict --format`, `rank`, and the loop from first labels to a final model."""

import json
import shutil

import cv2
import numpy as np
import pytest

from helpers import (
    TINY_OVERRIDES,
    read_csv_rows,
    read_metrics,
    run_cli,
    train_recipe,
    write_image,
    write_text_file,
    write_video,
)
from lapsight.core.errors import UserError
from lapsight.inference import load
from lapsight.inference.annotation_files import ANNOTATION_WRITERS
from lapsight.inference.ranking import compute_disagreements
from lapsight.sources.formats import detect_format, read_mask_dataset
from lapsight.sources.io.images import read_rgb
from lapsight.sources.io.label_maps import read_label_map

CLASSES = ["liver & <fat>", "Gallengang ü", "tool"]
SETTINGS = [
    *TINY_OVERRIDES,
    "seg.lr=1e-2",
    "seg.batch_size=2",
    "seg.stride=4",
    "trainer.max_epochs=12",
]
VARIANTS = [("coco", False), ("coco", True), ("cvat", False), ("cvat", True), ("label-map", False)]


def read_label_maps(root):
    dataset = read_mask_dataset(root)
    return dataset.classes, {s.image.name: read_label_map(dataset, s) for s in dataset.samples}


def assert_round_trip(root, label_maps, classes, format_name, uses_polygons):
    writer = ANNOTATION_WRITERS[format_name](root, classes, uses_polygons)
    encoded = []
    for name, labels in label_maps.items():
        write_image(root / "images" / name, np.zeros((*labels.shape, 3), np.uint8))
        encoded.append(
            writer.encode_image(name, {c: labels == i for i, c in enumerate(classes, 1)})
        )
    writer.save(encoded)
    rows = [f"{name},s,{'|'.join(classes)}" for name in label_maps]
    write_text_file(root / "frames.csv", "\n".join(["frame,surgery,annotated", *rows]))
    actual_classes, actual = read_label_maps(root)
    assert (list(actual_classes), actual.keys()) == (list(classes), label_maps.keys())
    for name, labels in label_maps.items():
        for label in range(1, len(classes) + 1):
            expected, mask = labels == label, actual[name] == label
            min_iou = 0.98 if uses_polygons else 1
            assert (expected & mask).sum() >= min_iou * (expected | mask).sum(), (name, label)


@pytest.mark.parametrize(("format_name", "uses_polygons"), VARIANTS)
def test_written_masks_are_read_back(tmp_path, format_name, uses_polygons):
    rng = np.random.default_rng(0)
    fields = [cv2.resize(rng.random((n, n, 4)), (160, 90)).argmax(2) for n in (3, 8, 30)]
    ring = np.pad(np.pad(np.full((9, 9), 2), 9, constant_values=1), 5)
    shapes = [*fields, ring, np.eye(9, dtype=int), np.ones((5, 7), int), np.zeros((5, 7), int)]
    label_maps = {f"{index}.png": labels for index, labels in enumerate(shapes)}
    assert_round_trip(tmp_path, label_maps, CLASSES, format_name, uses_polygons)


@pytest.mark.parametrize("format_name", ["coco", "cvat"])
def test_polygons_of_real_masks_are_read_back(real, tmp_path, format_name):
    dataset = read_mask_dataset(real / "endoscapes")
    maps = {f"{s.name}.png": read_label_map(dataset, s) for s in dataset.samples[::10]}
    assert_round_trip(tmp_path, maps, dataset.classes, format_name, True)


def write_cvat(root, shapes):
    write_image(root / "images/default/op1_1.png", np.zeros((20, 30, 3), np.uint8))
    labels = "".join(f"<label><name>{name}</name></label>" for name in "abcd")
    labels += "<label><name>blurred</name><type>tag</type></label>"
    image = f'<image name="op1_1.png" subset="default" width="30" height="20">{shapes}</image>'
    meta = f"<meta><job><labels>{labels}</labels></job></meta>"
    return write_text_file(
        root / "annotations.xml", f"<annotations>{meta}{image}</annotations>"
    ).parent


def test_cvat_shapes_are_rasterized(tmp_path):
    shapes = """
        <mask label="a" rle="1, 3, 2" left="2" top="1" width="3" height="2"/>
        <polygon label="b" points="10.00,0.00;14.00,0.00;14.00,3.00;10.00,3.00"/>
        <ellipse label="c" cx="22" cy="10" rx="8" ry="2" rotation="90"/>
        <tag label="a"/><box label="d" xtl="0" ytl="0" xbr="5" ybr="5"/><tag label="blurred"/>"""
    dataset = read_mask_dataset(write_cvat(tmp_path, shapes))
    (sample,) = dataset.samples
    assert (dataset.classes, sample.annotated) == (tuple("abcd"), (0, 1, 2))
    labels = read_label_map(dataset, sample)
    assert np.argwhere(labels == 1).tolist() == [[1, 3], [1, 4], [2, 2]]
    assert (labels == 2).sum() == (labels[:3, 10:14] == 2).sum() == 12
    assert np.ptp(np.argwhere(labels == 3), axis=0).tolist() == [15, 3]


def test_cvat_subsets_give_split(tmp_path):
    shape = '<polygon label="a" points="0,0;5,0;5,5"/>'
    expected = {"op1": "train", "op2": "val", "op3": "test"}
    images = ""
    for surgery, subset in zip(expected, ("Train", "Validation", "Test"), strict=True):
        for name in (f"{surgery}_1.png", f"{surgery}_2.png"):
            write_image(tmp_path / "images" / subset / name, np.zeros((9, 9, 3), np.uint8))
            images += f'<image name="{name}" subset="{subset}" width="9" height="9">{shape}</image>'
    write_text_file(tmp_path / "annotations.xml", f"<annotations>{images}</annotations>")
    assert read_mask_dataset(tmp_path).splits == expected


@pytest.mark.parametrize("attributes", ['rle="1, 9" left="2"', 'rle="1, 5" left="29"', 'left="2"'])
def test_invalid_cvat_mask_is_rejected(tmp_path, attributes):
    write_cvat(tmp_path, f'<mask label="a" {attributes} top="1" width="3" height="2"/>')
    with pytest.raises(UserError, match=r"annotations.xml: cannot be read"):
        read_mask_dataset(tmp_path)


def test_disagreement_is_one_minus_pooled_dice():
    masks = np.array([[[1, 1, 0], [1, 0, 0], [0, 0, 0]], [[0, 1, 1], [1, 0, 0], [0, 0, 0]]], bool)
    assert compute_disagreements(masks[:, :, None]).tolist() == [0.5, 0, 0]


@pytest.fixture(scope="module")
def first_labels(masks, tmp_path_factory):
    """Five surgeries with masks, and `pool`, the images of two more without any."""
    root = shutil.copytree(masks, tmp_path_factory.mktemp("loop") / "data")
    rows = ["frame,surgery", *(f"{number},s{number // 3}" for number in range(1, 15))]
    write_text_file(root / "frames.csv", "\n".join(rows))
    write_text_file(root / "classes.csv", "value,name\n1,liver\n2,tool\n")
    (root.parent / "pool").mkdir()
    for number in range(15, 21):
        (root / f"images/{number}.png").rename(root.parent / f"pool/op{number // 3}_{number}.png")
    return root


@pytest.fixture(scope="module")
def folds(first_labels):
    run = first_labels.parent / "folds"
    return train_recipe("anatomy-realtime", first_labels, run, *SETTINGS, "split.folds=2")


@pytest.mark.slow
@pytest.mark.parametrize("format_name", ANNOTATION_WRITERS)
def test_predicted_data_set_has_masks_of_predictor(folds, tmp_path, format_name):
    source = shutil.copytree(folds.parent / "pool", tmp_path / "source")
    write_video(source / "case 7_part1.mp4", range(3), fps=1)
    write_video(source / "case 7_part2.mp4", range(2), fps=1)
    command = [
        "predict",
        folds,
        source,
        "--format",
        format_name,
        "--every=2",
        "--out",
        tmp_path / "out",
    ]
    run_cli(*command)
    assert detect_format(tmp_path / "out") == format_name.replace("label-map", "masks")
    dataset = read_mask_dataset(tmp_path / "out")
    sizes = {name: len(samples) for name, samples in dataset.by_surgery().items()}
    assert sizes == {"op5": 3, "op6": 3, "case 7": 3}
    for sample in dataset.by_surgery()["op5"]:
        masks = load(folds).push(read_rgb(sample.image)).masks
        assert masks["liver"].any()
        assert ((read_label_map(dataset, sample) == 1) == masks["liver"]).all()
    with pytest.raises(UserError, match="exists and is not empty"):
        run_cli(*command)


@pytest.mark.slow
@pytest.mark.parametrize("format_name", ANNOTATION_WRITERS)
def test_images_without_surgery_ids_take_pattern(folds, tmp_path, format_name):
    for name, source in (("1.png", "op5_15.png"), ("op2/1.png", "op6_18.png")):
        write_image(tmp_path / "source" / name, read_rgb(folds.parent / "pool" / source))
    run_cli(
        "predict", folds, tmp_path / "source", "--format", format_name, "--out", tmp_path / "out"
    )
    dataset = read_mask_dataset(tmp_path / "out", surgery_pattern=r"(\d)")
    assert [sample.surgery for sample in dataset.samples] == ["1", "1"]


@pytest.mark.slow
def test_preannotation_rejects_invalid_input_and_writes_nothing(folds, trained, tmp_path):
    source = shutil.copytree(folds.parent / "pool", tmp_path / "source")
    write_text_file(source / "op6_99.png", "damaged")
    for arguments, message in (
        (["predict", folds, source, "--format=coco"], "cannot be read as an image"),
        (["predict", folds, source, "--format=label-map", "--polygons"], "--polygons: needs"),
        (["predict", folds, source, "--format=coco", "--overlay"], "takes no --also"),
        (["predict", trained("phase-cnn"), source, "--format=coco"], "predicts no masks"),
        (["rank", trained("anatomy-realtime"), source], "two or more folds"),
    ):
        with pytest.raises(UserError, match=message):
            run_cli(*arguments, "--out", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.slow
def test_loop_from_first_labels_to_final_model(folds, first_labels, tmp_path):
    settings = [*SETTINGS, "split.train_on_all=true"]
    final = train_recipe("anatomy-realtime", first_labels, tmp_path / "final", *settings)
    pool = shutil.copytree(folds.parent / "pool", tmp_path / "pool")
    shutil.copy(pool / "op5_15.png", pool / "op5_98.png")
    shutil.copy(first_labels / "images/4.png", pool / "op5_99.png")
    run_cli("rank", folds, pool, "--out", tmp_path / "next")
    ranking = read_csv_rows(tmp_path / "next/ranking.csv")
    disagreements = [float(row["disagreement"]) for row in ranking]
    assert disagreements == sorted(disagreements, reverse=True)
    assert disagreements[0] > disagreements[-1]
    selected = sorted(path.name for path in (tmp_path / "next/images").iterdir())
    assert selected == sorted(row["frame"] for row in ranking)
    assert selected == sorted(path.name for path in (folds.parent / "pool").iterdir())

    new = tmp_path / "new"
    run_cli("predict", final, tmp_path / "next/images", "--format=label-map", "--out", new)
    root = shutil.copytree(first_labels, tmp_path / "data")
    for name in ("images", "masks"):
        shutil.copytree(new / name, root / name, dirs_exist_ok=True)
    with (root / "frames.csv").open("a") as file:
        file.writelines(f"\n{r['frame']},{r['surgery']}" for r in read_csv_rows(new / "frames.csv"))
    settings += [f"model.init_from={final}", "trainer.max_epochs=1"]
    second = train_recipe("anatomy-realtime", root, tmp_path / "second", *settings)
    seen = json.loads((second / "models/fold0/seen-surgeries.json").read_text())
    assert {row["name"] for row in seen} == {"s0", "s1", "s2", "s3", "s4", "op5", "op6"}
    assert read_metrics(folds)["test/iou"] > 0.3
    assert load(second).push(read_rgb(pool / "op6_20.png")).masks["liver"].any()
