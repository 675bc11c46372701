"""Reading of external phase and duration predictions, aligned with the ground truth."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..core.errors import Problems, UserError, format_truncated_list, suggest_closest_name
from ..core.limits import LENGTH_TOLERANCE_S
from ..core.records import Surgery, SurgeryDataset, compute_row_index_per_second
from ..processing.timelines import UNLABELLED
from .base import Request, SurgeryFormat
from .formats import detect_format, filter_formats, read_surgery_dataset
from .io.name_lookup import (
    NameMatcher,
    build_phase_index_map,
    find_name_indices,
    find_unmatched_names,
    normalize_name,
    normalize_to_first_spelling,
)
from .io.tables import Table, read_table
from .surgeries.cholec80 import M2CAI16_PHASES, PHASES, RELAXED_PROTOCOL_PHASE_SETS
from .surgeries.phase_files import (
    DEFAULT_LABEL_FPS,
    find_label_tables,
    find_matching_fps,
    infer_table_fps,
    parse_phase_column,
    parse_phase_id,
    parse_surgery_name,
    read_phase_table,
    select_row_per_second,
)
from .surgeries.span_format import SpanFormat

RSD_COLUMNS = ("rsd_s", "rsd_low_s", "rsd_high_s", "p_ends_soon")


def find_per_video_files(path: Path) -> dict[str, Path]:
    files = {parse_surgery_name(path): path} if path.is_file() else find_label_tables(path)
    # Skip the files that `predict` writes next to its per-second table.
    files = {
        name: file
        for name, file in files.items()
        if not file.stem.endswith((".segments", ".anatomy"))
    }
    if not files:
        raise UserError(
            f"{path}: contains no .csv or .txt file. Give a directory with one file per video."
        )
    return files


def read_ground_truth(request: Request) -> SurgeryDataset:
    """Read the labels that predictions are scored against.

    Args:
        request: Its `root` is a data set in a built-in format, a directory of phase files, or one
            file of either type.
    """
    path, fps = request.root, request.fps
    if detect_format(path) in filter_formats(SurgeryFormat):
        return read_surgery_dataset(request)
    tables: dict[str, Table] = {}
    surgeries = {}
    with Problems() as errors:
        for name, file in find_per_video_files(path).items():
            with errors.collect():
                tables[name] = read_phase_table(file)
        phases = _infer_phase_names(_collect_phase_labels(tables.values()))
        ids = (
            dict(enumerate(phases))
            if phases in RELAXED_PROTOCOL_PHASE_SETS
            else _index_numeric_labels(phases)
        )
        for name, table in tables.items():
            with errors.collect():
                rows = select_row_per_second(table, fps or infer_table_fps(table))
                surgeries[name] = Surgery(name, parse_phase_column(table, phases, ids)[rows])
    return SurgeryDataset(surgeries, phases, ordered=phases in RELAXED_PROTOCOL_PHASE_SETS)


def _collect_phase_labels(tables: Iterable[Table]) -> list[str]:
    return sorted({cell for table in tables for cell in table.text("phase", False)} - {""})


def _index_numeric_labels(names: Iterable[str]) -> dict[int, str]:
    return {phase_id: name for name in names if (phase_id := parse_phase_id(name)) is not None}


def _infer_phase_names(labels: list[str]) -> tuple[str, ...]:
    """Return the Cholec80 or M2CAI16 phases if `labels` match them, or else the distinct labels."""
    if all(parse_phase_id(cell) is not None for cell in labels):
        ids = sorted(_index_numeric_labels(labels))
        return PHASES if max(ids, default=0) < len(PHASES) else tuple(map(str, ids))
    cholec80_names = {normalize_name(name) for name in labels} & {
        normalize_name(name) for name in PHASES[1:]
    }
    if cholec80_names and not find_unmatched_names(M2CAI16_PHASES[:1], labels):
        return M2CAI16_PHASES
    return PHASES if cholec80_names else tuple(dict.fromkeys(normalize_to_first_spelling(labels)))


def parse_phase_ids(text: str) -> dict[int, str]:
    """Parse `--phase-ids`: `access,closure` counts from 0, and `1=access,closure` from 1."""
    ids = {}
    phase_id = 0
    for item in text.split(","):
        id_text, separator, name = item.partition("=")
        if separator and id_text.strip().isdecimal():
            phase_id = int(id_text)
            item = name
        if not item.strip() or phase_id in ids:
            raise UserError(
                f"--phase-ids {text}: give one name for each id, as in 1=access,2=closure."
            )
        ids[phase_id] = item.strip()
        phase_id += 1
    return ids


def _resolve_phase_ids(
    ground_truth: SurgeryDataset, used_ids: set[int], given_ids: Mapping[int, str]
) -> dict[int, str]:
    """Map predicted ids to phase names, omitting ids whose meaning is ambiguous."""
    if given_ids:
        names = list(given_ids.values())
        unknown_names = find_unmatched_names(names, ground_truth.phases)
        missing_names = find_unmatched_names(ground_truth.phases, names)
        if unknown_names and missing_names:
            raise UserError(
                f"--phase-ids: the ground truth has no phase '{unknown_names[0]}'. "
                f"{suggest_closest_name(unknown_names[0], missing_names)}"
            )
        canonical_names = [
            name if index is None else ground_truth.phases[index]
            for name, index in zip(
                names, find_name_indices(names, ground_truth.phases), strict=True
            )
        ]
        return dict(zip(given_ids, canonical_names, strict=True))
    numeric_labels = _index_numeric_labels(ground_truth.phases)
    if len(numeric_labels) == len(ground_truth.phases):  # an id absent from it is a misprediction
        return {phase_id: str(phase_id) for phase_id in used_ids} | numeric_labels
    if ground_truth.phases == PHASES or (ground_truth.ordered and 0 in used_ids):
        return dict(enumerate(ground_truth.phases))
    if ground_truth.ordered and len(ground_truth.phases) in used_ids:
        return dict(enumerate(ground_truth.phases, start=1))
    # 1-based ids may have been renumbered from 0, which cannot be detected here.
    return (
        ground_truth.ids
        if 0 in ground_truth.ids and used_ids <= ground_truth.ids.keys()
        else numeric_labels
    )


def match_prediction_files(
    ground_truth: SurgeryDataset, path: Path, errors: Problems, surgeries: Collection[str]
) -> list[tuple[Surgery, Path]]:
    matcher = NameMatcher(ground_truth.surgeries)
    files_by_surgery = {}
    for name, file in find_per_video_files(path).items():
        matched_name = matcher.match_name(name)
        if surgeries and matched_name not in surgeries:
            continue
        if matched_name is None:
            errors.add(f"{file}: the ground truth has no video '{name}'. Rename or remove it.")
        elif files_by_surgery.setdefault(matched_name, file) != file:
            errors.add(
                f"{files_by_surgery[matched_name]} and {file} are both for '{matched_name}'. "
                "Remove one."
            )
    if surgeries and not files_by_surgery:
        raise UserError(
            f"{path}: has no file for any of {format_truncated_list(sorted(surgeries))}."
        )
    return [(ground_truth.surgeries[name], file) for name, file in files_by_surgery.items()]


@dataclass
class AlignedPredictions:
    """Predicted columns of each video, truncated to the ground truth's duration."""

    videos: dict[str, dict[str, np.ndarray]]
    dropped_s: int = 0

    def add_video(self, surgery: Surgery, path: Path, columns: Mapping[str, np.ndarray]) -> None:
        """Add the per-second `columns` read from `path`, if their length matches `surgery`."""
        predicted_duration_s = len(next(iter(columns.values())))
        if not surgery.matches_length(predicted_duration_s):
            raise UserError(
                f"{path}: lasts {predicted_duration_s} s, but the ground truth of {surgery.name} "
                f"lasts {surgery.duration_s} s. Check that the file belongs to this video, and "
                "check the frame rate (--fps)."
            )
        self.dropped_s += abs(predicted_duration_s - surgery.duration_s)
        self.videos[surgery.name] = {
            name: values[: surgery.duration_s] for name, values in columns.items()
        }

    def compute_coverage(self, ground_truth: SurgeryDataset) -> dict[str, float]:
        """Count the videos and seconds of `ground_truth` that are scored and omitted."""
        return {
            "videos": len(self.videos),
            "videos_not_predicted": len(ground_truth.surgeries) - len(self.videos),
            "seconds": sum(len(next(iter(columns.values()))) for columns in self.videos.values()),
            "dropped_s": self.dropped_s,
        }


