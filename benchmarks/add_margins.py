"""Copy a `masks` data set with black borders on all sides, as another recorder would add.

python benchmarks/add_margins.py SOURCE COPY
"""

import shutil
import sys
from pathlib import Path

from PIL import Image, ImageOps

BORDER_WIDTHS_PX = (131, 45, 107, 58)
"""Left, top, right and bottom, in pixels. They are not aligned with JPEG blocks."""

if __name__ == "__main__":
    source, destination = map(Path, sys.argv[1:])
    for subdirectory in ("images", "masks"):
        (destination / subdirectory).mkdir(parents=True)
        for file in (source / subdirectory).iterdir():
            ImageOps.expand(Image.open(file), BORDER_WIDTHS_PX).save(
                destination / subdirectory / file.name, quality=90
            )
    for table in source.glob("*.csv"):
        shutil.copyfile(table, destination / table.name)
