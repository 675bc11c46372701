"""The source and library versions that produced a result."""

import platform
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from pathlib import Path

from ...core.files import hash_file, hash_value

ROOT = Path(__file__).parents[2]
STAGE_PACKAGES = (
    "callbacks",
    "core",
    "datamodules",
    "estimators",
    "evaluation",
    "experiments",
    "inference",
    "lightning_modules",
    "models",
    "processing",
    "sources",
)
"""All but `reports`, which no stage's result depends on."""
RECORDED_DISTRIBUTIONS = (
    "lapsight",
    "torch",
    "lightning",
    "timm",
    "segmentation-models-pytorch",
    "av",
    "pillow",
    "numpy",
    "pygad",
)


@dataclass(frozen=True)
class SourceVersion:
    """The version of lapsight's source and of its dependencies. Empty if none was recorded."""

    source: str | None = None
    """A hash of the source files."""
    commit: str | None = None
    versions: dict[str, str] = field(default_factory=dict)


@cache
def hash_source_files(relative_paths: Sequence[str] = STAGE_PACKAGES) -> str:
    """Hash the Python files at or under `relative_paths`, which are relative to `ROOT`."""
    roots = [ROOT / relative_path for relative_path in relative_paths]
    paths: list[Path] = []
    for root in roots:
        paths += [root] if root.is_file() else root.rglob("*.py")
    return hash_value({path.relative_to(ROOT).as_posix(): hash_file(path) for path in paths})


def _read_git_commit() -> str | None:
    """Return the source's commit, or None if it is not a git checkout."""
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        return None
    command = ["git", "describe", "--always", "--dirty"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip() or None


@cache
def get_source_version() -> SourceVersion:
    """Return the version at the first call, so that edits during a run are ignored."""
    versions = {name: version(name) for name in RECORDED_DISTRIBUTIONS} | {
        "python": platform.python_version()
    }
    return SourceVersion(hash_source_files(), _read_git_commit(), versions)
