"""Output formats of a comparison: HTML, CSV, LaTeX and Markdown."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from ..core.errors import UserError
from ..core.files import (
    PARTIAL_PREFIX,
    compute_checksums,
    hash_file,
    read_json,
    write_csv_rows,
    write_json,
    write_text,
)
from ..evaluation.results import Results
from .comparison import (
    METHODOLOGY_TEXT,
    SCORE_TABLE_CAPTION,
    build_comparison_sections,
    describe_differences,
)
from .latex import format_latex_table
from .markdown import escape_markdown, format_markdown_table
from .page import (
    PAGE_SUFFIXES,
    PageSummary,
    Section,
    is_generated_page,
    move_images_to_separate_page,
    save_figures,
    write_page,
)
from .tables import format_table

OUTPUT_SUFFIXES = (*PAGE_SUFFIXES, ".csv", ".tex", ".md")
TITLE = "Comparison of runs"


def check_output_suffix(path: Path) -> None:
    """Raise `UserError` unless the suffix of `path` is in `OUTPUT_SUFFIXES`."""
    if path.suffix.lower() not in OUTPUT_SUFFIXES:
        raise UserError(
            f"--out {path}: unsupported suffix {path.suffix!r}. Use .html, .csv, .tex or .md.",
            key="--out",
        )


def _format_markdown_report(results: Results, caveats: Sequence[str]) -> str:
    tables = results.tables
    blocks = [
        *map(escape_markdown, describe_differences(results)),
        *(f"> {escape_markdown(caveat)}" for caveat in caveats),
        SCORE_TABLE_CAPTION,
        format_markdown_table(format_table(tables["side_by_side"])),
    ]
    if "main_differences" in tables:
        blocks += [
            METHODOLOGY_TEXT,
            format_markdown_table(format_table(tables["main_differences"])),
        ]
    return "\n\n".join(blocks) + "\n"


def _write_csv(path: Path, results: Results, caveats: Sequence[str]) -> None:
    """Write a row for each run and metric, with its difference from the first run."""
    differences = {
        (row["run"], row["metric"]): {
            "against": row["against"],
            "against_metric": row["against_metric"] or row["metric"],
            "difference": row["difference"],
            "difference_low": row["low"],
            "difference_high": row["high"],
            "verdict": row["verdict"],
        }
        for row in results.tables.get("differences", [])
    }
    caveat_column = {"cautions": " ".join(caveats)}
    rows = [
        row | caveat_column | differences.get((row["run"], row["metric"]), {})
        for row in results.tables["runs"]
    ]
    write_csv_rows(path, rows)


def _get_images_path(path: Path) -> Path:
    return path.with_name(f"{path.stem}-images.html")


def _write_files(
    path: Path, results: Results, caveats: Sequence[str], prediction_sections: Sequence[Section]
) -> None:
    sections = build_comparison_sections(results, prediction_sections)
    suffix = path.suffix.lower()
    if suffix == ".csv":
        _write_csv(path, results, caveats)
    elif suffix == ".tex":
        write_text(path, format_latex_table(results, [*describe_differences(results), *caveats]))
    elif suffix == ".md":
        write_text(path, _format_markdown_report(results, caveats))
    else:
        subtitle = "All scores are on held-out surgeries."
        sections = move_images_to_separate_page(_get_images_path(path), TITLE, sections)
        summary = PageSummary(sentences=describe_differences(results))
        write_page(path, TITLE, subtitle, caveats, sections, summary)
    save_figures(path.with_name(f"{path.stem}-figures"), sections, as_pdf=suffix == ".tex")


def write_comparison(
    path: Path,
    results: Results,
    caveats: Sequence[str],
    overwrite: bool = False,
    prediction_sections: Sequence[Section] = (),
) -> None:
    """Write a comparison to `path`, and its figures to the directory `<stem>-figures`.

    Args:
        path: Output file. Its suffix selects the format.
        results: The comparison tables.
        caveats: Warnings to include in the output.
        overwrite: Whether to replace any existing file. If false, only unmodified output of an
            earlier comparison is replaced, and any other file raises `UserError`.
        prediction_sections: The runs' predictions side by side, for an HTML page.
    """
    directory = path.parent
    directory.mkdir(parents=True, exist_ok=True)
    checksums_path = directory / f"{path.stem}-figures" / ".checksums.json"
    previous_checksums = read_json(checksums_path) if checksums_path.exists() else {}

    def is_unchanged(name: str) -> bool:
        file = directory / name
        return file.is_file() and hash_file(file) == previous_checksums.get(name)

    with TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=directory) as staging_directory:
        _write_files(Path(staging_directory, path.name), results, caveats, prediction_sections)
        current_checksums = compute_checksums(Path(staging_directory))
        # Release 0.2.0 stored no checksums, so its page is identified by its content.
        is_replaceable = overwrite or (not previous_checksums and is_generated_page(path, TITLE))
        for name in () if is_replaceable else current_checksums:
            if (directory / name).exists() and not is_unchanged(name):
                raise UserError(
                    f"{directory / name} exists, and does not match a checksum that `compare` "
                    "recorded. Choose another --out, or pass --overwrite.",
                    key="--out",
                )
        # Another format's files may have the same stem, and are kept.
        suffixes = (".pdf",) if path.suffix.lower() == ".tex" else (".svg",)
        suffixes += (_get_images_path(path).name,) if path.suffix.lower() in PAGE_SUFFIXES else ()
        for name in previous_checksums.keys() - current_checksums.keys():
            if name.endswith(suffixes) and is_unchanged(name):
                (directory / name).unlink()
        write_json(checksums_path, previous_checksums | current_checksums)
        for name in current_checksums:
            (directory / name).parent.mkdir(exist_ok=True)
            Path(staging_directory, name).replace(directory / name)
