"""Replacement of a run's output files that never overwrites or deletes a user's files."""

import logging
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ...core.errors import format_truncated_list
from ...core.files import compute_checksums, hash_file, read_json, write_json

logger = logging.getLogger(__name__)

MANIFEST_NAME = ".published.json"
BACKUP_DIRECTORY_NAME = "kept"


class OutputTransaction:
    """A replacement of a run's outputs: call `prepare`, `commit` and `finalize` in order.

    A manifest records the checksum of each file that the run wrote. Only those files are replaced
    or removed. A conflicting file that a user created or edited moves to `kept/<time>/`.

    Args:
        run_directory: The destination of the files.
        staging_directory: A subdirectory of `run_directory` with the complete new outputs.
        manifest_name: The manifest's file name in `run_directory`, `.published.json` by default.
    """

    def __init__(
        self, run_directory: Path, staging_directory: Path, manifest_name: str = MANIFEST_NAME
    ) -> None:
        self._run_directory = run_directory
        self._staging_directory = staging_directory
        self._manifest_path = run_directory / manifest_name
        self._new_checksums = compute_checksums(staging_directory)
        self._manifest: dict[str, list[str]] = (
            read_json(self._manifest_path) if self._manifest_path.exists() else {}
        )
        timestamp = time.strftime("%Y-%m-%d-%H%M%S")
        self._backup_directory = run_directory / BACKUP_DIRECTORY_NAME / timestamp
        self._backed_up_names: list[str] = []

    @staticmethod
    def has_manifest(run_directory: Path) -> bool:
        """Return whether `run_directory` has a manifest. Release 0.1 wrote none."""
        return (run_directory / MANIFEST_NAME).exists()

    def prepare(self) -> None:
        """Record both the old and the new checksum of each file in the manifest.

        An interrupted `commit` then leaves no file that appears to be a user's. This is the last
        write before the renames, and so the last step that can fail.
        """
        for name, checksum in self._new_checksums.items():
            self._manifest[name] = [*self._manifest.get(name, []), checksum]
        write_json(self._manifest_path, self._manifest)

    def commit(self, outdated: Iterable[str] = ()) -> None:
        """Move the staged files to the run directory, and remove the obsolete outputs.

        Args:
            outdated: Relative paths of obsolete files that are not in the manifest.
        """
        for name in self._new_checksums:
            self._back_up_user_file(name)
            destination = self._run_directory / name
            destination.parent.mkdir(parents=True, exist_ok=True)
            (self._staging_directory / name).replace(destination)
        for name in {*self._manifest, *outdated} - self._new_checksums.keys():
            self._back_up_user_file(name)
            self._remove_file_and_empty_parents(name)

    def finalize(self) -> None:
        """Drop the old checksums from the manifest, and log the files that were backed up."""
        manifest = {name: [checksum] for name, checksum in self._new_checksums.items()}
        write_json(self._manifest_path, manifest)
        if self._backed_up_names:
            logger.warning(
                "Files that were edited, or not written by this run, were moved to %s: %s",
                self._backup_directory,
                format_truncated_list(self._backed_up_names),
            )

    def _back_up_user_file(self, name: str) -> None:
        path = self._run_directory / name
        if not path.is_file() or hash_file(path) in self._manifest.get(name, ()):
            return
        while (self._backup_directory / name).exists():
            directory_name = f"{self._backup_directory.name}+"
            self._backup_directory = self._backup_directory.with_name(directory_name)
        backup_path = self._backup_directory / name
        backup_path.parent.mkdir(parents=True, exist_ok=True)
        path.rename(backup_path)
        self._backed_up_names.append(name)

    def _remove_file_and_empty_parents(self, name: str) -> None:
        (self._run_directory / name).unlink(missing_ok=True)
        with suppress(OSError):
            for directory in Path(name).parents[:-1]:
                (self._run_directory / directory).rmdir()
