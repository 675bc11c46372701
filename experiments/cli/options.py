"""The options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from ...core.errors import UserError

AllowImport = Annotated[
    list[str] | None,
    Option(metavar="MODULE", help="A custom module that defines the run's classes. Repeatable."),
]
Out = Annotated[Path, Option(help="The output path.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace results already in --out.")]
Device = Annotated[str, Option(help="cpu, cuda or cuda:N; auto is every GPU, if there is one.")]
Precision = Annotated[
    str, Option(help="float32; or auto, for the lowest within tolerance on validation data.")
]
FoldOption = Annotated[int | None, Option(help="The model's fold; the run's first by default.")]


def _parse_fold(text: str) -> int | str:
    if text != "all" and not text.isdecimal():
        raise BadParameter(f"{text} is neither a fold's index nor all.")
    return text if text == "all" else int(text)


FoldSelectionOption = Annotated[
    Any,
    Option(
        parser=_parse_fold,
        metavar="INDEX|all",
        help="The model's fold, or all for their ensemble; the run's first by default.",
    ),
]


def check_directory_empty(directory: Path) -> None:
    if directory.is_file() or (directory.is_dir() and any(directory.iterdir())):
        raise UserError(f"{directory}: exists and is not empty. Choose a new directory.")
