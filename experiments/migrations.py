"""Everything that earlier formats of a run need. Other code sees only the current format."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..core.config_escaping import escape_interpolation
from ..core.errors import UserError
from ..core.manifest import FORMAT_VERSION, SEGMENTATION_MODEL, Manifest, read_versioned_json
from ..evaluation.builtin_metrics import DURATION_METRICS, MASK_METRICS, PHASE_METRICS
from ..sources.splits.files import read_split

_TEMPORAL_SECTIONS = ("phase_lstm", "phase", "time_lstm", "forecast")
_TRAINING_SECTIONS = ("cnn", "seg", *_TEMPORAL_SECTIONS)
_IMPLIED_TEMPORAL_VALUES = {
    "windows": [],
    "class_weighting": 0.0,
    "length_weighting": 0.0,
    "refill": 0.0,
    "keep_pace": False,
    "in_turn": False,
}
IMPLIED_VALUES: dict[str, Any] = {
    "data.crop": False,
    "data.facts": [],
    "callbacks": {},
    **{f"{section}.optimiser": "adamw" for section in _TRAINING_SECTIONS},
    **{f"{section}.loss": None for section in _TRAINING_SECTIONS},
    "cnn.augment.transform": None,
    "cnn.every_s": 1,
    "cnn.tool_weight": 0.0,
    "cnn.clip_length": None,
    "model.layer_decay": 1.0,
    "model.frozen_stages": 0,
    "model.lora_rank": 0,
    "cnn.train_on": "half",
    "cnn.frozen_below": 0,
    "seg.augment.transform": None,
    "seg.activation": "sigmoid",
    "seg.presence": 0.0,
    "seg.presence_threshold": 2.7,
    "seg.scales": [],
    "seg.nsd_tolerance_px": 5.0,
    "split.train_on_all": False,
    "seg.drop_path": 0.0,
    "seg.averaging": 0.0,
    "seg.unlabelled_ratio": 1.0,
    "seg.unlabelled_every_s": 4,
    "seg.tidy": False,
    "seg.validate_postprocessing": False,
    "seg.false_alarm_rate": None,
    **{f"{section}.members": 1 for section in ("phase_lstm", "phase", "time_lstm")},
    **{
        f"{section}.{name}": value
        for section in _TEMPORAL_SECTIONS
        for name, value in _IMPLIED_TEMPORAL_VALUES.items()
    },
}
"""For each setting that a release added, the value that reproduces the runs stored before it.

A stored config without the setting gets this value, and hashes omit it, so stages are reused.
"""


def omit_implied_values(settings: dict[str, Any]) -> dict[str, Any]:
    """Prepare flat `settings` for a hash."""
    return {key: v for key, v in settings.items() if (key, v) not in IMPLIED_VALUES.items()}


def get_identity_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Prepare a run's flat `settings` for its identity. Every task once had `methods`."""
    return {"methods": []} | omit_implied_values(settings)


def drop_removed_settings(tree: dict[str, Any]) -> dict[str, Any]:
    """Remove `methods` from an anatomy config or a copy of one, such as a sweep's `best.yaml`."""
    is_anatomy = tree.get("task") == SEGMENTATION_MODEL
    return {key: value for key, value in tree.items() if not (is_anatomy and key == "methods")}


def upgrade_config(tree: dict[str, Any], version: int) -> dict[str, Any]:
    """Complete the content of a run's `config.yaml`, which has the format `version`."""
    if version == FORMAT_VERSION:
        return tree
    if version == 1:  # it had no interpolation
        tree = escape_interpolation(tree)
    for key, value in IMPLIED_VALUES.items():
        *sections, name = key.split(".")
        # The section of a network that the run lacks is absent, or has only `horizon_s`.
        if sections and sections[0] in _TRAINING_SECTIONS and "lr" not in tree.get(sections[0], ()):
            continue
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch.setdefault(name, value)
    return tree


