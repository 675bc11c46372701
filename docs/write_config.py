"""Generate config.md from the fields of the built-in tasks' configs."""

import json
from pathlib import Path

from lapsight.experiments.config.fields import Setting, iter_settings
from lapsight.experiments.config.schema import TaskConfig
from lapsight.experiments.config.trainer import RESERVED_ARGUMENTS
from lapsight.experiments.tasks.anatomy.config import AnatomyConfig
from lapsight.experiments.tasks.anticipation.config import AnticipationConfig
from lapsight.experiments.tasks.classification.config import ClassificationConfig
from lapsight.experiments.tasks.duration.config import DurationConfig
from lapsight.experiments.tasks.lightning_task import LightningConfig

INTRODUCTION = """# Config reference

These are the defaults, which each [recipe](recipes.md) overlays. Lists are written `[a,b]`, and
`null` unsets a value. OmegaConf's interpolation works, as in `${oc.env:DATA}/dsad` or
`${cnn.lr}`; for the text `${` itself, write `\\${`.

## Every task
"""
NETWORKS_INTRODUCTION = """
## The built-in networks

`methods` belongs to `duration` and `phase`, where it defaults to `[phase]`. `data.targets`
belongs to `classification` and `anticipation`, and `data.labels` to `classification`.
"""
STAGES_INTRODUCTION = """
## Stages

Each key stands under the sections that have a default in its row, as in `forecast.hidden`. Every
stage also takes the `trainer` keys that do not choose devices, as in `cnn.trainer.max_epochs`.
In `classification` and `anticipation`, `cnn` ends at `class_weighting`, which defaults to 1.
"""
LIGHTNING_INTRODUCTION = """
## task: lightning

It has no `data`, `split` and `report` keys. See [your own task](tasks.md#any-lightningmodule).
"""
TRAINER_INTRODUCTION = """
## Trainer arguments

`trainer` also takes every other argument of Lightning's Trainer, except these.

| Argument | Instead |
|---|---|"""


def format_description(setting: Setting) -> str:
    flags = setting.flags
    choices = ", ".join(f"`{choice}`" for choice in flags.choices)
    description = setting.description + (f" One of {choices}." if choices else "")
    is_component = flags.is_component or flags.is_component_map
    return description + (" Also takes a [custom component](extending.md)." if is_component else "")


def format_rows(settings: list[Setting]) -> list[str]:
    rows = [f"| `{s.key}` | `{json.dumps(s.value)}` | {format_description(s)} |" for s in settings]
    return ["| Key | Default | Meaning |", "|---|---|---|", *rows]


def format_stage_rows(sections: list[str], settings: list[Setting]) -> list[str]:
    defaults, descriptions = {}, {}
    for setting in settings:
        section, _, name = setting.key.partition(".")
        if not name.startswith("trainer."):
            defaults.setdefault(name, {})[section] = json.dumps(setting.value).strip('"')
            descriptions[name] = format_description(setting)
    rows = [
        f"| Key | {' | '.join(f'`{section}`' for section in sections)} | Meaning |",
        "|---" * (len(sections) + 2) + "|",
    ]
    for name, by_section in defaults.items():
        cells = " | ".join(by_section.get(section, "") for section in sections)
        rows.append(f"| `{name}` | {cells} | {descriptions[name]} |")
    return rows


def list_task_settings(*configs: TaskConfig) -> list[Setting]:
    """List the settings that `configs` add to those of every task."""
    settings = {setting.key: setting for config in configs for setting in iter_settings(config)}
    common_keys = {setting.key for setting in iter_settings(TaskConfig())}
    return [setting for key, setting in settings.items() if key not in common_keys]


def render_page() -> str:
    """Return the Markdown text of config.md."""
    # A later config's defaults win, so the `cnn` column is that of duration and phase.
    configs = [ClassificationConfig(), AnticipationConfig(), DurationConfig(), AnatomyConfig()]
    sections = list(dict.fromkeys(name for c in configs for name in c.list_training_sections()))
    settings = list_task_settings(*configs)
    stage_settings = [s for s in settings if s.key.partition(".")[0] in sections]
    reserved_rows = [
        f"| `{name}` | {alternative} |".replace("<", r"\<")
        for name, alternative in RESERVED_ARGUMENTS.items()
    ]
    return "\n".join(
        [
            INTRODUCTION,
            *format_rows(list(iter_settings(TaskConfig()))),
            NETWORKS_INTRODUCTION,
            *format_rows([setting for setting in settings if setting not in stage_settings]),
            STAGES_INTRODUCTION,
            *format_stage_rows(sections, stage_settings),
            LIGHTNING_INTRODUCTION,
            *format_rows(list_task_settings(LightningConfig())),
            TRAINER_INTRODUCTION,
            *reserved_rows,
            "",
        ]
    )


if __name__ == "__main__":
    Path(__file__).with_name("config.md").write_text(render_page(), encoding="utf-8")
