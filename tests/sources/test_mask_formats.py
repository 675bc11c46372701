"""The readers of masks."""

import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from helpers import (
    TINY_OVERRIDES,
    read_csv_rows,
    run_cli,
    train_recipe,
    write_image,
    write_text_file,
)
from lapsight.core.errors import UserError
from lapsight.sources.anatomy.dsad import MULTILABEL_ORGANS, ORGANS
from lapsight.sources.formats import read_mask_dataset
from lapsight.sources.io.label_maps import build_label_state_table, read_label_map, read_mask

MASK = np.tri(6, 8, dtype=np.uint8)


def make_palette_image(indices, colors):
    image = Image.fromarray(indices)
    image.putpalette(colors)
    return image


@pytest.mark.parametrize(
    "image",
    [
        MASK,
        MASK * 255,
        MASK > 0,
        MASK.astype(np.uint16),
        make_palette_image(MASK, [0, 0, 0, 128, 0, 0]),
        make_palette_image(1 - MASK, [255, 255, 255, 0, 0, 0]),
        np.dstack([MASK * 255] * 3),
        np.dstack([MASK * 255] * 3 + [MASK * 0 + 255]),
        np.dstack([MASK * 0] * 3 + [MASK * 255]),
    ],
)
@pytest.mark.parametrize("values", [{0: 0, 1: 1}, {0: 0, 255: 1}])
def test_read_mask_decodes_binary_encodings(tmp_path, image, values):
    assert np.array_equal(read_mask(write_image(tmp_path / "m.png", image), values), MASK)


def test_read_mask_decodes_multiclass_encodings(tmp_path):
    values, mask = {0: 0, 1: 1, 2: 2, 255: 255}, MASK + MASK[::-1]
    for image in (
        make_palette_image(mask, [0, 0, 0, 9, 0, 0, 0, 9, 0]),
        np.dstack([mask] * 3),
        make_palette_image(2 - mask, [2] * 3 + [1] * 3 + [0] * 3),
    ):
        assert np.array_equal(read_mask(write_image(tmp_path / "m.png", image), values), mask)


@pytest.mark.slow
def test_dsad_uses_paper_split_without_duplicates(dsad, tmp_path):
    run = train_recipe(
        "anatomy-realtime",
        dsad,
        tmp_path,
        *TINY_OVERRIDES,
        "trainer.max_steps=1",
        "report.images=false",
    )
    split = {int(row["case"]): row["split"] for row in read_csv_rows(run / "splits.csv")}
    assert [surgery for surgery in sorted(split) if split[surgery] == "val"] == [3, 21, 26]
    assert [surgery for surgery in sorted(split) if split[surgery] == "test"] == [
        2,
        7,
        11,
        13,
        14,
        18,
        20,
        32,
    ]
    dataset = read_mask_dataset(dsad)
    assert len(split) == 32
    assert (
        len(dataset.samples)
        == 11 * 24
        == len({sample.image.read_bytes() for sample in dataset.samples})
    )
    counts = Counter(ORGANS[index] for sample in dataset.samples for index in sample.annotated)
    assert counts == {
        organ: 48 if organ in MULTILABEL_ORGANS and organ != "stomach" else 24 for organ in ORGANS
    }
    assert all(
        len(sample.annotated) == 1 for sample in read_mask_dataset(dsad, multilabel=False).samples
    )
    assert not (run / "images.html").exists()


def test_dsad_label_states_apply_weak_labels_and_exclusion(tmp_path):
    for organ, weak_labels in (
        ("liver", "0,1,0,0,0,0,0,0,0,0,0,1,"),
        ("vesicular_glands", "0," * 11 + "1,"),
    ):
        write_image(tmp_path / organ / "05/image07.png", np.zeros((6, 8, 3), np.uint8))
        write_image(tmp_path / organ / "05/mask07.png", MASK * 255)
        write_text_file(tmp_path / organ / "05/weak_labels.csv", f"images007.png,{weak_labels}\n")
    dataset = read_mask_dataset(tmp_path)
    liver, glands = dataset.samples
    # The liver's mask overrides its weak label.
    assert liver.absent == (0, 2, 3, 5, 6, 7, 8, 9)
    assert glands.absent == ()

    def get_label_states(**options):
        # Rows: outside and inside the liver. Columns: abdominal wall, colon, liver.
        return build_label_state_table(dataset, liver, **options)[:2, [0, 1, 4]].tolist()

    assert get_label_states(weak_labels=False) == [[-1, -1, 0], [-1, -1, 1]]
    assert get_label_states(exclusion=True) == [[0, -1, 0], [0, 0, 1]]
    assert np.array_equal(read_label_map(dataset, liver), MASK)


@pytest.mark.slow
def test_mask_directory_errors_name_invalid_files(masks, tmp_path):
    root = shutil.copytree(masks, tmp_path / "data")
    write_image(root / "masks/1.png", np.full((40, 48), 7, np.uint8))
    write_image(root / "masks/2.png", MASK)
    write_text_file(root / "images/4.png", "not an image")
    with pytest.raises(
        UserError,
        match=r"(?s)4.png: cannot be read.*1.png.*undeclared value 7.*2.png: the mask is 8 x 6",
    ):
        run_cli("prepare", "anatomy", f"data.root={root}")
    (root / "masks/5.png").unlink()
    write_text_file(
        root / "frames.csv",
        (root / "frames.csv").read_text().replace("\n7,s2,train", "\n7,s2,test"),
    )
    with pytest.raises(UserError, match=r"(?s)'s2' is in both train.*5.png is missing"):
        read_mask_dataset(root)


def test_read_mask_rejects_undeclared_value_in_real_file(real):
    with pytest.raises(UserError, match=r"unknown-value.png: holds the undeclared value 7"):
        read_mask(
            real / "odd-files/unknown-value.png", read_mask_dataset(real / "endoscapes").values
        )


def test_prepare_rejects_image_in_train_and_test(masks, tmp_path):
    root = shutil.copytree(masks, tmp_path / "data")
    shutil.copy(root / "images/1.png", root / "images/20.png")
    with pytest.raises(UserError, match="the same images, so held-out data would leak"):
        run_cli("prepare", "anatomy", f"data.root={root}")


def test_mask_directory_keeps_leading_zeros_in_frame_names(masks, tmp_path):
    root = shutil.copytree(masks, tmp_path / "data")
    for directory in ("images", "masks"):
        shutil.copy(root / directory / "1.png", root / directory / "00.png")
    write_text_file(root / "frames.csv", "frame,surgery\n0,a\n00,b\n")
    assert [(sample.image.name, sample.surgery) for sample in read_mask_dataset(root).samples] == [
        ("0.png", "a"),
        ("00.png", "b"),
    ]
