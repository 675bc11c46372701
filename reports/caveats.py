"""Caveats that a reader needs in order to interpret a run's scores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class RunCaveats:
    """The properties of a run that can limit the validity of its scores."""

    is_synthetic: bool
    input_type: str
    noncausal_networks: Sequence[str]
    """Names of the networks that use future frames."""
    finished_folds: Sequence[int]
    fold_count: int
    tuned_on_fold: int | None
    external_inputs: Sequence[str] = ()
    """Which of `features` and `weights` were produced externally and have no provenance."""
    distinct_surgeries: Sequence[Sequence[str]] = ()
    task_caveats: Sequence[str] = ()

    def iter_messages(self) -> Iterator[str]:
        """Yield a message for each caveat that applies to the run."""
        if self.is_synthetic:
            yield "The data is generated. These scores say nothing about real surgery."
        if self.input_type in ("phases", "phases and tools"):
            yield f"The inputs were annotations ({self.input_type}), not video."
        if "features" in self.external_inputs:
            yield (
                "The inputs were features from elsewhere. lapsight cannot know what their "
                "extractor was trained on, which may include these test surgeries, or whether it "
                "is causal."
            )
        if "weights" in self.external_inputs:
            yield (
                "This model derives from a weights file from elsewhere. lapsight cannot know what "
                "that was trained on, which may include these test surgeries."
            )
        yield from self.task_caveats
        if self.distinct_surgeries:
            pairs = "; ".join(" and ".join(pair) for pair in self.distinct_surgeries)
            yield f"data.distinct_surgeries exempts these pairs from duplicate detection: {pairs}."
        if self.noncausal_networks:
            yield (
                f"Offline: {', '.join(self.noncausal_networks)} saw each surgery whole, its end "
                "included. Do not compare those scores with online ones."
            )
        if len(self.finished_folds) < self.fold_count:
            yield f"These results cover folds {list(self.finished_folds)} of {self.fold_count}."
        if self.tuned_on_fold is not None and set(self.finished_folds) != {self.tuned_on_fold}:
            yield (
                f"The settings were chosen on the validation surgeries of fold "
                f"{self.tuned_on_fold}. Other folds test on those, so these scores are not free of "
                "test data."
            )
