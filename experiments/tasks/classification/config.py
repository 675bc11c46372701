"""The settings of multi-label classification."""

from collections.abc import Iterator
from typing import Any

from ....core.manifest import Manifest
from ...config.fields import config_field, override_default
from ...config.keys import list_keys
from ...config.schema import DataConfig
from ..networks.config import FrameTrainingConfig, NetworkTaskConfig


class TargetDataConfig(DataConfig):
    """The data settings, with the labels to predict."""

    targets: list[str] = config_field(
        [],
        "The labels to classify, or the tools and phases to anticipate. If empty: all labels; or "
        "all phases but the first and all tools, of Cholec80's the five of its benchmark.",
    )


class LabelDataConfig(TargetDataConfig):
    """The data settings, with the source of the labels."""

    labels: str = config_field(
        "auto",
        "What to classify: the `table` labels.csv, or the `tools` of the data set. `auto` prefers "
        "the table.",
        choices=("auto", "table", "tools"),
        affects_results=False,
    )


class ClassifierConfig(FrameTrainingConfig):
    """The network that learns binary labels of single frames."""

    class_weighting: float = override_default(FrameTrainingConfig, "class_weighting", 1.0)


class LabelTaskConfig(NetworkTaskConfig):
    """The config of a task that learns frame labels, from frames or from their features."""

    cnn: ClassifierConfig = ClassifierConfig()

    @property
    def has_cnn(self) -> bool:
        return self.data.inputs == "video"

    def list_active_sections(self) -> list[str]:
        return ["cnn"] if self.has_cnn else []

    def is_active(self, key: str) -> bool:
        return self.has_cnn if key == "data.crop" else super().is_active(key)

    def get_unused_keys(self) -> set[str]:
        keys = list_keys(type(self))
        unused = {"data.classes", "data.multilabel"}
        if not self.has_cnn:
            unused |= {"data.size", *(key for key in keys if key.startswith("model."))}
        if self.model.is_frozen:
            unused |= {key for key in keys if key.startswith("cnn.")}
        return unused

    def iter_conflicts(self) -> Iterator[str]:
        yield from super().iter_conflicts()
        for name in ("facts", "label_only"):
            if getattr(self.data, name):
                yield f"data.{name}: task={self.task} does not use it. Remove it."
        if self.data.classes:
            yield "data.classes: selects structures to segment. Use data.targets."
        for name in self.list_active_sections():
            if getattr(self, name).loss:
                yield f"{name}.loss: task={self.task} has a fixed loss. Remove it."

    @classmethod
    def get_model_settings(cls, manifest: Manifest, is_checkpoint: bool) -> dict[str, Any]:
        inputs = {"images": "video", "phases and tools": "annotations"}
        settings: dict[str, Any] = {"data.inputs": inputs.get(manifest.inputs, manifest.inputs)}
        if manifest.frame_network:
            settings |= {"data.size": manifest.size, "data.crop": manifest.crop}
        return settings


class ClassificationConfig(LabelTaskConfig):
    """Every setting of a run of multi-label classification."""

    evaluation_keys = (*LabelTaskConfig.evaluation_keys, "data.labels")

    data: LabelDataConfig = LabelDataConfig()

    def iter_conflicts(self) -> Iterator[str]:
        yield from super().iter_conflicts()
        if self.data.inputs not in ("video", "features"):
            yield f"data.inputs={self.data.inputs}: must be video or features to classify frames."

    @classmethod
    def get_model_settings(cls, manifest: Manifest, is_checkpoint: bool) -> dict[str, Any]:
        settings = super().get_model_settings(manifest, is_checkpoint)
        return settings | {"data.targets": manifest.classes}
