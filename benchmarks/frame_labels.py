"""Time classification and anticipation at a real data set's size, and at ten times that.

    LAPSIGHT_DATA=... python benchmarks/frame_labels.py DIRECTORY

The inputs are generated, with the sizes of Cholec80's labels and of Endoscapes-Seg50.
"""

import sys

import numpy as np
from PIL import Image

from lapsight.sources.surgeries.cholec80 import PHASES, TOOLS
from lapsight.sources.synthetic.cholec80 import TOOL_INDEX_BY_PHASE, sample_timeline
from workspace import Workspace

PUSH_ANNOTATIONS = """
import sys
from lapsight.inference import load
predictor = load(sys.argv[1])
for _ in range(int(sys.argv[2])):
    predictor.push_annotations("Preparation", ["Grasper"])
"""
PREDICT_IMAGES = """
import pathlib, sys
import numpy as np
from PIL import Image
from lapsight.inference import load
predictor = load(sys.argv[1])
for path in pathlib.Path(sys.argv[2]).iterdir():
    predictor.predict_image(np.asarray(Image.open(path)))
"""


def write_annotations(root, surgery_count):
    rng = np.random.default_rng(0)
    for name in ("phase_annotations", "tool_annotations"):
        (root / name).mkdir(parents=True)
    for number in range(surgery_count):
        phases = sample_timeline(rng, 2100)
        frames, name = 25 * np.arange(len(phases)), f"video{number:03}"
        rows = "".join(f"{frame}\t{PHASES[p]}\n" for frame, p in zip(frames, phases, strict=True))
        (root / f"phase_annotations/{name}-phase.txt").write_text(f"Frame\tPhase\n{rows}")
        tools = np.eye(len(TOOLS), dtype=int)[np.take(TOOL_INDEX_BY_PHASE, phases)]
        table, header = np.column_stack([frames, tools]), "\t".join(["Frame", *TOOLS])
        path = root / f"tool_annotations/{name}-tool.txt"
        np.savetxt(path, table, "%d", "\t", header=header, comments="")


def write_images(root, image_count):
    rng, rows = np.random.default_rng(0), ["frame,surgery,a,b,c"]
    (root / "images").mkdir(parents=True)
    for index in range(image_count):
        pattern = Image.fromarray(rng.integers(256, size=(12, 21, 3), dtype=np.uint8))
        pattern.resize((854, 480)).save(root / f"images/{index}.jpg")
        rows.append(f"{index},s{index // 10},{','.join(map(str, rng.integers(2, size=3)))}")
    (root / "labels.csv").write_text("\n".join(rows))


def time_task(workspace, task, root, settings, python_arguments):
    """Yield the seconds and the peak MiB of each interface, by title."""
    run = root.with_suffix(".run")
    settings = [f"data.root={root}", f"run.dir={run}", f"data.cache={run}-cache", *settings]
    yield f"`run {task}`", workspace.time_cli("run", task, "split.folds=1", *settings)
    yield f"`score {task}`", workspace.time_cli("score", task, f"--truth={root}", f"--pred={run}")
    bundle = root.with_name(f"{task}.bundle")
    if not bundle.exists():
        workspace.time_cli("export", run, f"--out={bundle}")
    if task == "classification":
        yield "`predict`", workspace.time_cli("predict", bundle, root / "images", "--out=OUT")
    code, argument = python_arguments
    yield "Python", workspace.time_process([sys.executable, "-c", code, bundle, argument])


if __name__ == "__main__":
    workspace = Workspace.from_command_line()
    frozen = ["model.frozen_stages=all", "model.encoder=mobilenetv3_large_100.ra_in1k"]
    short_fit = ["data.inputs=annotations", "trainer.max_epochs=5"]
    for scale in (1, 10):
        labels, images = (
            workspace.output_directory / f"{n}-{scale}x" for n in ("labels", "images")
        )
        write_annotations(labels, 80 * scale)
        write_images(images, 418 * scale)
        for arguments in (
            ("anticipation", labels, short_fit, (PUSH_ANNOTATIONS, 2300 * scale)),
            ("classification", images, frozen, (PREDICT_IMAGES, images / "images")),
        ):
            for title, (seconds, peak_mib) in time_task(workspace, *arguments):
                cells = f"{arguments[0]} | {title} | {scale}x | {seconds:.1f} s | {peak_mib:.0f}"
                print(f"| {cells} |", flush=True)
