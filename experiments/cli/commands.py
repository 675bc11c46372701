"""The `lapsight` command. Subcommands import their dependencies lazily, for fast startup."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from ...core.errors import UserError
from ...core.malloc_tuning import configure_malloc
from ..config.recipe_files import list_builtin_files, read_description
from .data import cache, inspect
from .exit_status import run_with_exit_status
from .options import AllowImport, FoldSelectionOption, Out, Overwrite, check_directory_empty
from .prediction import export, extract, predict, rank, review
from .score import Fps, Horizon, PhaseIds, Tier, Times, score, use_option_names

if TYPE_CHECKING:
    from ..config.schema import TaskConfig
    from ..evaluation_config import EvaluatedModel

app = Typer(
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(score, name="score")
app.command()(inspect)
app.command()(cache)

SETTINGS_CONTEXT = {"ignore_unknown_options": True}


def _complete_recipe_name(incomplete: str) -> list[str]:
    return [name for name in list_builtin_files("recipes") if name.startswith(incomplete)]


def _complete_setting_key(incomplete: str) -> list[str]:
    from ..config.keys import list_keys
    from ..loading import resolve_task_class
    from ..task_registry import BUILTIN_TASKS

    classes = (resolve_task_class(name).config_class for name in BUILTIN_TASKS)
    keys = dict.fromkeys(key for config_class in classes for key in list_keys(config_class))
    return [f"{key}=" for key in keys if key.startswith(incomplete)]


Recipe = Annotated[
    str,
    Argument(
        help="A recipe's name, such as rsd or anatomy; a YAML file; or a task as module:Class.",
        autocompletion=_complete_recipe_name,
    ),
]
Settings = Annotated[
    list[str] | None,
    Argument(metavar="[KEY=VALUE]...", show_default=False, autocompletion=_complete_setting_key),
]


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print(f"lapsight {version('lapsight')}")
        raise Exit


@app.callback()
def _handle_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Predict surgical phase, remaining duration and anatomy from laparoscopic video."""
    from ...core.logs import configure_logging

    configure_logging()


def _load_cli_config(recipe: str, settings: list[str] | None) -> TaskConfig:
    from ..config.yaml_io import parse_overrides, read_local_settings
    from ..loading import load_config
    from ..tracking.wandb_settings import get_agent_settings

    layers = map(parse_overrides, (read_local_settings(), settings or []))
    return load_config(recipe, *layers, get_agent_settings())


def _launch_job(
    config: TaskConfig, arguments: list[str], evaluated: EvaluatedModel | None = None
) -> None:
    from .. import runner
    from ..pipeline import launch

    if config.run.trial:
        launch.exit_on_parent_death()
    launch.select_agent_gpus(config.trainer)
    process_count = launch.count_processes_to_start(config.trainer)
    if process_count > 1:
        launch.launch_ranks(process_count, arguments)
    runner.run_job(config, evaluated)


@app.command()
def recipes() -> None:
    """List the recipes."""
    files = list_builtin_files("recipes")
    for name, path in files.items():
        print(f"{name:{max(map(len, files))}}  {read_description(path)}")


@app.command(context_settings=SETTINGS_CONTEXT)
def run(
    recipe: Recipe,
    settings: Settings = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only validate, and list the stages that would run.")
    ] = False,
) -> None:
    """Run every stage of a recipe, resuming unfinished stages."""
    config = _load_cli_config(recipe, settings)
    if dry_run:
        from .. import runner

        runner.print_dry_run(config)
    else:
        _launch_job(config, ["run", recipe, *(settings or [])])


@app.command(context_settings=SETTINGS_CONTEXT)
def prepare(recipe: Recipe, settings: Settings = None) -> None:
    """Validate the settings and the data, and populate the frame cache, without training."""
    config = _load_cli_config(recipe, settings)
    from .. import planning
    from ..inspection.command import format_data_summary

    plan = planning.prepare_run(config)
    print(*format_data_summary(plan.task.data), sep="\n")
    surgery_count = len(plan.task.data.surgery_summaries)
    print(f"{surgery_count} surgeries are checked and ready, in {len(plan.folds)} fold(s).")


@app.command(context_settings=SETTINGS_CONTEXT)
def evaluate(
    run: Path,
    settings: Settings = None,
    fold: FoldSelectionOption = None,
    allow_import: AllowImport = None,
) -> None:
    """Score a run, or a built-in module's .ckpt, on other data, given as data.root=..."""
    from ..evaluation_config import load_evaluation_config

    config, model = load_evaluation_config(run, settings or [], fold, allow_import or [])
    options = [] if fold is None else [f"--fold={fold}"]
    options += [f"--allow-import={module}" for module in allow_import or ()]
    _launch_job(config, ["evaluate", str(run), *(settings or []), *options], model)


