"""The built-in tasks. Only their import paths are here, so that the shared code imports none."""

BUILTIN_TASKS = {
    "duration": "lapsight.experiments.tasks.duration.task:DurationTask",
    "phase": "lapsight.experiments.tasks.duration.task:PhaseTask",
    "anatomy": "lapsight.experiments.tasks.anatomy.task:AnatomyTask",
    "classification": "lapsight.experiments.tasks.classification.task:ClassificationTask",
    "anticipation": "lapsight.experiments.tasks.anticipation.task:AnticipationTask",
    "lightning": "lapsight.experiments.tasks.lightning_task:LightningTask",
}
DEFAULT_TASK = "duration"
