"""`run` and `evaluate`: a loop over seeds, folds and their stages."""

import logging
from collections.abc import Generator, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, closing, contextmanager
from copy import copy
from pathlib import Path

from ..core.concurrency import count_usable_cores, limit_usable_cores
from ..core.manifest import SavedModel
from ..core.processes import open_process_pool
from ..evaluation.results import Results
from ..inference.loading import load_saved_model
from ..reports.terminal import print_results
from ..sources.cache.layout import create_cache_directory
from ..sources.cache.locks import lock_for_reading
from ..sources.prepared.leakage import get_fold_provenance
from .config.schema import TaskConfig
from .evaluation_config import EvaluatedModel
from .loading import resolve_task_class
from .pipeline.devices import count_visible_gpus
from .pipeline.distributed import DistributedContext
from .pipeline.fold_results import save_fold_record
from .pipeline.run_description import describe_run
from .pipeline.run_directory import RunDirectory
from .pipeline.run_results import ResultWriter, RunState
from .pipeline.slurm import count_idle_nodes
from .pipeline.source_version import get_source_version
from .pipeline.stage import StageContext
from .pipeline.stage_cache import StageCache
from .pipeline.stage_graph import describe_pending_stages, run_stages
from .planning import RunPlan, get_stages, open_task, plan_run
from .tracking.async_wandb_client import AsyncWandbClient
from .tracking.runs import Tracker
from .tracking.wandb_settings import resolve_wandb_mode

logger = logging.getLogger(__name__)

MAX_CONCURRENT_FOLDS = 8
"""Limits memory use: each process takes about 1 GiB."""


def _describe_hardware(config: TaskConfig, ranks: DistributedContext, is_training: bool) -> str:
    precision = resolve_task_class(config.task).describe_precision(config, ranks.device)
    if precision is None:
        return "Device: cpu. Precision: float64, as no network runs."
    import torch

    device = f"cpu with {torch.get_num_threads()} thread(s)"
    if ranks.device != "cpu":
        device = f"cuda ({torch.cuda.get_device_name(ranks.device)})"
    line = f"Device: {device}"
    line += f", on each of {ranks.world_size} ranks." if ranks.world_size > 1 else "."
    line += f" Precision: {precision}." if precision and is_training else ""
    if (gpu_count := count_visible_gpus(config.trainer)) > ranks.local_world_size:
        line += f" Only {ranks.local_world_size} of this machine's {gpu_count} GPUs will work."
    if ranks.world_size == ranks.local_world_size and (idle_count := count_idle_nodes()):
        line += f" {idle_count} more node(s) of this job stay idle, unless srun starts the command."
    return line


def _run_fold(
    plan: RunPlan,
    directory: RunDirectory,
    ranks: DistributedContext,
    tracker: Tracker,
    index: int,
    is_dry: bool = False,
) -> StageContext:
    task, fold = copy(plan.task), plan.folds[index]
    task.config = directory.config  # has this seed
    path = plan.stored_models.get(index)
    stored = load_saved_model(path, plan.allow_import) if path else None
    network_ids = {}
    if stored and task.is_evaluation:
        model, source = stored, "".join(plan.source_hashes.values())
        network_ids = {name: value + source for name, value in stored.hash_weight_files().items()}
    else:
        model = SavedModel(task.build_manifest(fold), {}, plan.allow_import)
    context = StageContext(
        config=directory.config,
        ranks=ranks,
        tracker=tracker,
        surgeries=task.data.surgery_summaries,
        fold_index=index,
        fold=fold,
        source_hashes=plan.source_hashes,
        provenance=plan.provenance[index],
        initial_model=stored,
        model=model,
        network_ids=network_ids,
    )
    cache = StageCache(directory.stages, ranks, directory.config.run.overwrite)
    return run_stages(get_stages(task), context, cache, is_dry)


def _record_fold(plan: RunPlan, directory: RunDirectory, context: StageContext) -> None:
    task, provenance = plan.task, context.provenance
    if not task.is_evaluation:
        provenance |= get_fold_provenance(task.data, context.fold)
        provenance |= task.get_external_provenance(context)
    save_fold_record(directory.records, context, provenance)


def _create_tracker(plan: RunPlan, directory: RunDirectory, client: AsyncWandbClient) -> Tracker:
    description, version = describe_run(plan.task, plan.folds), get_source_version()
    commit = version.commit or f"v{version.versions['lapsight']}"
    return Tracker(directory.config, directory.run_id, directory.path, description, commit, client)


def _publish_results(plan: RunPlan, directory: RunDirectory, tracker: Tracker) -> Results:
    """Score the folds that are finished, by this job or by any other."""
    task = plan.task
    writer = ResultWriter(directory.config, task)

    def write(staging: Path, previous_state: RunState) -> tuple[Results, RunState]:
        if directory.is_multi_seed:
            by_seed = directory.find_finished_folds_by_seed(plan.folds)
            return writer.write_seed_results(by_seed, staging, previous_state)
        finished = directory.find_finished_folds(plan.folds)
        return writer.write_fold_results(finished, staging, previous_state)

    results, is_new = directory.publish_results(write)
    id_file = directory.records / "wandb-id"
    if is_new or not id_file.exists():
        job_type = "seeds" if directory.is_multi_seed else "summary"
        tables = ("headline", *task.public_tables)
        tracker.log_results(results, tables, task.build_charts(results), id_file, job_type)
    return results


