"""The `trainer` section: the arguments of Lightning's Trainer."""

import inspect
import typing
from typing import Any

from pydantic import ConfigDict

from .fields import Section, SettingFlags, config_field, describe_unknown_key

PRECISIONS = ("32", "32-true", "bf16-mixed", "16-mixed")
RESERVED_ARGUMENTS = {
    "callbacks": "Use callbacks.<any name>=module:Class.",
    "logger": "Use loggers.<any name>=module:Class, and wandb.mode.",
    "default_root_dir": "Use run.dir.",
    "sync_batchnorm": "model.norm=batch does it on several GPUs.",
    "enable_checkpointing": "Every fit keeps one checkpoint, so that it can resume.",
    "barebones": "Every fit keeps one checkpoint, so that it can resume.",
    "use_distributed_sampler": "The DataModules shard their batches, or else Lightning does.",
    "limit_test_batches": "The test stage scores every test surgery.",
    "limit_predict_batches": "The test stage scores every test surgery.",
    "plugins": "Use a Trainer of your own.",
    "model_registry": "Use a Trainer of your own.",
}
"""The arguments that a run sets itself, each with what to do instead."""
OBSERVING_ARGUMENTS = (
    "detect_anomaly",
    "enable_autolog_hparams",
    "enable_model_summary",
    "log_every_n_steps",
    "num_sanity_val_steps",
    "profiler",
)
"""The arguments that change no result, and so no hash."""
DEVICE_ARGUMENTS = ("devices", "num_nodes", "accelerator", "strategy")


class TrainerConfig(Section):
    """The Trainer arguments that a run reads itself or has its own default for, and the rest."""

    model_config = ConfigDict(extra="allow")

    max_epochs: int | None = config_field(None, "The maximum epochs of a fit; 100 if null.", ge=1)
    min_epochs: int | None = config_field(None, "No early stop before this.", ge=0)
    max_steps: int | None = config_field(None, "The maximum optimizer steps of a fit.", ge=1)
    max_time: str | None = config_field(None, "For each fit, as `DD:HH:MM:SS`.")
    accelerator: str | None = config_field(
        None,
        "`auto` if null: a CUDA GPU if there is one.",
        choices=("auto", "cpu", "gpu", "cuda"),
        affects_results=False,
    )
    devices: int | None = config_field(
        None,
        "Processes on each machine; 1 if null, and -1 for every GPU.",
        ge=-1,
        le=256,
        affects_results=False,
    )
    num_nodes: int | None = config_field(
        None, "Checked against the launcher's.", ge=1, affects_results=False
    )
    strategy: str | None = config_field(
        None,
        "`auto` if null: DDP on several ranks. `ddp` uses it on one too.",
        choices=("auto", "ddp"),
        affects_results=False,
    )
    precision: str | None = config_field(
        None,
        "If null, `bf16-mixed` for image networks where the hardware has it, else `32`.",
        choices=PRECISIONS,
    )
    gradient_clip_val: float | None = config_field(
        None,
        "The maximum gradient norm, or 0 for no clipping. If null, "
        "1 for the built-in networks, and 0 for your own modules.",
        ge=0,
    )
    accumulate_grad_batches: int | None = config_field(None, "Batches to a step.", ge=1)
    limit_train_batches: int | float | None = config_field(
        None, "How many batches, or what fraction of them, an epoch trains on.", gt=0
    )
    limit_val_batches: int | float | None = config_field(
        None, "How many batches, or what fraction of them, validation scores.", gt=0
    )
    deterministic: bool | None = config_field(
        None, "Use deterministic GPU kernels where they exist."
    )
    enable_progress_bar: bool | None = config_field(
        None, "Show the progress of fits; true if null.", affects_results=False
    )

    @classmethod
    def get_extra_flags(cls, name: str) -> SettingFlags:
        return SettingFlags(affects_results=name not in OBSERVING_ARGUMENTS)

    @property
    def other_arguments(self) -> dict[str, Any]:
        """The arguments that are passed to the Trainer as they are."""
        return self.model_extra or {}

    def merge_overrides(self, stage: TrainerConfig) -> TrainerConfig:
        """Return these settings, with those that `stage` sets replaced."""
        overrides = {name: value for name, value in stage if value is not None}
        return self.model_copy(update=overrides | stage.other_arguments)


def _list_accepted_types(annotation: Any) -> tuple[type, ...]:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return tuple(map(type, arguments))
    if origin in (typing.Union, type(int | None)):
        return tuple(cls for member in arguments for cls in _list_accepted_types(member))
    return (float, int) if annotation is float else (origin or annotation,)


def find_argument_error(section: str, name: str, value: Any) -> str | None:
    """Check one of the `other_arguments` of `section` against the Trainer's signature."""
    key = f"{section}.{name}"
    if name in RESERVED_ARGUMENTS:
        return f"{key}: is set by the run itself. {RESERVED_ARGUMENTS[name]}"
    from lightning import Trainer  # takes seconds, so only where such an argument is given

    parameters = inspect.signature(Trainer).parameters
    if name not in parameters:
        valid = (f"{section}.{other}" for other in parameters if other not in RESERVED_ARGUMENTS)
        return f"{key}: {describe_unknown_key(key, valid)}"
    accepted_types = _list_accepted_types(parameters[name].annotation)
    if type(value) not in accepted_types:
        names = [cls.__name__ for cls in (bool, int, float, str) if cls in accepted_types]
        return f"{key}={value}: must be of the type {' or '.join(names)}."
    return None
