"""A video-level task: one skill score for each surgery, from its frames. See docs/tasks.md."""

import sys

import torch
from lightning import LightningModule
from pydantic import Field
from torch import nn

from lapsight.datamodules import FrameDataModule
from lapsight.experiments import MetricSpec, SupervisedTask, TaskConfig
from lapsight.lightning_modules import compute_global_mean
from lapsight.sources import PreparedSurgeries


class SkillModel(LightningModule):
    def __init__(self, channels=16, lr=1e-2):
        super().__init__()
        self.save_hyperparameters()
        layers = [nn.Conv2d(3, channels, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        self.net = nn.Sequential(*layers, nn.Linear(channels, 1))

    def forward(self, images):  # RGB from 0 to 255, [B, H, W, 3]
        return 3 + 2 * self.net(images.permute(0, 3, 1, 2) / 128 - 1)[:, 0]

    def training_step(self, batch, batch_idx):
        errors = (self(batch.images) - batch.video_labels[:, 0]) ** 2
        loss = compute_global_mean(self, errors, batch.weight)
        self.log("train/loss", loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=1)
        return loss

    def validation_step(self, batch, batch_idx):
        return {"predicted": self(batch.images), "target": batch.video_labels[:, 0]}

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.hparams["lr"])


class SkillConfig(TaskConfig):
    channels: int = Field(16, ge=1)
    lr: float = Field(1e-2, gt=0)


class SkillTask(SupervisedTask[SkillConfig]):
    config_class = SkillConfig
    metrics = {"mae": MetricSpec(higher_is_better=False, unit="points", minimum=0)}  # noqa: RUF012

    def load_data(self):
        data = super().load_data()
        return data.add_labels(video_labels=data.root / "skill.csv")

    def build_datamodule(self, fold):
        return FrameDataModule(self.data, fold=fold, batch_size=32)

    def build_module(self, datamodule):
        return SkillModel(self.config.channels, self.config.lr)

    def score_surgery(self, columns):
        return {"mae": abs(columns["predicted"].mean() - columns["target"][0])}


if __name__ == "__main__":  # generates scores for `lapsight synth`'s videos, from their brightness
    data = PreparedSurgeries(sys.argv[1])
    brightness = {name: frames[0][:20].mean() for name, frames in data.frames.items()}
    names = sorted(brightness, key=brightness.get)
    rows = [f"{name},{1 + 4 * rank / len(names):.2f}\n" for rank, name in enumerate(names)]
    (data.root / "skill.csv").write_text("video,score\n" + "".join(rows))
