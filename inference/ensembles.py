"""The ensemble of a run's folds: its manifest, its members' inputs, and their combined outputs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from ..core.errors import UserError, format_truncated_list
from ..core.manifest import Manifest, SavedModel
from ..core.network_specs import AnticipationSpec
from ..estimators.base import PredictionColumns
from ..processing.mask_postprocessing import MaskPostprocessor
from ..processing.timelines import UNLABELLED
from .row_predictor import RowPredictor


def _average_lists(lists: Sequence[list[float] | None]) -> list[float] | None:
    return np.mean([values for values in lists if values], 0).tolist() if all(lists) else None


def _combine_postprocessors(postprocessors: Sequence[MaskPostprocessor]) -> MaskPostprocessor:
    """Average the numeric settings, and keep the exclusions that every member has."""
    numeric = {
        name: _average_lists([getattr(postprocessor, name) for postprocessor in postprocessors])
        for name in ("thresholds", "head_starts", "speck_areas", "hole_areas")
    }
    by_class = zip(*(postprocessor.rivals or () for postprocessor in postprocessors), strict=False)
    exclusions = [sorted(set.intersection(*map(set, indices))) for indices in by_class]
    return MaskPostprocessor(rivals=exclusions or None, **numeric)


def _list_output_names(manifest: Manifest) -> set[str]:
    specs = (spec for spec in manifest.networks.values() if isinstance(spec, AnticipationSpec))
    return {*manifest.classes, *(f"the event {name}" for spec in specs for name in spec.events)}


def combine_models(members: Sequence[SavedModel]) -> SavedModel:
    """Build the ensemble of a run's folds. It lists its classes as the first one does.

    Raises:
        UserError: If the members predict different classes.
    """
    manifests = [member.manifest for member in members]
    first = manifests[0]
    for manifest in manifests:
        if differing := _list_output_names(manifest) ^ _list_output_names(first):
            raise UserError(
                f"Only some folds predict {format_truncated_list(sorted(differing))}, so they "
                "cannot be averaged. Choose one fold.",
                key="fold",
            )
    alarm_areas = _average_lists([manifest.statistics.alarm_areas for manifest in manifests])
    has_one_precision = len({manifest.precision for manifest in manifests}) == 1
    manifest = replace(
        first,
        statistics=replace(first.statistics, alarm_areas=alarm_areas),
        precision_check=first.precision_check if has_one_precision else None,
        masks=_combine_postprocessors([manifest.masks for manifest in manifests]),
    )
    # Each fold derives its own horizon, and probabilities can be averaged only for the same one.
    aligned = tuple(
        member.update_manifest(
            statistics=replace(member.manifest.statistics, horizon_s=first.statistics.horizon_s)
        )
        for member in members
    )
    return replace(members[0], manifest=manifest, members=aligned)


def _map_classes(source: Manifest, destination: Manifest) -> np.ndarray:
    """Return the index in `destination` of each class of `source`, then `UNLABELLED`."""
    return np.array([*map(destination.classes.index, source.classes), UNLABELLED])


def split_rows(model: SavedModel, rows: np.ndarray) -> list[np.ndarray]:
    """Convert the input `rows` [seconds, width] of the ensemble `model` to those of each member."""
    if len(model.frame_models) > 1:  # their outputs are concatenated
        return np.split(rows, len(model.members), axis=1)
    if not model.manifest.inputs.startswith("phases"):
        return [rows] * len(model.members)
    phases, tools = np.split(rows, [len(model.manifest.classes)], axis=1)
    orders = (_map_classes(member.manifest, model.manifest)[:-1] for member in model.members)
    return [np.hstack([phases[:, order], tools]) for order in orders]


def split_phases(model: SavedModel, phases: np.ndarray | None) -> list[np.ndarray | None]:
    """Convert indices into the classes of the ensemble `model` to those of each member."""
    return [
        None if phases is None else _map_classes(model.manifest, member.manifest)[phases]
        for member in model.members
    ]


def combine_columns(model: SavedModel, by_member: Sequence[PredictionColumns]) -> PredictionColumns:
    """Average the members' columns. They vote on the phase, and probabilities break ties."""
    class_indices = np.arange(len(model.manifest.classes))
    values: dict[str, list[np.ndarray]] = {name: [] for name in by_member[0]}
    for member, columns in zip(model.members, by_member, strict=True):
        for name, column in columns.items():
            if name == "phase":
                column = column[:, None] == class_indices
            if name in ("phase", "probabilities"):
                column = column[:, _map_classes(model.manifest, member.manifest)[:-1]]
            values[name].append(column)
    combined = {name: np.mean(arrays, axis=0) for name, arrays in values.items()}
    if "phase" in combined:
        tie_breaks = combined.get("probabilities", 0) / (2 * len(by_member))
        combined["phase"] = (combined["phase"] + tie_breaks).argmax(1)
    return combined | {"second": by_member[0]["second"]}


class RowEnsemble(RowPredictor):
    """The ensemble of a custom task's predictors: the mean of numbers, and the mode of the rest.

    Args:
        model: The ensemble.
        predictors: The predictor of each member.
    """

    def __init__(self, model: SavedModel, predictors: Sequence[RowPredictor]) -> None:
        self._predictors = predictors
        super().__init__(model)

    def reset(self) -> None:
        super().reset()
        for predictor in self._predictors:
            predictor.reset()

    def predict_columns(self, image: np.ndarray) -> Mapping[str, object]:
        rows = [predictor.predict_columns(image) for predictor in self._predictors]
        return {name: _combine_values([row[name] for row in rows]) for name in rows[0]}

    def format_caption(self, row: Mapping[str, Any]) -> list[str]:
        return self._predictors[0].format_caption(row)


def _combine_values(values: Sequence[Any]) -> object:
    """Average floats. An integer may be a class index, so it is chosen by vote, like a string."""
    is_float = [isinstance(value, Real) and not isinstance(value, Integral) for value in values]
    return float(np.mean(values)) if any(is_float) else Counter(values).most_common(1)[0][0]
