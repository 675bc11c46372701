"""The model card of a bundle, in the format of the Hugging Face hub."""

from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import yaml

from ..core.components import Component
from ..core.files import read_json
from ..core.manifest import (
    ANTICIPATION_MODEL,
    CLASSIFICATION_MODEL,
    DURATION_MODEL,
    SEGMENTATION_MODEL,
    SavedModel,
    list_seed_directories,
)
from ..core.network_specs import ImageSpec
from ..evaluation.metric_specs import MetricCatalog
from ..evaluation.seed_scores import SeedScores
from ..reports.markdown import escape_markdown, format_markdown_table
from ..reports.summary import format_result_table
from .loading import load_common_config, read_run_state
from .pipeline.run_results import build_caveats
from .tracking.runs import RunDescription

MODEL_CARD_FILE = "README.md"
PURPOSES = {
    DURATION_MODEL: "the surgical phase or the remaining surgery duration at each second",
    SEGMENTATION_MODEL: "a segmentation mask for each class",
    CLASSIFICATION_MODEL: "the probability of each label in a frame",
    ANTICIPATION_MODEL: "the minutes until each tool or phase",
}
INTENDED_USE = (
    "This model is for research on surgical video. It is not a medical device, and must not inform "
    "a patient's care. Expect lower scores on other procedures, hospitals and cameras, and "
    "evaluate it on your own data first."
)
LICENCE_TEXT = (
    "The terms of the training data and of the pretrained encoder also apply. Most public surgical "
    "data sets, including Cholec80 and Endoscapes, permit only non-commercial use."
)


def _iter_model_properties(model: SavedModel) -> Iterator[str]:
    manifest = model.manifest
    specs = (spec for spec in manifest.networks.values() if isinstance(spec, ImageSpec))
    encoders = {Component.from_spec(spec.encoder).name for spec in specs}
    yield f"Input: {manifest.inputs}" + (
        f", resized to {manifest.size[0]} x {manifest.size[1]}" if encoders else ""
    )
    yield from (f"Encoder: {encoder}" for encoder in encoders)
    yield f"Networks: {', '.join(manifest.networks)}"
    yield from [f"Classes: {', '.join(manifest.classes)}"] if manifest.classes else ()
    yield from [f"Ensemble of {len(model.members)} folds"] if model.members else ()


def _iter_run_blocks(run_directory: Path) -> Iterator[str]:
    """Yield the Markdown blocks on the data and the scores of a run of one seed."""
    state = read_run_state(run_directory)
    yield "## Data"
    if state.get("description"):
        description = RunDescription(**state["description"])
        yield escape_markdown(
            f"Data set: {description.dataset} (content hash {description.data_hash}). "
            f"Split by surgery: {description.split}."
        )
    else:
        yield "This run did not record its data set. Repeat its command to add that."
    yield "## Scores"
    path, catalog = run_directory / "scores.json", MetricCatalog.from_dict(state["catalog"])
    table = format_result_table(SeedScores([read_json(path)], catalog)) if path.exists() else None
    if table is None:
        yield "This model has no test scores."
        return
    text = f"These are on {len(state['test_cases'])} test surgeries, from one seed."
    if len(state["folds"]) > 1:
        text += (
            f" They are cross-validated over {len(state['folds'])} folds, each surgery by the fold "
            "that held it out. So they describe the training procedure, and not this bundle alone."
        )
    yield escape_markdown(f"{text} {state['protocol']}")
    yield format_markdown_table(table)
    caveats = build_caveats(state, load_common_config(run_directory))
    messages = replace(caveats, distinct_surgeries=()).iter_messages()  # those are surgery names
    yield from (f"> {escape_markdown(message)}" for message in messages)


def format_model_card(model: SavedModel, run_directory: Path | None, licence: str | None) -> str:
    """Format the card of `model`. Like the bundle, it contains no path and no surgery name.

    Args:
        model: The exported model.
        run_directory: Its run, or None for a checkpoint.
        licence: The licence's identifier on the hub, such as `cc-by-nc-sa-4.0`, or None.
    """
    task = model.manifest.task
    purpose = PURPOSES.get(task, "the outputs of a custom task")
    metadata = {"library_name": "lapsight", "license": licence or "unknown"}
    metadata |= {"tags": ["surgical-video", "onnx", task]}
    blocks = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
        f"# A lapsight model: {task}",
        f"It predicts {purpose}. lapsight {version('lapsight')} exported it.",
        "\n".join(f"- {escape_markdown(line)}" for line in _iter_model_properties(model)),
        "```sh\nlapsight predict OWNER/NAME INPUT --out predicted\n```",
    ]
    if run_directory:
        blocks += _iter_run_blocks(list_seed_directories(run_directory)[0])
    else:
        blocks += ["## Data and scores", "A checkpoint records neither. Describe them here."]
    stated = f"The licence is {licence}." if licence else "The author has not stated a licence."
    blocks += ["## Intended use", INTENDED_USE, "## Licence"]
    return "\n\n".join([*blocks, f"{escape_markdown(stated)} {LICENCE_TEXT}"]) + "\n"
