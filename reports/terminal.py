"""Results tables on standard output."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..evaluation.results import Results
from .summary import format_summary_sentences
from .tables import format_number, format_table

TABLE_TITLES = {
    "mae": "Remaining duration: mean ± SD over test surgeries",
    "facts": "Gain from the covariates",
    "intervals": "80% intervals",
    "phase_scores": "Phase recognition: mean ± SD over surgeries",
    "segment_scores": "Segments",
    "phases": "By phase",
    "structures": "Segmentation: mean ± SD over test images",
    "boundaries": "Dice and boundary metrics: mean ± SD over test images",
    "labels": "Classification: pooled over test frames",
    "anticipation": "Anticipation, in minutes: pooled over seconds, averaged over classes",
    "test_scores": "Test scores",
    "ranking": "Box IoU",
    "trials": "Trials, on validation data",
    "side_by_side": "Mean ± SD over seeds",
    "methods": "Mean ± SD over seeds",
    "seeds": "Each seed",
    "scored": "Scored",
}


def print_results(results: Results) -> None:
    """Print the result tables, then the summary sentences. For several seeds, print only means."""
    console = Console(markup=False, highlight=False, emoji=False)
    table_names = [name for name in ("methods", "seeds") if name in results.tables][:1]
    tables = {
        TABLE_TITLES[name]: [
            row for row in results.tables[name] if row.get("range", "all") == "all"
        ]
        for name in table_names or TABLE_TITLES
        if name in results.tables
    }
    if not tables and results.metrics:
        tables["Validation"] = [
            {"metric": key, "value": value} for key, value in results.metrics.items()
        ]
    for title, rows in tables.items():
        text_table = format_table(rows)
        table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
        for index, (heading, is_numeric) in enumerate(
            zip(text_table.headings, text_table.numeric, strict=True)
        ):
            width = max(
                len(cell) for cell in (*heading.split(), *(row[index] for row in text_table.rows))
            )
            table.add_column(
                Text(heading),
                justify="right" if is_numeric else "left",
                width=max(width, min(len(heading), 12)),
            )
        for row in text_table.rows:
            table.add_row(*map(Text, row))
        # Widen the console so that a narrow terminal wraps lines and no number is truncated.
        console.width = max(console.width, sum((column.width or 0) + 3 for column in table.columns))
        console.print(table)
    if "headline" in results.tables:
        seed_count = len({row.get("seed") for row in results.tables.get("history", ())})
        print(*format_summary_sentences(results, seed_count), sep="\n")
    elif "iou" in results.metrics:
        iou, rate = (format_number(results.metrics[key]) for key in ("iou", "false_alarm_rate"))
        print(f"Mean IoU over structures: {iou}. False alarm rate: {rate}")
