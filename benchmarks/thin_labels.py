"""Copy a `masks` data set with its training labels subsampled to be as sparse as DSAD's.

Each training image keeps the mask of one class that it shows, drawn at random, and the list of
the classes that are visible. Validation and test images keep all their masks.

    python benchmarks/thin_labels.py SOURCE COPY
"""

import sys
from pathlib import Path

import numpy as np

from lapsight.core.files import write_csv_rows
from lapsight.sources.formats import read_mask_dataset
from lapsight.sources.io.label_maps import compute_class_area_fractions, read_label_map


def subsample_training_labels(source, destination):
    dataset = read_mask_dataset(source)
    rng = np.random.default_rng(0)
    rows = []
    for sample in dataset.samples:
        row = {
            "frame": sample.name,
            "surgery": sample.surgery,
            "split": dataset.splits[sample.surgery],
        }
        if row["split"] == "train":
            areas = compute_class_area_fractions(dataset, sample, read_label_map(dataset, sample))
            visible = np.array(dataset.classes)[areas > 0].tolist()
            if not visible:
                continue
            row |= {"annotated": str(rng.choice(visible)), "visible": "|".join(visible)}
        rows.append(row)
    write_csv_rows(destination / "frames.csv", rows)
    for name in ("images", "masks", "classes.csv"):
        (destination / name).symlink_to((source / name).absolute())


if __name__ == "__main__":
    subsample_training_labels(*map(Path, sys.argv[1:]))
