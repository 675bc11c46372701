"""Text and tables as Markdown."""

import re

from .tables import TextTable


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|#~$&])", r"\\\1", " ".join(text.split()))


def format_markdown_table(table: TextTable) -> str:
    separator = ["--:" if numeric else "---" for numeric in table.numeric]
    headings, *rows = ([*map(escape_markdown, row)] for row in (table.headings, *table.rows))
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, separator, *rows))
