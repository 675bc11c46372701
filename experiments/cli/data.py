"""The `inspect` and `cache` commands."""

import json
from datetime import date
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ...core.errors import Problems, UserError
from .score import Fps, SurgeryPattern, Tier, Times, check_html_suffix, use_option_names


def inspect(
    data: Annotated[Path, Argument(help="The data set's directory.")],
    out: Annotated[
        Path | None,
        Option(help="The HTML report to write. Default: inspection.html, or none with --json."),
    ] = None,
    format_name: Annotated[
        str | None, Option("--format", help="The data format (data.format). Detected by default.")
    ] = None,
    split: Annotated[
        Path | None, Option(help="A split file that overrides the data set's split.")
    ] = None,
    fps: Fps = None,
    times: Times = None,
    tier: Tier = None,
    surgery_pattern: SurgeryPattern = None,
    images: Annotated[bool, Option(help="Write sample images to a second HTML page.")] = True,
    as_json: Annotated[bool, Option("--json", help="Print the result as one JSON object.")] = False,
) -> None:
    """Show the contents of a data set and how they are parsed."""
    from ...reports.inspection import format_inspection_summary, write_inspection_page
    from ...sources.base import Request
    from ..inspection.command import inspect_directory

    out = out or (None if as_json else Path("inspection.html"))
    check_html_suffix(out)
    request = Request(
        data, fps=fps, times=times, tier=tier, trusts_headers=True, surgery_pattern=surgery_pattern
    )
    with use_option_names():
        result = inspect_directory(request, format_name, split)
    if out:
        write_inspection_page(out, data.resolve().name, result, images)
    if as_json:
        print(json.dumps(result.to_json()))
    else:
        summary = {"Size": result.format_dataset_size()} | result.read_summary
        lines = format_inspection_summary(
            summary, result.unused_file_rows, result.samples.blank_names
        )
        print(*lines, *(f"Problem: {error}" for error in result.errors), f"Page: {out}", sep="\n")


def cache(
    directory: Annotated[
        Path | None,
        Option("--dir", help="The cache directory (data.cache). Default: the user's cache."),
    ] = None,
    remove: Annotated[
        Path | None,
        Option(metavar="DATA", help="Remove the entries of data under this directory."),
    ] = None,
    clear: Annotated[bool, Option("--clear", help="Remove all entries.")] = False,
) -> None:
    """List or remove cache entries. Entries in use by a running job are not removed."""
    from ...sources.cache import layout
    from ...sources.cache.locks import remove_entry

    root = layout.resolve_cache_root(directory)
    entries = list(layout.iter_cache_entries(root))
    if remove and not clear:
        data_directory = remove.expanduser().resolve()
        entries = [
            entry
            for entry in entries
            if entry.data_root and entry.data_root.is_relative_to(data_directory)
        ]
        if not entries:
            raise UserError(
                f"{root}: has no cache entry for {data_directory}. Run `lapsight cache` to list "
                "the entries.",
                key="--remove",
            )
    groups: dict[str, dict[str, list[layout.CacheEntry]]] = {}
    for entry in entries:
        if entry.data_root:
            heading = f"{entry.data_root}{'' if entry.data_root.exists() else ' (no longer there)'}"
        else:
            heading = "Of release 0.1, and no longer read"
        groups.setdefault(heading, {}).setdefault(entry.entry_type, []).append(entry)
    total_bytes = 0
    for heading, entries_by_type in groups.items():
        print(heading)
        for entry_type, group in entries_by_type.items():
            file_stats = [stat for entry in group for stat in entry.file_stats]
            size_bytes = sum(stat.st_size for stat in file_stats)
            modified = date.fromtimestamp(max((stat.st_mtime for stat in file_stats), default=0))
            print(
                f"  {entry_type:16} {len(group):6} entries {size_bytes / 2**20:10.1f} MiB, "
                f"last made {modified}"
            )
            total_bytes += size_bytes
    if remove or clear:
        with Problems() as errors:
            for entry in entries:
                with errors.collect():
                    remove_entry(entry)
    print(f"{'Removed' if remove or clear else 'Stored'}: {total_bytes / 2**20:.1f} MiB in {root}")
