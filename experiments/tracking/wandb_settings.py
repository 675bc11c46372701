"""The local W&B configuration: mode, credentials, and an agent's environment variables."""

import os
from typing import Any

from ...core.errors import UserError
from ..config.schema import TaskConfig

REDACTED_HOSTNAME = "redacted"
"""The placeholder that is sent to W&B instead of the host name."""


def import_wandb() -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    return wandb


def is_under_agent() -> bool:
    return "WANDB_SWEEP_ID" in os.environ


def get_agent_settings() -> dict[str, str]:
    """Return the settings that mark any run under a W&B agent as a trial, without test data."""
    return {"run.trial": os.environ.get("WANDB_RUN_ID", "trial")} if is_under_agent() else {}


def _read_wandb_settings() -> Any:
    """Read W&B's environment variables and settings files, which `wandb offline` writes."""
    settings = import_wandb().Settings(silent=True)
    settings.update_from_system_settings()
    settings.update_from_env_vars(dict(os.environ))
    return settings


def resolve_wandb_mode(config: TaskConfig) -> str:
    """Return `offline`, `disabled`, `online`, or `auto` if no mode is configured."""
    if config.wandb.mode != "auto":
        return config.wandb.mode
    if os.environ.get("WANDB_MODE") == "disabled":  # avoids importing wandb
        return "disabled"
    try:
        mode = _read_wandb_settings().mode
    except ValueError:
        raise UserError(
            "A WANDB_ environment variable has an invalid value. Check WANDB_MODE."
        ) from None
    return {"offline": "offline", "dryrun": "offline", "disabled": "disabled"}.get(mode, "auto")


def is_logged_in() -> bool:
    """Return whether local credentials exist, without a network request or a prompt."""
    settings = _read_wandb_settings()
    from wandb.sdk.lib import wbauth

    return bool(
        settings.api_key
        or settings.identity_token_file
        or wbauth.read_netrc_auth(host=settings.base_url)
    )