def _read_span_predictions(
    ground_truth: SurgeryDataset, request: Request, surgeries: Collection[str]
) -> tuple[AlignedPredictions, tuple[str, ...]]:
    """Read a second annotator's or a model's spans. A gap counts as a misprediction."""
    predicted_dataset = read_surgery_dataset(request)
    if unknown_names := find_unmatched_names(predicted_dataset.phases, ground_truth.phases):
        raise UserError(
            f"{request.root}: the ground truth has no phase '{unknown_names[0]}'. "
            f"{suggest_closest_name(unknown_names[0], ground_truth.phases)}"
        )
    phase_index_map = build_phase_index_map(predicted_dataset.phases, ground_truth.phases)
    phase_index_map[UNLABELLED] = len(ground_truth.phases)
    aligned = AlignedPredictions({})
    matcher = NameMatcher(ground_truth.surgeries)
    with Problems() as errors:
        for name, surgery in predicted_dataset.surgeries.items():
            matched_name = matcher.match_name(name)
            if surgeries and matched_name not in surgeries:
                continue
            with errors.collect():
                if matched_name is None:
                    raise UserError(
                        f"{request.root}: the ground truth has no video '{name}'. Rename it."
                    )
                aligned.add_video(
                    ground_truth.surgeries[matched_name],
                    request.root,
                    {"phase": phase_index_map[surgery.phases]},
                )
    if not aligned.videos:
        raise UserError(
            f"{request.root}: has no labels for any of {format_truncated_list(sorted(surgeries))}."
        )
    has_gaps = any(
        (surgery.phases == UNLABELLED).any() for surgery in predicted_dataset.surgeries.values()
    )
    return aligned, (*ground_truth.phases, "(unlabelled)") if has_gaps else ground_truth.phases


