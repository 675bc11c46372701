"""The sections that a report over several seeds has in addition to one seed's."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..evaluation.metric_specs import MetricKey
from ..evaluation.results import Results, compute_mean, compute_sample_sd, format_sd_key
from ..evaluation.seed_scores import SeedScores
from .page import Section
from .tables import TextTable, format_class_table, format_table

MEAN_AND_SD_TEXT = "Mean ± SD over seeds."


def _format_scores_by_class(scores: SeedScores) -> TextTable | None:
    """Format every metric of the primary methods that is known by class, or return None."""
    methods = {key.method for key in scores.primary_keys}
    keys = [key for key in scores.metric_keys if key.class_name and key.method in methods]

    def compute_columns(key: MetricKey) -> dict[str, float]:
        values = scores.get_metric_samples(key).scores_by_seed
        sd_key = format_sd_key(key.quantity)
        return {key.quantity: compute_mean(values), sd_key: compute_sample_sd(values)}

    rows: dict[str, dict] = {}
    for key in keys:
        rows.setdefault(key.class_name, {"class": key.class_name}).update(compute_columns(key))
    means = {}
    for key in dict.fromkeys(replace(key, class_name="") for key in keys):
        means |= compute_columns(key) if key in scores.metric_keys else {}
    return format_class_table(list(rows.values()), means) if rows else None


def build_seed_sections(
    results: Results,
    scores: SeedScores,
    task_sections: Sequence[Section],
    report_links: Mapping[int, str],
) -> list[Section]:
    """Surround a task's sections with the tables over seeds.

    Args:
        results: The results, aggregated over seeds.
        scores: Each seed's scores by surgery.
        task_sections: The task's sections.
        report_links: The relative URL of each seed's report, by seed.
    """
    tables, sections = results.tables, []
    if scores.primary_keys:
        sections.append(Section("Methods", [MEAN_AND_SD_TEXT], [format_table(tables["methods"])]))
        if class_table := _format_scores_by_class(scores):
            sections.append(Section("By class", [MEAN_AND_SD_TEXT], [class_table]))
        text = f"{MEAN_AND_SD_TEXT} From the worst to the best."
        table = format_table(tables["surgeries"])
        sections.append(Section("By surgery", [text], [table], is_collapsed=len(table.rows) > 12))
    all_metrics = format_table(tables.get("seeds", []))
    links = {f"Seed {seed}": link for seed, link in report_links.items()}
    return [
        *sections,
        *task_sections,
        Section("Every metric", tables=[all_metrics], is_collapsed=bool(sections)),
        Section("Each seed's report", links=links),
    ]
