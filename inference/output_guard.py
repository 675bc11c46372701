"""Protection of the files that an earlier `predict` or `extract` command wrote."""

from collections.abc import Generator, Iterable
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..core.errors import UserError
from ..core.files import hash_value


def check_outputs_absent(paths: Iterable[Path]) -> None:
    """Raise `UserError` if any of the output `paths` exists."""
    for path in paths:
        if path.exists():
            raise UserError(f"{path}: exists already. Choose another --out, or pass --overwrite.")


def check_outside_input(output_directory: Path, source: Path) -> None:
    """Raise `UserError` if a later command would read the outputs as part of `source`."""
    if source.is_dir() and output_directory.resolve().is_relative_to(source.resolve()):
        raise UserError(
            f"{output_directory}: is inside the input directory {source}. Choose another --out.",
            key="--out",
        )


@contextmanager
def guard_outputs(
    output_directory: Path, paths: Iterable[Path], overwrite: bool, command: Any
) -> Generator[None]:
    """Reject existing outputs, unless a failed attempt of the same command left them.

    Args:
        output_directory: Contains a marker file until the block succeeds.
        paths: The files and directories that the block writes.
        overwrite: Whether existing outputs may be replaced in any case.
        command: JSON values that identify the model and the input.
    """
    paths = list(paths)
    marker = output_directory / f".unfinished-{hash_value(command)}"
    # Each line is an output that this command has claimed, so a new input's is still protected.
    claimed_hashes = set(marker.read_text().split()) if marker.exists() else set()
    paths_by_hash = {
        hash_value(path.relative_to(output_directory).as_posix()): path for path in paths
    }
    if not overwrite:
        check_outputs_absent(
            path for key, path in paths_by_hash.items() if key not in claimed_hashes
        )
    output_directory.mkdir(parents=True, exist_ok=True)
    # Revoke the claims of other commands on these outputs.
    for other_marker in output_directory.glob(".unfinished-*"):
        other_marker.write_text(
            "\n".join(set(other_marker.read_text().split()) - paths_by_hash.keys())
        )
        if not other_marker.stat().st_size:
            other_marker.unlink()
    marker.write_text("\n".join(claimed_hashes | paths_by_hash.keys()))
    is_finished = False
    try:
        yield
        is_finished = True
    finally:
        if is_finished or not any(path.exists() for path in paths):
            marker.unlink(missing_ok=True)