def read_phase_predictions(
    ground_truth: SurgeryDataset,
    request: Request,
    given_ids: Mapping[int, str],
    surgeries: Collection[str] = (),
) -> tuple[AlignedPredictions, tuple[str, ...]]:
    """Read phase predictions and align them with the ground truth.

    Args:
        ground_truth: Data set that the predictions are scored against.
        request: Path of the predictions, and read options.
        given_ids: Phase name of each predicted id, from `--phase-ids`. If empty, it is inferred.
        surgeries: If not empty, predictions for other surgeries are ignored.

    Returns:
        The predictions as phase indices, and the names that they index: the ground truth's
        phases, followed by those that only the predictions use.
    """
    path = request.root
    fps = request.fps
    format_class = filter_formats(SpanFormat).get(detect_format(path) or "")
    # Formats with fixed phases use per-frame tables, which are parsed below.
    if format_class and not format_class.phases:
        return _read_span_predictions(ground_truth, request, surgeries)
    aligned = AlignedPredictions({})
    tables = []
    with Problems() as errors:
        for surgery, file in match_prediction_files(ground_truth, path, errors, surgeries):
            with errors.collect():
                tables.append((surgery, read_phase_table(file)))
        used_ids = set(_index_numeric_labels(_collect_phase_labels(table for _, table in tables)))
        ids = _resolve_phase_ids(ground_truth, used_ids, given_ids)
        phases = tuple(dict.fromkeys([*ground_truth.phases, *ids.values()]))
        hint = "Map ids to names, as in --phase-ids 0=access,1=closure, or predict names."
        for surgery, table in tables:
            with errors.collect():
                predicted = parse_phase_column(table, phases, ids, hint)
                table.refuse(predicted == UNLABELLED, "the phase is empty. Predict every second.")
                rows = _select_prediction_rows(
                    table, surgery.duration_s, fps or surgery.fps or DEFAULT_LABEL_FPS
                )
                aligned.add_video(surgery, table.path, {"phase": predicted[rows]})
    return aligned, phases


def _select_prediction_rows(table: Table, duration_s: int, fps: float) -> np.ndarray:
    """Select one row per second from predictions at the ground truth's `fps`, 25 fps or 1 fps."""
    if len(table.columns) == 1 and abs(len(table) / fps - duration_s) <= 1 < fps:
        return compute_row_index_per_second(len(table), fps)
    if "frame" in table and abs(len(table) - duration_s) <= LENGTH_TOLERANCE_S:
        frames = table.integers("frame")
        if np.ptp(frames) == len(table) - 1:
            return np.argsort(frames)
    return select_row_per_second(
        table, find_matching_fps(table, duration_s, (fps, DEFAULT_LABEL_FPS)) or fps
    )


def sort_by_second(table: Table) -> np.ndarray:
    """Return the row indices in order of time. The table must have one row for each second."""
    seconds = table.seconds("second")
    order = np.argsort(seconds, kind="stable")
    table.refuse(seconds != order.argsort(), "give one row for each second, counted from 0.")
    return order


def _check_rsd_columns(table: Table, columns: Mapping[str, np.ndarray]) -> None:
    if (probabilities := columns.get("p_ends_soon")) is not None:
        table.refuse(
            (probabilities < 0) | (probabilities > 1),
            "p_ends_soon is outside 0 to 1. Give probabilities, not percentages.",
        )
    if ("rsd_low_s" in columns) != ("rsd_high_s" in columns):
        raise UserError(f"{table.path}: has only one bound. Give both rsd_low_s and rsd_high_s.")
    if "rsd_low_s" in columns:
        table.refuse(
            columns["rsd_low_s"] > columns["rsd_high_s"],
            "rsd_low_s is above rsd_high_s. Swap them.",
        )


def has_rsd_predictions(path: Path) -> bool:
    """Return whether the predictions at `path` include the remaining surgery duration."""
    try:
        read_table(next(iter(find_per_video_files(path).values())), ["rsd_s"])
    except UserError:
        return False
    return True


def read_rsd_predictions(
    ground_truth: SurgeryDataset, path: Path, surgeries: Collection[str] = ()
) -> AlignedPredictions:
    """Read remaining-duration predictions and align them with the ground truth.

    Args:
        ground_truth: Data set that the predictions are scored against.
        path: Prediction file, or directory with one file per video.
        surgeries: If not empty, predictions for other surgeries are ignored.
    """
    aligned = AlignedPredictions({})
    with Problems() as errors:
        for surgery, file in match_prediction_files(ground_truth, path, errors, surgeries):
            with errors.collect():
                table = read_table(file, ["second", "rsd_s"], RSD_COLUMNS, {"seconds": "second"})
                order = sort_by_second(table)
                columns = {name: table.numbers(name) for name in RSD_COLUMNS if name in table}
                _check_rsd_columns(table, columns)
                aligned.add_video(
                    surgery, file, {name: values[order] for name, values in columns.items()}
                )
    return aligned
