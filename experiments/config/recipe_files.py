"""The recipe and sweep files that come with the package, and the lookup of a user's."""

from pathlib import Path

from ...core.errors import UserError, suggest_closest_name

_DIRECTORIES = {"recipes": "recipes", "sweeps": "recipes/sweeps"}


def list_builtin_files(file_type: str) -> dict[str, Path]:
    """List the YAML files of `recipes` or `sweeps`, by name."""
    paths = (Path(__file__).parents[1] / _DIRECTORIES[file_type]).glob("*.yaml")
    return {path.stem: path for path in sorted(paths, key=lambda path: path.stem)}


def read_description(path: Path) -> str:
    """Read the comment in a file's first line."""
    return path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")


def resolve_yaml_path(name: str, file_type: str, base_directory: Path = Path()) -> Path:
    """Return the built-in file `name` of `file_type`, or else that path under `base_directory`."""
    builtin_files = list_builtin_files(file_type)
    path = builtin_files.get(name) or base_directory / Path(name).expanduser()
    if not path.is_file():
        raise UserError(
            f"'{name}' is neither a file nor one of the built-in {file_type}. "
            f"{suggest_closest_name(name, builtin_files)}"
        )
    return path
