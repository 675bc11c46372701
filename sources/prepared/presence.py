"""Binary labels of each frame: those of `labels.csv`, or the presence of tools and phases."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...core.errors import UserError
from ...core.records import SurgeryDataset
from ...processing.timelines import UNLABELLED
from ..io.name_lookup import find_name_indices, find_path_ignoring_case, normalize_name
from ..io.read_log import log_detection, record_read_log
from ..io.tables import find_table
from ..surgeries import frame_labels
from ..surgeries.cholec80 import ANTICIPATED_TOOLS, TOOL_DIRECTORY, TOOLS
from .base import ReaderOptions
from .custom_labels import BinaryLabelTable, LabelSet, select_targets
from .surgeries import PreparedSurgeries


def build_presence_labels(dataset: SurgeryDataset, names: Sequence[str]) -> LabelSet:
    """Build labels [seconds, names] of the tools and phases `names`.

    A phase is NaN in unlabelled seconds. A name that the data set lacks is never present.
    """
    matches = find_name_indices(names, [*dataset.tools, *dataset.phases])
    indices = [-1 if index is None else index for index in matches]
    values = {}
    for name, surgery in dataset.surgeries.items():
        phases = (surgery.phases[:, None] == np.arange(len(dataset.phases) + 1)).astype(np.float32)
        phases[surgery.phases == UNLABELLED] = np.nan
        rows = phases if surgery.tools is None else np.hstack([surgery.tools, phases])
        values[name] = rows[:, indices].astype(np.float32)
    return LabelSet(values, tuple(names))


def require_tools(data: PreparedSurgeries) -> tuple[str, ...]:
    if not data.dataset.tools:
        raise UserError(
            f"{data.root}: has no tool labels. Add tool_annotations/<video>-tool.txt, as Cholec80 "
            "has them. For a labels.csv, use the recipe classification."
        )
    return data.dataset.tools


def build_tool_labels(data: PreparedSurgeries, targets: Sequence[str] = ()) -> LabelSet:
    """Build the labels of the tools `targets`, or of all tools if it is empty."""
    tools = select_targets(targets, require_tools(data), data.root)
    return build_presence_labels(data.dataset, tools)


def select_events(
    dataset: SurgeryDataset, phases: Sequence[str], targets: Sequence[str] = ()
) -> list[str]:
    """Select the tools and phases to anticipate, tools first.

    Args:
        dataset: The data set.
        phases: The phase names, in their usual order.
        targets: The value of `data.targets`. If it is empty, the result has all phases but the
            first, and all tools or, of Cholec80's, the five of its benchmark.
    """
    if targets:
        selected = select_targets(targets, [*dataset.tools, *dataset.phases], "the data")
        return [name for name in (*dataset.tools, *phases) if name in selected]
    return [*(ANTICIPATED_TOOLS if dataset.tools == TOOLS else dataset.tools), *phases[1:]]


def _describe_labels(data: PreparedSurgeries) -> str:
    rows = np.concatenate([*map(data.get_row_labels, data.dataset.surgeries)])
    counts = zip(data.label_names, (rows == 1).sum(0), (~np.isnan(rows)).sum(0), strict=True)
    return ", ".join(f"{name} ({positive} of {total} positive)" for name, positive, total in counts)


def read_labelled_frames(
    root: Path,
    inputs: str,
    size: Sequence[int],
    crop: bool,
    options: ReaderOptions,
    source: str,
    targets: Sequence[str],
) -> PreparedSurgeries:
    """Read a data set whose `frame_labels` are 0, 1 or NaN.

    Args:
        root: The data set's directory.
        inputs: The model's input, as `PreparedSurgeries` takes it.
        size: The height and width to which frames are resized.
        crop: Whether to remove black borders.
        options: How the files are read.
        source: `table` for `labels.csv`, `tools` for tool files, or `auto` for the table,
            unless it has none of `targets` and there are tool files.
        targets: The labels to read. All if empty.
    """
    path = find_table(root, frame_labels.TABLE_STEM)
    headings = frame_labels.read_table_headings(root)
    is_in_table = not headings.isdisjoint(map(normalize_name, targets)) if targets else headings
    if source == "tools" or (
        source == "auto"
        and not is_in_table
        and find_path_ignoring_case(root, TOOL_DIRECTORY).is_dir()
    ):
        data = PreparedSurgeries(root, inputs, size, crop, options, requires_tools=True)
        return data.add_labels(build_tool_labels(data, targets))
    if not path.exists():
        raise UserError(
            f"{path}: no such file. Write it with the columns video,second for videos/, or "
            "frame,surgery for images/, and then a column for each label."
        )
    if options.format is None and frame_labels.has_image_labels(root):  # it may have masks too
        options = replace(options, format=frame_labels.FORMAT_NAME)
    data = PreparedSurgeries(root, inputs, size, crop, options)
    with record_read_log() as read_log:
        data = data.add_labels(BinaryLabelTable(path, targets))
        log_detection("Labels", _describe_labels(data))
    data.read_log.opened_files |= read_log.opened_files
    data.read_log.detection_counts |= read_log.detection_counts
    return data
