"""The `lapsight score` subcommands."""

import json
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option, Typer

from ...core.errors import UserError
from ...core.setting_names import use_setting_aliases

if TYPE_CHECKING:
    from ...core.records import SurgeryDataset
    from ...evaluation.results import Results

score = Typer(
    help="Score predictions from any source.", no_args_is_help=True, rich_markup_mode=None
)

Truth = Annotated[Path, Option(help="The ground truth: a data set or label files.")]
Pred = Annotated[Path, Option(help="A directory of predictions.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object. Fractions are 0 to 1.")]
Fps = Annotated[
    float | None,
    Option(min=0.01, help="The frame rate of frame indices, if the files do not specify it."),
]
Times = Annotated[
    Literal["elapsed", "clock", "minutes"] | None,
    Option(help="The time format of phase tables (data.times)."),
]
Tier = Annotated[str | None, Option(help="The tier that contains the phases (data.tier).")]
SurgeryPattern = Annotated[
    str | None,
    Option(help="The pattern of the surgery id in an image name (data.surgery_pattern)."),
]
PhaseIds = Annotated[
    str | None, Option(help="The names of predicted ids, such as 0=access,1=closure.")
]
Horizon = Annotated[
    float | None, Option(min=1, help="The horizon of p_ends_soon in seconds. Default: the run's.")
]


def use_option_names() -> AbstractContextManager[None]:
    """Make the readers' error messages name command-line options instead of `data.*` settings."""
    keys = ("fps", "times", "tier", "format", "surgery_pattern")
    return use_setting_aliases({f"data.{key}": f"--{key.replace('_', '-')}" for key in keys})


def check_html_suffix(output_path: Path | None) -> None:
    """Raise a `UserError` if `--out` is given without an HTML suffix."""
    from ...reports.page import PAGE_SUFFIXES

    if output_path and output_path.suffix.lower() not in PAGE_SUFFIXES:
        raise UserError(
            f"--out {output_path}: must end in .html. Use --json for the numbers.", key="--out"
        )


def _read_ground_truth(
    path: Path, fps: float | None, times: str | None, tier: str | None
) -> SurgeryDataset:
    from ...sources.base import Request
    from ...sources.predictions import read_ground_truth

    with use_option_names():
        return read_ground_truth(Request(path, fps=fps, times=times, tier=tier))


def _print_scores(results: Results, as_json: bool, **extra_fields: object) -> None:
    if as_json:
        from ...core.files import to_json

        print(json.dumps(to_json(results.metrics | extra_fields)))
    else:
        from ...reports.terminal import print_results

        print_results(results)


@score.command()
def phases(
    truth: Truth,
    pred: Pred,
    relaxed: Annotated[
        bool, Option("--relaxed", help="Use Cholec80's legacy protocol for unprefixed JSON keys.")
    ] = False,
    phase_ids: PhaseIds = None,
    fps: Fps = None,
    times: Times = None,
    tier: Tier = None,
    out: Annotated[
        Path | None, Option(help="A directory for CSV tables, with a row per video and phase.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Score phase predictions per second and per segment."""
    from ...core.files import write_csv_rows
    from ...sources.base import Request
    from ..scoring.phases import score_phase_files

    ground_truth = _read_ground_truth(truth, fps, times, tier)
    request = Request(pred, fps=fps, times=times, tier=tier)
    with use_option_names():
        results = score_phase_files(truth, ground_truth, request, relaxed, phase_ids)
    files = {out / f"{name}.csv": rows for name, rows in results.tables.items()} if out else {}
    if existing := [path for path in files if path.exists()]:
        raise UserError(f"{existing[0]}: exists already. Choose another --out.", key="--out")
    for path, rows in files.items():
        write_csv_rows(path, rows)
    _print_scores(results, as_json, protocol="relaxed" if relaxed else "strict")


@score.command()
def rsd(
    truth: Truth,
    pred: Pred,
    horizon: Horizon = None,
    fps: Fps = None,
    times: Times = None,
    tier: Tier = None,
    as_json: Json = False,
) -> None:
    """Score remaining-duration predictions."""
    from ..scoring.duration import score_duration_files

    ground_truth = _read_ground_truth(truth, fps, times, tier)
    _print_scores(score_duration_files(ground_truth, pred, horizon), as_json)


@score.command()
def classification(
    truth: Truth,
    pred: Pred,
    fps: Fps = None,
    surgery_pattern: SurgeryPattern = None,
    as_json: Json = False,
) -> None:
    """Score the probabilities of frame labels, against labels.csv or tool files."""
    from ...sources.base import Request
    from ..scoring.frame_labels import score_label_files

    with use_option_names():
        results = score_label_files(Request(truth, fps=fps, surgery_pattern=surgery_pattern), pred)
    _print_scores(results, as_json)


@score.command()
def anticipation(
    truth: Truth,
    pred: Pred,
    fps: Fps = None,
    times: Times = None,
    tier: Tier = None,
    as_json: Json = False,
) -> None:
    """Score the predicted minutes until tools and phases, in columns such as Clipper_5min."""
    from ..scoring.frame_labels import score_anticipation_files

    ground_truth = _read_ground_truth(truth, fps, times, tier)
    _print_scores(score_anticipation_files(ground_truth, pred), as_json)


@score.command()
def masks(
    truth: Truth,
    pred: Pred,
    classes: Annotated[
        str | None,
        Option(help="The classes to score, such as liver,colon. Default: the run's, or all."),
    ] = None,
    surgery_pattern: SurgeryPattern = None,
    nsd_tolerance_px: Annotated[
        float | None, Option(min=0, help="The tolerance of the NSD. Default: the run's, or 5.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Score masks saved as CLASS/IMAGE.png, or as one label map IMAGE.png."""
    from ..scoring.masks import score_mask_files

    class_names = classes.split(",") if classes else None
    results = score_mask_files(truth, pred, class_names, surgery_pattern, (), nsd_tolerance_px)
    _print_scores(results, as_json)


@score.command()
def boxes(
    truth: Truth,
    pred: Annotated[
        Path, Option(help="A directory with each reader's CVAT or COCO export, or COCO results.")
    ],
    label: Annotated[
        str | None, Option(help="The structure to score, if several are annotated.")
    ] = None,
    readers: Annotated[
        Path | None, Option(help="A table of reader, profession, experience.")
    ] = None,
    model: Annotated[
        list[Path] | None, Option(help="A run to rank with the readers. Repeatable.")
    ] = None,
    min_score: Annotated[float, Option(help="COCO results with a lower score are dropped.")] = 0.5,
    out: Annotated[Path | None, Option(help="Write an HTML page with the waterfall chart.")] = None,
    as_json: Json = False,
) -> None:
    """Rank readers and models by the IoU of their boxes."""
    from ...reports.boxes import write_ranking_page
    from ..scoring.boxes import score_box_files

    check_html_suffix(out)
    results = score_box_files(truth, pred, label, readers, model or [], min_score)
    if out:
        write_ranking_page(out, results)
    _print_scores(results, as_json, ranking=results.tables["ranking"])
