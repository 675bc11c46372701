"""What identifies a run to a reviewer: its data set, its split and its model."""

import re
from collections.abc import Sequence

from ...core.files import hash_value
from ...core.records import Fold
from ...evaluation.results import Rows
from ...sources.io.name_lookup import is_synthetic_dataset
from ...sources.prepared.base import PreparedData
from ..config.serialization import get_public_settings, select_model_settings
from ..tracking.runs import RunDescription
from .task import Task

PUBLIC_DATASETS = (
    *("AutoLaparo", "CaDIS", "Cataract-101", "Cataract-1K", "Cholec80", "CholecSeg8k"),
    *("CholecT50", "DSAD", "Endoscapes", "HeiChole", "M2CAI16", "MultiBypass140", "PitVis"),
)


def _find_public_dataset(text: str) -> str | None:
    """Find the public data set that `text` mentions, in any letter case."""
    for name in PUBLIC_DATASETS:
        if re.search(rf"(?<![a-z]){name.replace('-', '.?')}(?![a-z])", text, re.IGNORECASE):
            return name
    return None


def _get_dataset_name(task: Task) -> str:
    """Name the data set without the text of its path, which may identify a site or a patient."""
    data = task.data
    if name := task.config.data.name:
        return name
    if is_synthetic_dataset(data.root):
        return "generated"
    layout = _find_public_dataset(data.read_log.summarize_by_topic().get("Format", ""))
    fallback = f"{layout}-format" if layout else "unnamed"
    return _find_public_dataset(data.root.absolute().name) or fallback


def _get_split_name(task: Task, folds: Sequence[Fold]) -> str:
    split = task.config.split
    if not task.data.surgery_summaries:
        return "DataModule"
    if split.train_on_all:
        return "train-on-all"
    if task.is_evaluation:
        return split.name or "evaluation"
    return split.name or (f"{len(folds)}-fold" if len(folds) > 1 else "holdout")


def _hash_data(data: PreparedData) -> str | None:
    """Hash the labels and the inputs, so that the result does not depend on `data.size`."""
    summaries = data.surgery_summaries.values()
    inputs: list = [summary.data_hash for summary in summaries]
    if data.input_type == "images":  # `data_hash` covers the resized images
        inputs = [summary.copy_hashes for summary in summaries]
    elif data.input_type == "video":
        inputs = [path.stat().st_size for path in data.files]
    labels = [summary.label_hash for summary in summaries]
    return hash_value([sorted(labels), sorted(inputs)])[:8] if summaries else None


def describe_run(task: Task, folds: Sequence[Fold]) -> RunDescription:
    settings = get_public_settings(task.config)
    for key in task.config.get_unused_keys():
        settings.pop(key, None)
    return RunDescription(
        dataset=_get_dataset_name(task),
        data_hash=_hash_data(task.data),
        inputs=task.data.input_type,
        split=_get_split_name(task, folds),
        model=select_model_settings(settings),
    )


def _format_data(task: Task, description: RunDescription) -> str:
    if not description.data_hash:
        return "The DataModule's own"
    directory_name, name = task.data.root.absolute().name, description.dataset
    if not task.config.data.name and directory_name.lower() != name.lower():
        name = directory_name if name == "unnamed" else f"{name} ({directory_name})"
    return (
        f"{name}: {len(task.data.surgery_summaries)} surgeries, input {description.inputs}, "
        f"content hash {description.data_hash}"
    )


def _format_split(name: str, folds: Sequence[Fold], tested_count: int) -> str:
    if not tested_count:
        return "The DataModule's own"
    if len(folds) > 1:
        return f"{name} cross-validation by surgery, with {tested_count} test surgeries"
    subsets = {"training": folds[0].train, "validation": folds[0].val, "test": folds[0].test}
    counts = ", ".join(f"{len(names)} {subset}" for subset, names in subsets.items() if names)
    return f"{name}: {counts} surgeries"


def _format_commits(source_versions: Rows) -> str:
    versions = [row["code"] for row in source_versions]
    labels = (
        f"{version['commit'] or 'not a git checkout'} "
        f"(lapsight {version['versions'].get('lapsight', 'of unknown version')})"
        for version in versions
    )
    return ", ".join(dict.fromkeys(labels))


def format_report_header(
    task: Task,
    description: RunDescription,
    folds: Sequence[Fold],
    tested_count: int,
    seeds: Sequence[int],
    hardware: Sequence[str],
    source_versions: Rows,
) -> dict[str, str]:
    """Format the lines at the top of a report, by label.

    Args:
        task: The run's task.
        description: The result of `describe_run`.
        folds: All folds of the run.
        tested_count: The number of surgeries that the finished folds have tested.
        seeds: The seeds that the report covers.
        hardware: The devices that the training stages ran on.
        source_versions: The source versions that produced the stages.
    """
    return {
        "Data": _format_data(task, description),
        "Split": _format_split(description.split, folds, tested_count),
        "Model": description.format_model() or "No network",
        "Seeds": ", ".join(map(str, seeds)),
        "Hardware": ", ".join(hardware) or "No training recorded",
        "Commit": _format_commits(source_versions),
    }