@app.command(context_settings=SETTINGS_CONTEXT)
def sweep(
    file: Annotated[str, Argument(help="A W&B-format YAML file, or a built-in sweep's name.")],
    settings: Settings = None,
    trials: Annotated[
        int | None, Option(min=1, help="By default run_cap, the whole grid, or 20.")
    ] = None,
    parallel: Annotated[
        int | None, Option(min=1, help="Concurrent trials; by default one per GPU.")
    ] = None,
    wandb: Annotated[bool, Option("--wandb", help="Let the W&B server choose the trials.")] = False,
    join: Annotated[
        str | None,
        Option(metavar="ENTITY/PROJECT/ID", help="Join an existing W&B sweep as an agent."),
    ] = None,
) -> None:
    """Search over settings, on validation data only."""
    from ..sweeps.local import run_local_sweep
    from ..sweeps.remote import run_wandb_sweep
    from ..sweeps.sweep import Sweep

    loaded_sweep = Sweep.from_file(file, settings or [])
    if wandb or join:
        run_wandb_sweep(loaded_sweep, file, settings or [], trials, join)
    else:
        run_local_sweep(loaded_sweep, trials, parallel)
    loaded_sweep.report_results()


@app.command()
def compare(
    runs: Annotated[
        list[str], Argument(help="Runs, RUN:METHOD, or directories of external predictions.")
    ],
    out: Annotated[Path, Option(help="Ends in .html, .csv, .tex or .md.")] = Path(
        "comparison.html"
    ),
    metric: Annotated[
        list[str] | None,
        Option(help="Such as edit or iou/liver. Repeatable; the first decides the verdict."),
    ] = None,
    truth: Annotated[
        Path | None, Option(help="The labels for predictions; by default the first run's data.")
    ] = None,
    fps: Fps = None,
    times: Times = None,
    tier: Tier = None,
    phase_ids: PhaseIds = None,
    horizon: Horizon = None,
    overwrite: Overwrite = False,
) -> None:
    """Test whether each run is better or worse than the first."""
    from ...reports.comparison import describe_differences
    from ...reports.comparison_files import check_output_suffix, write_comparison
    from ...reports.page import PAGE_SUFFIXES
    from ...reports.terminal import print_results
    from ...sources.base import Request
    from ..scoring.compare import compare as compare_runs
    from ..scoring.external_predictions import ExternalOptions

    check_output_suffix(out)
    with use_option_names():
        read_options = Request(Path(), fps=fps, times=times, tier=tier)
        external_options = ExternalOptions(truth, read_options, phase_ids, horizon)
        results, caveats = compare_runs(runs, metric or (), external_options)
        is_page = out.suffix.lower() in PAGE_SUFFIXES
        prediction_sections = results.build_prediction_sections() if is_page else []
    write_comparison(out, results, caveats, overwrite, prediction_sections)
    print(*describe_differences(results), sep="\n", end="\n\n")
    print_results(results)
    print(*caveats, f"Report: {out}", sep="\n")


for command in (export, predict, review, rank, extract):
    app.command()(command)


@app.command()
def synth(
    layout: Annotated[str, Argument(help="cholec80 or dsad.")],
    directory: Path,
    videos: Annotated[int, Option(min=1, help="cholec80: the number of surgeries.")] = 60,
    seconds: Annotated[
        int, Option(min=10, max=20_000, help="cholec80: the typical surgery duration.")
    ] = 100,
    frames: Annotated[int, Option(min=1, help="dsad: images for each organ and surgery.")] = 2,
    seed: Annotated[int, Option(min=0)] = 0,
) -> None:
    """Write generated data in a data set's real layout."""
    from ...core.files import write_directory_atomically, write_text
    from ...sources.io.name_lookup import SYNTHETIC_MARKER_FILE
    from ...sources.synthetic.cholec80 import generate_cholec80
    from ...sources.synthetic.dsad import generate_dsad

    if layout not in ("cholec80", "dsad"):
        raise UserError(f"Unknown layout '{layout}'. Use cholec80 or dsad.", key="layout")
    check_directory_empty(directory)
    with write_directory_atomically(directory) as staging_directory:
        write_text(
            staging_directory / SYNTHETIC_MARKER_FILE,
            "lapsight synth generated this data. It shows no surgery.\n",
        )
        if layout == "dsad":
            generate_dsad(staging_directory, frames, seed)
        else:
            generate_cholec80(staging_directory, videos, seconds, seed)
    print(f"Generated data in the {layout} layout: {directory}")


@app.command()
def demo(out: Out = Path("runs/demo")) -> None:
    """Generate small data sets and run both pipelines, with no download and no login."""
    from .demo import run_demo

    run_demo(out, lambda arguments: app(arguments, standalone_mode=False))


@app.command()
def dashboard(task: str, entity: Annotated[str, Option()], project: str = "lapsight") -> None:
    """Create the W&B workspace of a task: a built-in name, or a custom module:Class."""
    from ...evaluation.metric_specs import MetricCatalog
    from ..loading import resolve_task_class
    from ..tracking.dashboards import publish_workspace

    task_class = resolve_task_class(task)
    catalog = MetricCatalog(task_class.metrics, task_class.methods)
    print(publish_workspace(task, catalog, entity, project))


def main() -> None:
    configure_malloc()
    run_with_exit_status(lambda: app(prog_name="lapsight"))
