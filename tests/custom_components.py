"""Valid and invalid custom components, as users would write them."""

import numpy as np
import torch
from lightning import Callback
from torch import nn

from lapsight.datamodules import Transform
from lapsight.models import Decoder, Encoder, MaskLoss, PhaseLoss, TemporalBackbone
from lapsight.sources import MaskDataset, MaskFormat, Sample


class Stateless(TemporalBackbone):
    def __init__(self, inputs, hidden, layers, dropout):
        super().__init__()
        self.linear = nn.Linear(inputs, hidden)
        self.state_size = 0

    def forward(self, x, state):
        return self.mix(self.linear(x))[None], state

    def mix(self, y):
        return y


class OneStepLookahead(Stateless):
    def mix(self, y):
        return y + 0.1 * torch.cat([y[:, 1:], y[:, -1:]], 1)


class ZeroGatedLookahead(Stateless):
    def __init__(self, *args):
        super().__init__(*args)
        self.gate = nn.Parameter(torch.zeros(()))

    def mix(self, y):
        return y + self.gate * y.mean(1, keepdim=True)


class LengthDependentBackbone(Stateless):
    def mix(self, y):
        return y + y.shape[1] / 100


class StateDroppingBackbone(Stateless):
    def mix(self, y):
        return y.cumsum(1)


class TemporalBatchNormBackbone(Stateless):
    def __init__(self, inputs, hidden, layers, dropout):
        super().__init__(inputs, hidden, layers, dropout)
        self.norm = nn.BatchNorm1d(hidden)

    def mix(self, y):
        return self.norm(y.transpose(1, 2)).transpose(1, 2)


class BatchMixingBackbone(Stateless):
    def mix(self, y):
        return y + y.mean(0)


class MissingStageAxisBackbone(Stateless):
    def forward(self, x, state):
        return self.linear(x), state


class Bidirectional(TemporalBackbone):
    causal = False
    state_size = 0

    def __init__(self, inputs, hidden, layers, dropout):
        super().__init__()
        self.lstm = nn.LSTM(inputs, hidden // 2, batch_first=True, bidirectional=True)

    def forward(self, x, state):
        return self.lstm(x)[0][None], state


class SmallEncoder(Encoder):
    def __init__(self, channels=8):
        super().__init__()
        self.out_channels = [channels] * 4
        self.stem = nn.Sequential(nn.Conv2d(3, channels, 4, 4), nn.BatchNorm2d(channels), nn.ReLU())

    def forward(self, x):
        finest_map = self.stem(x)
        return [nn.functional.avg_pool2d(finest_map, 2**level) for level in range(4)]


class FinestMapDecoder(Decoder):
    def __init__(self, channels, width):
        super().__init__()
        self.mix = nn.Sequential(nn.Conv2d(channels[0], width, 1), nn.BatchNorm2d(width))
        self.out_channels = width

    def forward(self, maps):
        return self.mix(maps[0])


class ConstantMaskLoss(MaskLoss):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def forward(self, logits, target, positive_weight):
        return 0 * logits.mean((1, 2)) + self.value


class ConstantPhaseLoss(PhaseLoss):
    def forward(self, logits, phases):
        return 0 * logits.mean(1) + 7


class Blackout(Transform):
    def __call__(self, image, labels, rng):
        return np.zeros_like(image), labels


class ToFloats(Transform):
    def __call__(self, image, labels, rng):
        return image / 255, labels


class BrightnessLogger(Callback):
    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        max_intensity = batch.images.float().max()
        pl_module.log("train/brightest", max_intensity, on_step=False, on_epoch=True, batch_size=1)


class NumberedImages(MaskFormat):
    """A reader of the images and masks of `write_mask_dataset` that ignores its tables."""

    def __init__(self, prefix=""):
        self.prefix = prefix

    def read(self, request, problems):
        samples = tuple(
            Sample(
                self.prefix + path.stem,
                f"s{int(path.stem) // 3}",
                path,
                (request.root / "masks" / path.name,),
                annotated=(0, 1),
            )
            for path in sorted((request.root / "images").iterdir())
        )
        return MaskDataset(samples, ("liver", "tool"), {1: 1, 2: 2, 3: 255})


class PixelEncoder(Encoder):
    """Two layers on the mean color of each 4 x 4 patch."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.AvgPool2d(4), nn.Conv2d(3, 8, 1), nn.Tanh(), nn.Conv2d(8, 8, 1)
        )
        self.out_channels = [8]

    def forward(self, x):
        return [self.layers(x)]
