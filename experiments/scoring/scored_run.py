"""Metadata of the run whose predictions `score` reads."""

from dataclasses import dataclass
from pathlib import Path

from ...core.errors import UserError
from ...core.manifest import (
    RUN_FILE,
    Manifest,
    find_fold_directory,
    list_seed_directories,
    read_versioned_json,
)
from ...sources.io.tables import read_table
from ...sources.splits.files import read_split


@dataclass(frozen=True)
class ScoredRun:
    """The run whose predictions are being scored."""

    directory: Path
    includes_all_methods: bool
    """Whether `--pred` is the run or its `predictions` directory, rather than one method's."""

    @staticmethod
    def find_enclosing(prediction_path: Path) -> ScoredRun | None:
        """Find the run at `prediction_path`, or the run whose predictions contain that path.

        Raises:
            UserError: If `prediction_path` is a run with several seeds.
        """
        path = prediction_path.absolute()
        if (path / RUN_FILE).is_file():
            first_seed_directory = list_seed_directories(path)[0]
            if first_seed_directory != path:
                raise UserError(
                    f"{path}: has several seeds. Score one of them, such as {first_seed_directory}."
                )
            return ScoredRun(path, includes_all_methods=True)
        for directory in (path, *path.parents[:2]):
            if directory.name == "predictions" and (directory.parent / RUN_FILE).is_file():
                return ScoredRun(directory.parent, includes_all_methods=directory == path)
        return None

    def load_manifest(self, fold_index: int | None = None) -> Manifest:
        return Manifest.load(find_fold_directory(self.directory, fold_index))

    def list_method_directories(self, column: str) -> list[Path]:
        """List the directories of the methods that predict `column`, the preferred one last."""
        directories = []
        for method in self.load_manifest().methods:
            directory = self.directory / "predictions" / method
            first_file = next(directory.glob("*.csv"), None)
            if first_file and column in read_table(first_file, ["second"]):
                directories.append(directory)
        return directories

    def read_horizons_s(self) -> dict[str, float]:
        """Map each test surgery to the horizon, in seconds, of the model that predicted it."""
        folds = read_split(self.directory / "splits.csv")
        horizons_s: dict[str, float] = {}
        for fold_index in read_versioned_json(self.directory / RUN_FILE).get("folds", []):
            if horizon_s := self.load_manifest(fold_index).statistics.horizon_s:
                horizons_s |= dict.fromkeys(folds[fold_index].test, horizon_s)
        return horizons_s
