"""A sweep whose trials the W&B server chooses."""

import logging
import os
import shlex
import sys
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from ...core.errors import RunError, UserError, format_exception
from ..config.yaml_io import LOCAL_SETTINGS, read_local_settings
from ..pipeline.launch import build_cli_command
from ..tracking.wandb_settings import (
    REDACTED_HOSTNAME,
    import_wandb,
    is_logged_in,
    resolve_wandb_mode,
)
from .sweep import Sweep

logger = logging.getLogger(__name__)


def _register_sweep(sweep: Sweep, overrides: Sequence[str]) -> str:
    """Create the sweep on the server and return its path, `entity/project/id`."""
    wandb = import_wandb()
    sweep_config = sweep.space.to_wandb_config(overrides)
    project = sweep_config.get("project", sweep.config.wandb.project)
    sweep_id = wandb.sweep(
        sweep_config, sweep_config.get("entity", sweep.config.wandb.entity), project
    )
    # `wandb.sweep` sets WANDB_ENTITY to the entity that the server resolved.
    return f"{os.environ['WANDB_ENTITY']}/{project}/{sweep_id}"


@contextmanager
def _redact_agent_hostname() -> Generator[None]:
    """Make a W&B agent register as `REDACTED_HOSTNAME`, so that the real host name is not uploaded.

    The agent sends `socket.gethostname()` and ignores W&B's `host` setting. That is its module's
    only use of `socket`, so only that module's reference is replaced.
    """
    from wandb import wandb_agent

    with patch.object(
        wandb_agent, "socket", SimpleNamespace(gethostname=lambda: REDACTED_HOSTNAME)
    ):
        yield


def _run_agent(sweep: Sweep, sweep_path: str, trial_count: int | None) -> None:
    from wandb import wandb_agent

    # Paths are passed in the environment, which is not uploaded.
    os.environ[LOCAL_SETTINGS] = shlex.join(sweep.settings)
    # Trials must run the same `lapsight` installation as this agent.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    os.environ.setdefault("WANDB_DIR", str(sweep.directory))
    sweep.directory.mkdir(parents=True, exist_ok=True)
    entity, project, sweep_id = sweep_path.split("/")
    with _redact_agent_hostname():
        wandb_agent.run_agent(
            sweep_id, entity=entity, project=project, count=trial_count, forward_signals=True
        )


def run_wandb_sweep(
    sweep: Sweep, file: str, overrides: Sequence[str], trial_count: int | None, join: str | None
) -> None:
    """Register a sweep with W&B, or join an existing one, and run an agent.

    Args:
        sweep: The search space and base configuration.
        file: The sweep file as given on the command line, for the command that adds agents.
        overrides: The `key=value` settings from the command line.
        trial_count: The maximum number of trials for this agent. None sets no limit.
        join: An existing sweep as `entity/project/id`. None registers a new one.

    Raises:
        UserError: If W&B is offline, disabled or not logged in, or if `join` is malformed.
        RunError: If W&B raises an error.
    """
    if (mode := resolve_wandb_mode(sweep.config)) in ("offline", "disabled"):
        raise UserError(f"--wandb needs the W&B server, and W&B is set to {mode}. Omit --wandb.")
    if not is_logged_in():
        raise UserError("--wandb needs a W&B login. Run 'wandb login', or omit --wandb.")
    if join is not None and join.count("/") != 2:
        raise UserError(f"--join {join}: expected ENTITY/PROJECT/ID.")
    try:
        sweep_path = join or _register_sweep(sweep, overrides)
        command = build_cli_command("sweep", file, *overrides, "--join", sweep_path)
        if local_settings := read_local_settings():
            command = ["env", f"{LOCAL_SETTINGS}={shlex.join(local_settings)}", *command]
        working_directory = shlex.quote(str(Path.cwd()))
        logger.info("For more agents: cd %s && %s", working_directory, shlex.join(command))
        _run_agent(sweep, sweep_path, trial_count)
    except import_wandb().errors.Error as error:
        raise RunError(f"W&B cannot run this sweep ({format_exception(error)}).") from None