def upgrade_run_state(
    state: dict[str, Any], run_directory: Path, describe_config: Callable[[], dict[str, Any]]
) -> dict[str, Any]:
    """Complete the content of a `run.json`. `describe_config` gives what the config decides."""
    if state["format_version"] == FORMAT_VERSION or not state.get("folds"):
        return state
    folds = read_split(run_directory / "splits.csv")
    is_anatomy = state["task"] == SEGMENTATION_MODEL
    # Format 1 recorded its source version for the whole run, and not for each stage.
    version = {"source": None, "commit": state["commit"], "versions": state["versions"] or {}}
    manifests = map(Manifest.load, run_directory.glob(f"models/fold{state['folds'][0]}"))
    defaults = {
        "catalog": (MASK_METRICS if is_anatomy else DURATION_METRICS | PHASE_METRICS).to_dict(),
        "description": None,
        "fold_count": len(folds),
        "is_evaluation": not any(fold.train_and_val for fold in folds),
        "noncausal_networks": [name for m in manifests for name in m.non_causal_networks],
        "external_inputs": [state["inputs"]],
        "generated": False,
        "hashes": {},
        "produced_by": [{"code": version, "stages": []}],
        "settings": {},
    }
    with suppress(UserError):  # the results stay readable without the config
        defaults |= describe_config()
    return defaults | state


def list_unrecorded_outputs(run_directory: Path) -> list[str]:
    """List the result files of a run of format 1, which kept no list of the files it wrote."""
    directories = ("predictions", "tables", "models")
    paths = (path for name in directories for path in (run_directory / name).rglob("*"))
    return [path.relative_to(run_directory).as_posix() for path in paths if path.is_file()]


def upgrade_fit_record(record: dict[str, Any]) -> dict[str, Any]:
    """Upgrade the content of a `fit.json`. Format 1 did not store the monitored metric."""
    if "monitor" in record:
        return record
    validation_keys = [key for key in record["kept"] if key.startswith("val/")]
    return record | {"monitor": min(validation_keys, key=len)}


def read_sweep_trials(directory: Path) -> tuple[str | None, list[dict[str, Any]]]:
    """Read the identity and the trials of a sweep of format 1 or 2, if `directory` has one."""
    path = directory / "sweep.json"
    stored = read_versioned_json(path) if path.exists() else {}
    return stored.get("identity"), stored.get("trials", [])


def upgrade_checkpoint(checkpoint: dict[str, Any], stopping_key: str) -> dict[str, Any]:
    """Upgrade the checkpoint of an unfinished training stage.

    Args:
        checkpoint: A Lightning checkpoint. One in the current format is returned unchanged.
        stopping_key: The state key of the stage's `EarlyStopping` callback.
    """
    if "waited" not in checkpoint.get("callbacks", {}).get("EarlyStopping", ()):
        return checkpoint
    checkpoint = dict(checkpoint)
    if "MaskDataModule" in checkpoint:
        checkpoint["AnatomyDataModule"] = checkpoint.pop("MaskDataModule")
    callbacks = dict(checkpoint["callbacks"])
    stopping_state = callbacks.pop("EarlyStopping")
    history_rows = callbacks["History"]["rows"]
    callbacks[stopping_key] = {
        "wait_count": stopping_state["waited"],
        "best_metrics": next(
            (row for row in history_rows if row["epoch"] == stopping_state["best_epoch"]), {}
        ),
        "best_weights": stopping_state["weights"],
    }
    checkpoint["callbacks"] = callbacks
    # The old format had one per-step scheduler for every schedule. Now the `step` schedule counts
    # epochs, and `cosine` is two schedulers that count steps. Each reads only the keys it needs.
    step_count = checkpoint["lr_schedulers"][0]["last_epoch"]
    step_scheduler_state = {"last_epoch": step_count, "_step_count": step_count + 1}
    checkpoint["lr_schedulers"] = [
        {
            "last_epoch": len(history_rows),
            "_schedulers": [step_scheduler_state, step_scheduler_state],
        }
    ]
    return checkpoint