def _print_summary(plan: RunPlan, results: Results) -> None:
    directory = plan.directory
    print_results(results)
    if directory.config.run.trial:
        print(f"Trial: {directory.path}")
        return
    finished = next(iter(directory.find_finished_folds_by_seed(plan.folds).values()))
    if len(finished) < len(plan.folds):
        logger.info(f"These results cover folds {list(finished.stages)} of {len(plan.folds)}.")
    if finished.outputs:
        print(f"Report: {directory.path / 'report.html'}")
    elif directory.config.split.train_on_all:
        print(f"Final model, which has no test scores: {directory.path}")


def _run_seed(
    plan: RunPlan, directory: RunDirectory, ranks: DistributedContext, client: AsyncWandbClient
) -> Results:
    if directory.config.seeds:
        logger.info(f"Seed {directory.config.seed}")
        ranks.run_on_rank_zero(directory.mark_started)
    with _create_tracker(plan, directory, client) as tracker:
        for index in plan.provenance:
            context = _run_fold(plan, directory, ranks, tracker, index)
            ranks.run_on_rank_zero(lambda context=context: _record_fold(plan, directory, context))
        return ranks.run_on_rank_zero(lambda: _publish_results(plan, directory, tracker))


def _run_folds_ahead(
    plan: RunPlan, jobs: Sequence[tuple[RunDirectory, int]], mode: str, core_count: int
) -> None:
    """Finish the stages of `jobs`, each a seed's directory and a fold, in a worker process."""
    limit_usable_cores(core_count)
    ranks = DistributedContext(plan.task.config.trainer)
    with closing(AsyncWandbClient(mode)) as client:
        for directory, index in jobs:
            if directory.config.seeds:
                directory.mark_started()
            with _create_tracker(plan, directory, client) as tracker:
                _run_fold(plan, directory, ranks, tracker, index)


@contextmanager
def _start_workers(plan: RunPlan, ranks: DistributedContext, mode: str) -> Generator[None]:
    """Use spare cores for the last folds and seeds, while the block works from the first.

    The block finds their stages finished or locked. If a worker fails, the block runs that stage
    itself, and raises the error.
    """
    config = plan.task.config
    is_builtin = not (plan.source_hashes or config.callbacks or config.loggers)
    is_only_job = ranks.world_size == 1 and not (config.run.trial or plan.task.is_evaluation)
    jobs = []
    if is_builtin and is_only_job and plan.task.has_single_core_fits():
        for directory in plan.directory.list_seed_directories():
            finished = directory.find_finished_folds(plan.folds).stages
            jobs += [(directory, index) for index in plan.provenance if index not in finished]
    worker_count = min(len(jobs), count_usable_cores(), MAX_CONCURRENT_FOLDS) - 1
    if worker_count < 1:
        yield
        return
    logger.info(f"{worker_count} more process(es) train the last folds and seeds meanwhile.")
    with open_process_pool([{}] * worker_count) as pool:
        shards = (jobs[:0:-1][index::worker_count] for index in range(worker_count))
        core_count = count_usable_cores() // (worker_count + 1)
        futures = [pool.submit(_run_folds_ahead, plan, shard, mode, core_count) for shard in shards]
        yield
        wait(futures)  # they may still be writing to W&B


def run_job(config: TaskConfig, evaluated: EvaluatedModel | None = None) -> tuple[Path, Results]:
    """Train and test by `config`, or only test the `evaluated` model.

    Returns:
        The run directory and the results of its finished folds, on every rank.
    """
    get_source_version()  # cached now, before any edit that is made while the data is prepared
    ranks = DistributedContext.from_environment(config.trainer)
    # The W&B client is closed last, so that no rank waits for W&B to hear of a failure.
    with ExitStack() as cleanup, ranks.run_job():
        logger.info(_describe_hardware(config, ranks, is_training=evaluated is None))
        task = ranks.run_on_rank_zero(lambda: open_task(config, evaluated))
        if task.data.files:
            create_cache_directory(task.data.cache)
        cleanup.enter_context(lock_for_reading(task.list_cache_directories()))
        if ranks.world_size > 1:
            ranks.run_on_all_ranks(task.data.populate_cache)
        plan = ranks.run_on_rank_zero(lambda: plan_run(task, evaluated))
        root = plan.directory
        ranks.run_on_rank_zero(root.mark_started)
        mode = ranks.run_on_rank_zero(lambda: resolve_wandb_mode(config))
        client = AsyncWandbClient(mode if ranks.rank == 0 else "disabled")
        cleanup.enter_context(closing(client))
        with _start_workers(plan, ranks, mode):
            *_, results = [
                _run_seed(plan, directory, ranks, client)
                for directory in root.list_seed_directories()
            ]
        if root.is_multi_seed:
            tracker = _create_tracker(plan, root, client)
            results = ranks.run_on_rank_zero(lambda: _publish_results(plan, root, tracker))
        ranks.run_on_rank_zero(lambda: _print_summary(plan, results))
        ranks.run_on_rank_zero(client.close)
    return root.path, results


def print_dry_run(config: TaskConfig) -> None:
    """Check a run, and print its stages. Nothing is decoded, trained or written to `run.dir`."""
    task = open_task(config)
    if not task.data.is_cached():
        print("Filling the cache: would run")
        for description in describe_pending_stages(get_stages(task)):
            print(f"Each fold: {description}")
        print("After `lapsight prepare`, this also shows the folds and the stages that are done.")
        return
    plan = plan_run(task)
    ranks = DistributedContext(config.trainer)
    for directory in plan.directory.list_seed_directories():
        tracker = _create_tracker(plan, directory, AsyncWandbClient("disabled"))
        if config.seeds:
            print(f"Seed {directory.config.seed}")
        for index in plan.provenance:
            _run_fold(plan, directory, ranks, tracker, index, is_dry=True)
    print(f"Run directory: {plan.directory.path}")
