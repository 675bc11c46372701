"""The settings of the anatomy task."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from pydantic import Field

from ....core.components import Component
from ....core.manifest import Manifest
from ....evaluation.boundaries import DEFAULT_NSD_TOLERANCE_PX
from ...config.fields import config_field
from ..networks.config import ImageTrainingConfig, NetworkTaskConfig


class SegConfig(ImageTrainingConfig):
    """The segmentation network."""

    decoder: Any = config_field(
        "light",
        "`light` is a shared neck with small heads, `deeplab` the paper's DeepLabV3 for each "
        "class, and the rest are smp's.",
        is_component=True,
        builds_network=True,
    )
    width: int = config_field(64, "The channels of the `light` decoder.", ge=8, le=1024)
    stride: int = config_field(
        4, "How many times coarser than the image its output is.", choices=(4, 8)
    )
    activation: str = config_field(
        "sigmoid",
        "`softmax` gives each pixel to one class, and needs classes that never overlap.",
        choices=("sigmoid", "softmax"),
    )
    presence: float = config_field(
        0.0,
        "The loss weight of an image-level head that suppresses the classes that are not in view; "
        "0 builds none.",
        ge=0,
    )
    presence_threshold: float = config_field(
        2.7,
        "With that head, a class is suppressed below this presence score, a logit. Validation "
        "lowers it for a class that would lose over a fifth of its IoU.",
        affects_training=False,
        ge=-100,
        le=100,
    )
    per_class: bool = config_field(False, "Train a separate network for each class.")
    exclusion: bool = config_field(
        True, "An annotated class's pixels are negatives for the classes without a mask."
    )
    weak_labels: bool = config_field(
        True, "A class known to be out of view is a negative everywhere."
    )
    class_weighting: float = config_field(
        0.25, "Rare classes weigh more, by their rarity to this power.", ge=0, le=1
    )
    dice: float = config_field(
        1.0, "The weight of the loss on the overlap, beside that on each pixel.", ge=0
    )
    drop_path: float = config_field(
        0.0,
        "Stochastic depth: the probability that a timm encoder's last block is skipped.",
        ge=0,
        lt=1,
    )
    averaging: float = config_field(
        0.0,
        "Validate and keep a moving average (EMA) of the weights, over this fraction of steps.",
        ge=0,
        le=1,
    )
    teacher: str | None = config_field(
        None,
        "An anatomy run, whose soft masks are the target wherever a class has no mask.",
        is_path=True,
    )
    unlabelled: str | None = config_field(
        None, "Images or videos without masks, which the teacher labels.", is_path=True
    )
    unlabelled_ratio: float = config_field(
        1.0,
        "An epoch draws this many of them for each labelled image.",
        gt=0,
        le=1000,
    )
    unlabelled_every_s: int = config_field(
        4, "A video gives a frame every so many seconds.", ge=1, le=3600
    )
    tidy: bool = config_field(
        True,
        "Post-process masks: remove small components, fill small holes, and give no pixel to two "
        "classes that never overlap in training.",
        affects_training=False,
    )
    validate_postprocessing: bool = config_field(
        True,
        "Keep each class's post-processing only where it does not lower its validation IoU. Runs "
        "of 0.2.0 have false.",
        affects_training=False,
    )
    false_alarm_rate: float | None = config_field(
        None,
        "Raise each class's threshold until validation images give at most this rate.",
        affects_training=False,
        ge=0,
        lt=1,
    )
    scales: list[Annotated[float, Field(ge=0.25, le=4)]] = config_field(
        [],
        "Test-time augmentation: average the predictions at these multiples of `data.size`.",
        affects_training=False,
    )
    nsd_tolerance_px: float = config_field(
        DEFAULT_NSD_TOLERANCE_PX,
        "The distance within which the normalized surface Dice counts a border pixel as correct.",
        affects_training=False,
        ge=0,
    )
    score_at: str = config_field(
        "native",
        "Score test masks at their own size, or at `data.size`.",
        choices=("native", "input"),
        affects_training=False,
    )


class AnatomyConfig(NetworkTaskConfig):
    """Every setting of a segmentation run."""

    evaluation_keys: ClassVar = (
        *NetworkTaskConfig.evaluation_keys,
        "seg.score_at",
        "seg.nsd_tolerance_px",
    )
    training_run_keys: ClassVar = (
        *NetworkTaskConfig.training_run_keys,
        "seg.teacher",
        "seg.unlabelled",
    )

    seg: SegConfig = SegConfig()

    def list_active_sections(self) -> list[str]:
        return ["seg"]

    def is_active(self, key: str) -> bool:
        return key != "seg.validate_postprocessing" or (self.seg.tidy and not self.run.trial)

    def get_unused_keys(self) -> set[str]:
        unused = {"data.fps"}
        decoder = Component.from_spec(self.seg.decoder)
        if decoder.name != "light" and decoder.module_name is None:
            unused |= {"seg.width", "seg.stride"}
        if not self.seg.teacher:
            unused.add("seg.unlabelled_ratio")
        if not self.seg.unlabelled:
            unused.add("seg.unlabelled_every_s")
        return unused

    def iter_conflicts(self) -> Iterator[str]:
        yield from super().iter_conflicts()
        for name in ("facts", "label_only"):
            if getattr(self.data, name):
                yield f"data.{name}: only the method forecast uses it. Remove it."
        if self.seg.activation == "softmax" and self.seg.per_class:
            yield "seg.activation=softmax: needs one network for all classes. Unset seg.per_class."
        if self.split.train_on_all and self.seg.false_alarm_rate is not None:
            yield (
                "seg.false_alarm_rate: needs validation surgeries, and split.train_on_all leaves "
                "none. Unset one, or predict with --fold all of a cross-validation run."
            )
        if self.seg.unlabelled and not self.seg.teacher:
            yield "seg.unlabelled: needs seg.teacher, a run that labels them. Train one first."

    @classmethod
    def get_model_settings(cls, manifest: Manifest, is_checkpoint: bool) -> dict[str, Any]:
        return {"data.size": manifest.size, "data.crop": manifest.crop} if is_checkpoint else {}
