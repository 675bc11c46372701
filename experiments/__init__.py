"""Runs, from Python and from the command line, and the interface of custom tasks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .api import RunResult, run

if TYPE_CHECKING:
    from ..evaluation.metric_specs import MethodSpec, MetricSpec
    from ..evaluation.results import Results
    from .config.fields import Section, config_field
    from .config.schema import TaskConfig
    from .pipeline.stage import Stage, StageContext
    from .pipeline.task import FoldOutput, Task
    from .tasks.supervised import MonitorConfig, SupervisedTask

__all__ = [
    "FoldOutput",
    "MethodSpec",
    "MetricSpec",
    "MonitorConfig",
    "Results",
    "RunResult",
    "Section",
    "Stage",
    "StageContext",
    "SupervisedTask",
    "Task",
    "TaskConfig",
    "config_field",
    "run",
]
_EXPORTS = {
    "..evaluation.metric_specs": ("MethodSpec", "MetricSpec"),
    "..evaluation.results": ("Results",),
    ".config.fields": ("Section", "config_field"),
    ".config.schema": ("TaskConfig",),
    ".pipeline.stage": ("Stage", "StageContext"),
    ".pipeline.task": ("FoldOutput", "Task"),
    ".tasks.supervised": ("MonitorConfig", "SupervisedTask"),
}


def __getattr__(name: str) -> Any:
    """Import an export on first use, since every command starts by importing this package."""
    for module_name, names in _EXPORTS.items():
        if name in names:
            return getattr(import_module(module_name, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
