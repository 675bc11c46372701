"""The settings that the built-in networks share."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from ...config.fields import Section, config_field
from ...config.schema import TaskConfig, TrainingConfig

Windows = list[Annotated[float, Field(gt=0, le=64)]]


class ModelConfig(Section):
    """The image encoder, and every network's initial weights."""

    encoder: Any = config_field(
        "resnet18.a1_in1k",
        "A timm model, its id on the hub as `hf-hub:<owner>/<model>`, or `resnet50.coco` for "
        "torchvision's DeepLabV3 backbone.",
        is_component=True,
        builds_network=True,
    )
    pretrained: bool = config_field(True, "Start the encoder from pretrained weights.")
    weights: str | None = config_field(
        None,
        "A local `.safetensors`, `.pth` or `.ckpt` file of them, in place of a download.",
        is_path=True,
    )
    init_from: str | None = config_field(
        None, "A run, or a `.ckpt`, whose weights initialize this one's networks.", is_path=True
    )
    norm: str = config_field(
        "auto",
        "The encoder's BatchNorm; `auto` is `frozen` if pretrained and `group` if not.",
        choices=("auto", "frozen", "group", "batch"),
    )
    layer_decay: float = config_field(
        1.0, "Each encoder block has this multiple of the next one's learning rate.", gt=0, le=1
    )
    frozen_stages: Annotated[int, Field(ge=0)] | Literal["all"] = config_field(
        0,
        "Freeze the encoder's stem and this many stages, or blocks of a vision transformer. With "
        "`all`, a frame encoder's features are cached.",
    )
    lora_rank: int = config_field(
        0, "If positive, the encoder trains only LoRA adapters of this rank.", ge=0, le=1024
    )
    gradient_checkpointing: bool = config_field(
        False,
        "Recompute the encoder's activations in the backward pass, to save memory.",
        affects_results=False,
    )
    compile: bool | None = config_field(
        None,
        "Train image networks under `torch.compile` and CUDA graphs. If null, a long fit on a GPU "
        "is compiled without the graphs.",
        affects_results=False,
    )

    @property
    def is_frozen(self) -> bool:
        return self.frozen_stages == "all"

    def get_finetuning_options(self) -> dict[str, Any]:
        names = {"layer_decay", "frozen_stages", "lora_rank", "gradient_checkpointing"}
        return self.model_dump(include=names)


class AugmentConfig(Section):
    """The augmentation of training images."""

    scale: float = config_field(0.1, "Zoom by up to this fraction, in or out.", ge=0, le=2)
    shift: float = config_field(0.1, "Move by up to this fraction of the image.", ge=0, le=0.5)
    rotation_deg: float = config_field(5.0, "Rotate by up to this angle.", ge=0, le=180)
    brightness: float = config_field(0.2, "Change brightness by up to this fraction.", ge=0, lt=1)
    colour: float = config_field(
        0.0,
        "Change each channel by up to this fraction, and contrast by twice it.",
        ge=0,
        lt=0.5,
    )
    flip: bool = config_field(False, "Mirror half of the images.")
    transform: Any = config_field(None, "Applied before the rest.", is_component=True)


class ImageTrainingConfig(TrainingConfig):
    """A stage that trains an image encoder."""

    encoder_lr_scale: float = config_field(
        1.0, "The encoder's learning rate as a fraction of `lr`.", ge=0
    )
    augment: AugmentConfig = AugmentConfig()


class FrameTrainingConfig(ImageTrainingConfig):
    """A stage that trains an encoder on single frames."""

    every_s: int = config_field(
        1,
        "An epoch takes one frame from every so many seconds, a new one each time. Validation is "
        "thinned alike; features and tests use every second.",
        ge=1,
        le=3600,
    )
    class_weighting: float = config_field(
        0.0, "Rare classes weigh more, by their rarity to this power.", ge=0, le=1
    )


class SequenceTrainingConfig(TrainingConfig):
    """A stage that trains a network over the seconds of a surgery."""

    backbone: Any = config_field(
        "lstm",
        "The sequence model: an LSTM, a TCN, or a published network.",
        is_component=True,
        builds_network=True,
    )
    hidden: int = config_field(128, "Units in a layer.", ge=1, le=8192)
    layers: int = config_field(
        1, "LSTM layers, or dilated layers in each stage of a TCN.", ge=1, le=14
    )
    dropout: float = config_field(0.1, "Between layers and before the head.", ge=0, lt=1)
    steps: int | None = config_field(
        None, "Step so that a median surgery takes this many; every second if null.", ge=1
    )
    windows: Windows = config_field([], "Add inputs for the means over so many steps.")
    clock: bool = config_field(
        False,
        "Add inputs for elapsed time and, with annotations, time spent in each phase and with "
        "each tool.",
    )
    stretch: float | None = config_field(
        0.0,
        "Augment by stretching each phase; the SD of the log of the factor. If null, half of the "
        "phase's own SD, less what facts and other phases explain.",
        ge=0,
        le=1,
    )
    splice: float = config_field(
        0.0,
        "Augment by replacing each phase, with this probability, by the same phase of another "
        "training surgery.",
        ge=0,
        le=1,
    )
    refill: float = config_field(
        0.0,
        "Augment by keeping a phase's length but using, with this probability, another training "
        "surgery's inputs in it.",
        ge=0,
        le=1,
    )
    keep_pace: bool = config_field(
        False,
        "Scale a spliced phase to the pace that the surgery's facts and other phases predict.",
    )
    members: int = config_field(
        1,
        "The ensemble size. Each member holds out a fraction of the surgeries, which then "
        "calibrate it.",
        ge=1,
        le=32,
    )


class NetworkTaskConfig(TaskConfig):
    """The config of a task that trains built-in networks."""

    training_run_keys: ClassVar = (
        *TaskConfig.training_run_keys,
        "model.weights",
        "model.init_from",
    )

    model: ModelConfig = ModelConfig()

    def list_active_sections(self) -> list[str]:
        """List the sections of the networks that this run has."""
        raise NotImplementedError

    def get_inactive_sections(self) -> set[str]:
        return set(self.list_training_sections()) - set(self.list_active_sections())

    def iter_conflicts(self) -> Iterator[str]:
        if self.model.weights and not self.model.pretrained:
            yield "model.weights: is set, but model.pretrained is false. Change one."
        if self.model.lora_rank and self.model.is_frozen:
            yield "model.lora_rank: is set, but model.frozen_stages=all trains nothing. Change one."
