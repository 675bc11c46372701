"""Checking that stored models and derived files have not seen a fold's held-out surgeries."""

from collections.abc import Sequence, Set
from pathlib import Path

from ...core.errors import Problems, UserError, format_truncated_list
from ...core.records import Fold
from ..cache.soft_masks import SoftMaskSource
from ..deduplication.duplicates import (
    SAME_ID_EVIDENCE,
    Duplicate,
    DuplicateOverrides,
    find_duplicates,
)
from ..deduplication.fingerprint import SurgeryFingerprint
from ..deduplication.provenance import (
    TrainingProvenance,
    read_weights_provenance,
)
from ..io.name_lookup import find_unmatched_names
from .base import PreparedData
from .images import PreparedImages


def get_fold_provenance(data: PreparedData, fold: Fold) -> TrainingProvenance:
    """Return what a model sees of `data` when it is trained on `fold`."""
    train, val = (
        tuple(data.surgery_summaries[name].surgery_fingerprint for name in names)
        for names in (fold.train, fold.val)
    )
    return TrainingProvenance(train, val)


def find_seen_surgeries(
    provenance: TrainingProvenance, data: PreparedData, overrides: DuplicateOverrides
) -> list[Duplicate]:
    """Find each surgery of `data`, as the first of a pair, that `provenance` contains."""
    if not provenance.surgeries and not provenance.hashes:
        return []
    by_hash = [
        Duplicate(summary.surgery_fingerprint, SurgeryFingerprint(name), "the same content")
        for name, summary in data.surgery_summaries.items()
        if not provenance.hashes.isdisjoint(summary.copy_hashes)
    ]
    duplicates = data.find_duplicates(provenance.surgeries, overrides)
    return duplicates + [duplicate for duplicate in by_hash if not overrides.is_distinct(duplicate)]


def find_trained_surgeries(
    provenance: TrainingProvenance, duplicates: Sequence[Duplicate]
) -> list[Duplicate]:
    """Select the results of `find_seen_surgeries` that were trained on, not only validated on."""
    trained = {fingerprint.content_hash for fingerprint in provenance.train}
    return [duplicate for duplicate in duplicates if duplicate.second.content_hash in trained]


def _describe_leaks(duplicates: Sequence[Duplicate], names: Set[str]) -> list[tuple[str, str]]:
    """Describe the `duplicates` among `names`, each group with the setting that overrides it."""
    leaks = [duplicate for duplicate in duplicates if duplicate.first.name in names]
    copies = {
        duplicate.first.name: duplicate
        for duplicate in leaks
        if duplicate.evidence != SAME_ID_EVIDENCE
    }
    same_id = {
        duplicate.first.name: duplicate for duplicate in leaks if duplicate.first.name not in copies
    }
    groups = {"{}, or on copies": copies, "surgeries with the ids {}": same_id}
    return [
        (
            template.format(format_truncated_list(sorted(group))),
            group[min(group)].format_override_hint(),
        )
        for template, group in groups.items()
        if group
    ]


def check_no_leakage(
    provenance: TrainingProvenance,
    data: PreparedData,
    fold: Fold,
    overrides: DuplicateOverrides,
    source: str,
    hint: str,
) -> None:
    """Check that a model has seen no test surgery, and has trained on no validation surgery.

    Args:
        provenance: What the model has seen.
        data: The data set of `fold`.
        fold: The split on which the model, or one that derives from it, is to be used.
        overrides: The matches that are not duplicates.
        source: Names the model in the error message.
        hint: How to avoid the leak.
    """
    seen = find_seen_surgeries(provenance, data, overrides)
    with Problems() as errors:
        for surgeries, override_hint in _describe_leaks(seen, set(fold.test)):
            errors.add(
                f"{source} was trained or validated on {surgeries}, which are test surgeries here. "
                f"{hint} {override_hint}"
            )
        trained = find_trained_surgeries(provenance, seen)
        for surgeries, override_hint in _describe_leaks(trained, set(fold.val)):
            errors.add(
                f"{source} was trained on {surgeries}, which are validation surgeries here. "
                f"{hint} {override_hint}"
            )


def check_weights_leakage(
    path: Path, data: PreparedData, fold: Fold, overrides: DuplicateOverrides
) -> TrainingProvenance:
    """Check an encoder's initial weights against `fold`, and return what they have seen."""
    provenance = read_weights_provenance(path)
    hint = "Use the split and the fold of the run that wrote it, or other weights."
    check_no_leakage(provenance, data, fold, overrides, f"model.weights={path}", hint)
    return provenance


def find_seen_subset(provenance: TrainingProvenance, video: SurgeryFingerprint) -> str | None:
    """Return `train` or `val` if `provenance` contains the frames of `video`, under any name."""
    duplicates = find_duplicates([video], provenance.surgeries)
    duplicates = [duplicate for duplicate in duplicates if duplicate.evidence != SAME_ID_EVIDENCE]
    if not duplicates:
        return None
    return "train" if find_trained_surgeries(provenance, duplicates) else "val"


def check_feature_leakage(
    provenance: TrainingProvenance, data: PreparedData, fold: Fold, overrides: DuplicateOverrides
) -> None:
    """Check the `provenance` of feature files against `fold`."""
    hint = (
        "Set split.file to the splits.csv of the extractor's run and run.folds to the extracted "
        "fold, as in run.folds=[0]; or extract with a pretrained encoder's name."
    )
    check_no_leakage(provenance, data, fold, overrides, "The features' extractor", hint)


def check_teacher(
    teacher: SoftMaskSource,
    data: PreparedImages,
    class_indices: Sequence[int],
    fold: Fold,
    overrides: DuplicateOverrides,
) -> TrainingProvenance:
    """Check that a teacher has the student's classes and leaks nothing. Return what it has seen."""
    if missing := find_unmatched_names(data.get_class_names(class_indices), teacher.classes):
        raise UserError(
            f"The teacher {teacher.folder} lacks {format_truncated_list(missing)}. Choose another, "
            "or leave those out of data.classes."
        )
    provenance = TrainingProvenance.load(teacher.folder)
    hint = "Use the teacher's splits.csv as split.file, or another teacher."
    check_no_leakage(provenance, data, fold, overrides, f"The teacher {teacher.folder}", hint)
    return provenance
