"""Generate formats.md from the registered formats."""

from pathlib import Path

from lapsight.sources.base import MaskFormat, SurgeryFormat
from lapsight.sources.formats import filter_formats

INTRODUCTION = """# Formats

A directory's format is detected from its files, unless `data.format` names it. [Data](data.md) has
the details. A reader that has met no real file was written from descriptions, and is tested on a
rebuilt layout: look at what `lapsight inspect` shows before you trust it. A data set's own split is
used with `split.folds=1`.
"""


def render_page() -> str:
    """Return the Markdown text of formats.md."""
    lines = [INTRODUCTION]
    for title, base_class in (("Phases and durations", SurgeryFormat), ("Masks", MaskFormat)):
        lines += [
            f"## {title}",
            "",
            "| Data | `data.format` | Files | Own split | Met real files |",
        ]
        lines.append("|---|---|---|---|---|")
        for name, format_class in sorted(
            filter_formats(base_class).items(), key=lambda item: item[1].title.lower()
        ):
            cells = [
                format_class.title,
                f"`{name}`",
                format_class.layout,
                format_class.own_split,
                format_class.met_real_files,
            ]
            lines.append(f"| {' | '.join(cells)} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_name("formats.md").write_text(render_page(), encoding="utf-8")
