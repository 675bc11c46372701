"""Synthetic images in DSAD's layout, with its irregularities. Organs are colored ellipses."""

import colorsys
import io
from pathlib import Path

import numpy as np
from PIL import Image

from ...core.concurrency import map_with_progress
from ...core.errors import Problems
from ...core.files import write_bytes, write_text
from ..anatomy.dsad import MULTILABEL_ORGANS, ORGANS
from ..io.images import encode_mask

HEIGHT = 64
WIDTH = 80
ORGAN_COLORS = 255 * np.array(
    [colorsys.hsv_to_rgb(i / 11, 0.8, 0.95 - 0.3 * (i % 2)) for i in range(11)]
)
ANNOTATORS = ("anno_1", "anno_2", "anno_3", "merged")


def _render_scene(rng: np.random.Generator, organ_index: int) -> tuple[bytes, np.ndarray]:
    """Render `organ_index` in front of up to two other organs.

    Returns:
        The PNG, and the organ index at each pixel (-1 for none), shape [HEIGHT, WIDTH].
    """
    y, x = np.mgrid[:HEIGHT, :WIDTH]
    labels = np.full((HEIGHT, WIDTH), -1)
    for rendered_index in (*rng.integers(len(ORGANS), size=2), organ_index):
        center_y, center_x = rng.uniform(0.15, 0.85, 2) * (HEIGHT, WIDTH)
        radius_y, radius_x = rng.uniform(9, 20, 2)
        labels[np.hypot((y - center_y) / radius_y, (x - center_x) / radius_x) < 1] = rendered_index
    image = np.where(labels[..., None] >= 0, ORGAN_COLORS[labels], (90, 70, 70))
    image *= rng.uniform(0.9, 1.1)
    image += rng.normal(0, 10, image.shape)
    buffer = io.BytesIO()
    Image.fromarray(image.clip(0, 255).astype(np.uint8)).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue(), labels


def _write_surgery(root: Path, surgery: int, frame_count: int, seed: int) -> None:
    rng = np.random.default_rng([seed, surgery])
    for index, organ in enumerate(ORGANS):
        if (surgery + index) % 4 == 0:  # no surgery shows every organ
            continue
        directory = root / organ / f"{surgery:02}"
        weak_label_rows = []
        for number in range(frame_count):
            image, labels = _render_scene(rng, index)
            write_bytes(directory / f"image{number:02}.png", image)
            mask = encode_mask(labels == index)
            for mask_directory in (directory, *(directory / annotator for annotator in ANNOTATORS)):
                write_bytes(mask_directory / f"mask{number:02}.png", mask)
            if organ == "stomach":
                multilabel_directory = root / "multilabel" / directory.name
                write_bytes(multilabel_directory / f"image{number:02}.png", image)
                for other_organ in MULTILABEL_ORGANS:
                    mask = encode_mask(labels == ORGANS.index(other_organ))
                    write_bytes(multilabel_directory / f"mask{number:02}_{other_organ}.png", mask)
            visible = np.isin(range(len(ORGANS)), labels).astype(int).tolist()
            visible = [0] * 11 + [1] if organ == ORGANS[-1] else visible
            weak_label_rows.append(f"images{number:03}.png,{','.join(map(str, visible))},\n")
        write_text(directory / "weak_labels.csv", "".join(weak_label_rows))


def generate_dsad(root: Path, frame_count: int = 2, seed: int = 0) -> None:
    """Write 32 surgeries, with `frame_count` images of each organ that a surgery shows."""
    with Problems() as errors:
        map_with_progress(
            "Generating",
            "surgeries",
            lambda surgery: _write_surgery(root, surgery, frame_count, seed),
            range(1, 33),
            errors,
        )
