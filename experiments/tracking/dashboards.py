"""A W&B workspace, derived from a task's declared metrics."""

import re
from typing import Any

from ...core.errors import UserError
from ...evaluation.metric_specs import MetricCatalog, MetricKey
from ...reports.tables import format_heading
from .wandb_settings import is_logged_in


def _build_key_pattern(split: str, quantity: str) -> str:
    """Build the pattern of `<split>/<quantity>`, with or without a network's name between."""
    return f"^{split}/([^/]+/)?{re.escape(quantity)}$"


STEP_PATTERNS = {
    "Loss by step": _build_key_pattern("train", "step_loss"),
    "Learning rate": _build_key_pattern("train", "lr"),
    "Items per second": _build_key_pattern("train", "items_per_s"),
    "GPU use (%)": "^gpu/use_percent$",
    "GPU memory (GB)": "^gpu/memory_gb$",
}


def list_test_keys(catalog: MetricCatalog) -> dict[str, list[str]]:
    """List the keys of a bar chart for each metric of a summary, by the chart's title."""
    charts = {}
    for primary, names in catalog.summaries.items():
        methods = {
            m: spec for m, spec in catalog.methods.items() if primary in spec.primary_metrics
        }
        has_trained_method = any(spec.is_trained for spec in methods.values())
        method_names = [*methods] if has_trained_method else ["", *methods]
        for name in names:
            charts[format_heading(name)] = [str(MetricKey(method, name)) for method in method_names]
    return charts


def list_epoch_patterns(catalog: MetricCatalog) -> dict[str, str]:
    """List the key pattern of each chart by epoch, by the chart's title."""
    return {
        **{
            f"Validation: {format_heading(n)}": _build_key_pattern("val", n)
            for n in catalog.summaries
        },
        "Loss": _build_key_pattern("train", "loss"),
        "Validation loss": _build_key_pattern("val", "loss"),
        "Gradient norm": _build_key_pattern("train", "grad_norm"),
    }


def build_workspace(name: str, catalog: MetricCatalog, entity: str, project: str) -> Any:
    try:
        import wandb_workspaces.reports.v2 as panels
        import wandb_workspaces.workspaces as workspaces
    except ImportError:
        raise UserError("Dashboards need an extra. Run `pip install wandb-workspaces`.") from None

    def build_lines(x: str, patterns: dict[str, str]) -> list[Any]:
        return [panels.LinePlot(title=t, x=x, metric_regex=regex) for t, regex in patterns.items()]

    test_keys = list_test_keys(catalog)
    panels_by_section: dict[str, list[Any]] = {
        "Test results": [panels.BarPlot(title=t, metrics=[*keys]) for t, keys in test_keys.items()],
        "By epoch": build_lines("epoch", list_epoch_patterns(catalog)),
        "By step": build_lines("trainer/global_step", STEP_PATTERNS),
    }
    sections = [
        workspaces.Section(name=title, panels=section_panels, is_open=True)
        for title, section_panels in panels_by_section.items()
    ]
    return workspaces.Workspace(
        name=f"lapsight {name}",
        entity=entity,
        project=project,
        sections=sections,
        auto_generate_panels=True,  # which shows the logged charts and tables
    )


def publish_workspace(name: str, catalog: MetricCatalog, entity: str, project: str) -> str:
    """Save the workspace of the task `name` on the server, and return its URL."""
    workspace = build_workspace(name, catalog, entity, project)
    if not is_logged_in():
        raise UserError("A dashboard needs a W&B login. Run 'wandb login'.")
    return workspace.save().url
