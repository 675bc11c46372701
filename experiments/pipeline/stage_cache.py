"""The directories of stages, each named by a hash of all that decides its result.

A stage that is run again gets a new directory, `<name>-<hash>-2`, so nothing finished is deleted,
and the stages that depend on it run again too.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from ...core.errors import UserError
from ...core.files import (
    PARTIAL_PREFIX,
    compute_checksums,
    find_changed_files,
    hash_value,
    read_json,
    write_json,
)
from ...core.manifest import FORMAT_VERSION, HASH_VERSION
from .distributed import DistributedContext
from .source_version import SourceVersion, get_source_version

logger = logging.getLogger(__name__)

DONE_FILE = "done.json"
STARTED_FILE = "started.json"
CHECKPOINT_FILE = "last.ckpt"
FIT_FILE = "fit.json"
CURVES_DIRECTORY = "curves"
"""In a trial's directory: the history of each fit so far, which the sweep reads."""
_BOOKKEEPING_FILES = {DONE_FILE, STARTED_FILE, CHECKPOINT_FILE, "lock", "wandb-id"}


def read_source_versions(directory: Path) -> list[SourceVersion]:
    """Read each source version that ran a stage: several if it was resumed after an edit."""
    if (directory / STARTED_FILE).exists():
        return [SourceVersion(**fields) for fields in read_json(directory / STARTED_FILE)["code"]]
    has_started = (directory / DONE_FILE).exists() or (directory / CHECKPOINT_FILE).exists()
    return [SourceVersion()] if has_started else []


def _has_other_source(directory: Path) -> bool:
    current = get_source_version().source
    return any(version.source != current for version in read_source_versions(directory))


def _read_field(path: Path, name: str) -> dict[str, str]:
    return read_json(path).get(name, {}) if path.exists() else {}


def _hash_results(directories: Sequence[Path]) -> dict[str, str]:
    return {path.name: hash_value(_read_field(path / DONE_FILE, "files")) for path in directories}


def _find_damaged_file(directory: Path) -> Path | None:
    try:
        changed = find_changed_files(directory, _read_field(directory / DONE_FILE, "files"))
    except UserError:
        changed = [DONE_FILE]
    return directory / changed[0] if changed else None


@dataclass(frozen=True)
class StageCache:
    """The stage directories under `root`."""

    root: Path
    ranks: DistributedContext
    overwrite: bool = False
    """Whether to run a stage again if it is damaged, or if another source version ran it."""

    def select_directory(self, name: str, key: dict[str, Any], upstream: Sequence[Path]) -> Path:
        """Return the directory of the stage `name`, whose dependencies are in `upstream`."""
        base_name = f"{name}-{hash_value([HASH_VERSION, key])}"
        suffixes = (path.name.rpartition("-")[2] for path in self.root.glob(f"{base_name}-*"))
        attempt = max((int(suffix) for suffix in suffixes if suffix.isdigit()), default=1)
        latest = self.root / (base_name if attempt == 1 else f"{base_name}-{attempt}")
        damaged_file = _find_damaged_file(latest)
        if damaged_file and not self.overwrite:
            raise UserError(
                f"{damaged_file}: is missing or damaged. Restore it from a copy, or set "
                "run.overwrite=true to compute this stage and those after it again."
            )
        # An upstream directory that was deleted and filled again may hold other results.
        stored, current = _read_field(latest / STARTED_FILE, "upstream"), _hash_results(upstream)
        is_stale = any(stored[name] != current[name] for name in stored.keys() & current.keys())
        if damaged_file or is_stale or (self.overwrite and _has_other_source(latest)):
            return self.root / f"{base_name}-{attempt + 1}"
        return latest

    def run_once(
        self,
        directory: Path,
        key: dict[str, Any],
        upstream: Sequence[Path],
        function: Callable[[], None],
        title: str,
    ) -> None:
        """Call `function` on every rank, unless `directory` is finished. It ends with a barrier."""
        lock = FileLock(directory / "lock")
        try:
            if self.ranks.run_on_rank_zero(
                lambda: _acquire_stage(directory, upstream, lock, title)
            ):
                function()
                self.ranks.run_on_rank_zero(lambda: _mark_done(directory, key))
        finally:
            lock.release()


def _acquire_stage(directory: Path, upstream: Sequence[Path], lock: FileLock, title: str) -> bool:
    """Return whether the stage must run, in which case `lock` is held."""
    if not (directory / DONE_FILE).exists():
        directory.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except TimeoutError:
            logger.info(f"{title}: waiting for another job that is working on it")
            lock.acquire()
    if (directory / DONE_FILE).exists():
        note = ", by other code (run.overwrite=true does it again)"
        logger.info(f"{title}: done before{note if _has_other_source(directory) else ''}")
        return False
    logger.info(title)
    for partial_path in directory.rglob(f"{PARTIAL_PREFIX}*"):
        partial_path.unlink()
    current = get_source_version()
    versions = [version for version in read_source_versions(directory) if version != current]
    record = {"code": list(map(asdict, [*versions, current])), "upstream": _hash_results(upstream)}
    write_json(directory / STARTED_FILE, record)
    return True


def _mark_done(directory: Path, key: dict[str, Any]) -> None:
    files = compute_checksums(directory, _BOOKKEEPING_FILES)
    write_json(
        directory / DONE_FILE, {"format_version": FORMAT_VERSION, "key": key, "files": files}
    )
    (directory / CHECKPOINT_FILE).unlink(missing_ok=True)  # a finished fit is never resumed
