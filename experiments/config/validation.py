"""The checks of a config that concern several settings, or Lightning's signature."""

import re
from collections.abc import Iterator, Sequence

from .fields import iter_settings
from .schema import TaskConfig
from .trainer import DEVICE_ARGUMENTS, TrainerConfig, find_argument_error


def _iter_trainer_errors(key: str, trainer: TrainerConfig) -> Iterator[str]:
    for name, value, *_ in iter_settings(trainer):
        if name in trainer.other_arguments:
            yield from filter(None, [find_argument_error(key, name, value)])
        elif name in DEVICE_ARGUMENTS and key != "trainer" and value is not None:
            yield f"{key}.{name}: all stages share their devices. Set trainer.{name}."
        elif name == "max_time" and value and not re.fullmatch(r"\d+(:\d+){3}", value):
            yield f"{key}.{name}={value}: must have the form DD:HH:MM:SS."
        elif name.startswith("limit_") and isinstance(value, float) and value > 1:
            yield f"{key}.{name}={value}: must be a whole number of batches, or a fraction up to 1."


def iter_config_errors(config: TaskConfig, requested_keys: Sequence[str]) -> Iterator[str]:
    """Yield a message for each conflict, and each of `requested_keys` that would have no effect."""
    yield from _iter_trainer_errors("trainer", config.trainer)
    for name in config.list_training_sections():
        yield from _iter_trainer_errors(f"{name}.trainer", getattr(config, name).trainer)
    if config.trainer.devices == 0:
        yield "trainer.devices=0: must be at least 1, or -1 for every GPU."
    if config.split.file and config.split.name:
        yield f"split.name={config.split.name}: split.file is set too. Unset one, with null."
    if len(config.data.size) != 2:
        yield f"data.size={config.data.size}: must be [height, width]."
    if len(set(config.seeds)) < len(config.seeds):
        yield f"seeds={config.seeds}: has a seed twice, which would count as more evidence."
    if config.seeds and config.run.trial:
        yield "seeds: a sweep's trials have one seed. Give seeds when you run its best.yaml."
    for key, name in (("name", config.name), ("run.trial", config.run.trial or "x")):
        if not re.fullmatch(r"[^/\\.][^/\\]{0,99}", name):
            yield f"{key}={name}: names a directory, so use up to 100 characters and no slash."
    yield from config.iter_conflicts()
    inactive_sections = config.get_inactive_sections()
    for key in requested_keys:
        section = key.partition(".")[0]
        if section in inactive_sections and not config.is_active(key):
            yield (
                f"{key}: this run does not use the section {section}, so it would have no effect. "
                "Remove it."
            )
