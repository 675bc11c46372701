"""The scores of a comparison as a LaTeX table, which needs no package."""

from collections.abc import Sequence

from ..evaluation.results import Results, Rows, format_sd_key
from .summary import format_metric_heading
from .tables import MISSING_VALUE_TEXT, format_table

MAX_METRIC_COLUMNS = 4
"""More do not fit on a page, so the metrics then become rows."""
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",
        "*": "{*}",
        "\n": " ",
        "±": r"$\pm$",
        "≤": r"$\leq$",
        MISSING_VALUE_TEXT: "--",
    }
)


def _escape_text(text: str) -> str:
    return text.translate(_LATEX_ESCAPES)


def _format_metric_column(results: Results, metric: str) -> list[str]:
    """Format the heading of `metric`, and each run's cell. The best one is bold."""
    rows: Rows = [
        {key: row.get(key) for key in ("run", metric, format_sd_key(metric))}
        for row in results.tables["side_by_side"]
    ]
    cells = [
        _escape_text(row[-1] if row[1:] else MISSING_VALUE_TEXT) for row in format_table(rows).rows
    ]
    heading = _escape_text(format_metric_heading(metric))
    higher_is_better = results.catalog.get_spec(metric).higher_is_better
    values = [row[metric] for row in rows if row[metric] is not None and row[metric] == row[metric]]
    if higher_is_better is None or not values:
        return [heading, *cells]
    best = max(values) if higher_is_better else min(values)
    return [
        heading + (r" $\uparrow$" if higher_is_better else r" $\downarrow$"),
        *(
            rf"\textbf{{{cell}}}" if row[metric] == best else cell
            for row, cell in zip(rows, cells, strict=True)
        ),
    ]


def _format_caption(results: Results) -> str:
    surgeries, seeds = (
        " / ".join(dict.fromkeys(str(row[key]) for row in results.tables["side_by_side"]))
        for key in ("surgeries", "seeds")
    )
    spread = "from one seed" if seeds == "1" else f"as the mean ± SD over {seeds} seeds"
    return _escape_text(f"Scores on {surgeries} test surgeries, {spread}. The best mean is bold.")


def format_latex_table(results: Results, notes: Sequence[str]) -> str:
    """Format the table `side_by_side` as a `table` environment, after `notes` as comments."""
    rows = results.tables["side_by_side"]
    keys = dict.fromkeys(key for row in rows for key in row)
    metrics = [key for key in keys if format_sd_key(key) in keys]
    columns = [["", *(_escape_text(row["run"]) for row in rows)]]
    columns += [_format_metric_column(results, metric) for metric in metrics]
    is_transposed = len(metrics) > max(MAX_METRIC_COLUMNS, len(rows))
    cells = columns if is_transposed else list(zip(*columns, strict=True))
    heading, *body = ("    " + " & ".join(row) + r" \\" for row in cells)
    lines = [
        *(f"% {' '.join(note.split())}" for note in notes),
        r"\begin{table}",
        r"  \centering\small",
        rf"  \caption{{{_format_caption(results)}}}",
        r"  \label{tab:comparison}",
        rf"  \begin{{tabular}}{{l{'r' * (len(cells[0]) - 1)}}}",
        *(r"    \hline", heading, r"    \hline", *body, r"    \hline"),
        r"  \end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"
