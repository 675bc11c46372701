"""A module and a DataModule that import nothing from lapsight."""

from pathlib import Path

import torch
from lightning import LightningDataModule, LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanAbsoluteError


class SkillModel(LightningModule):
    def __init__(self, hidden_size=8):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, hidden_size), nn.Tanh(), nn.Linear(hidden_size, 1))
        self.test_mae = MeanAbsoluteError()

    def training_step(self, batch, batch_idx):
        loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val/mae", (self.net(batch[0]) - batch[1]).abs().mean(), sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.test_mae.update(self.net(batch[0]), batch[1])
        self.log("test/mae", self.test_mae)
        self.log("test/count", float(len(batch[0])), reduce_fx="sum")

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


class SurgerySkillModel(SkillModel):
    """A module that also names each test item's surgery."""

    def test_step(self, batch, batch_idx):
        errors = (self.net(batch[0]) - batch[1]).abs()[:, 0]
        return {"surgery": [f"op{index}" for index in batch[2].tolist()], "mae": errors}


class SkillData(LightningDataModule):
    def __init__(self, root):
        super().__init__()
        self.root = Path(root)

    def setup(self, stage):
        inputs = torch.load(self.root / "inputs.pt")
        self.tensors = inputs, inputs.sum(1, keepdim=True) / 4, torch.arange(len(inputs))

    def build_loader(self, start, stop):
        return DataLoader(TensorDataset(*(t[start:stop] for t in self.tensors)), batch_size=16)

    def train_dataloader(self):
        return self.build_loader(0, 32)

    def val_dataloader(self):
        return self.build_loader(32, 40)

    def test_dataloader(self):
        return self.build_loader(40, 51)
