"""Baseline networks, written as a user of torchvision or smp would write them."""

import segmentation_models_pytorch as smp
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, interpolate
from torchvision.models.segmentation import deeplabv3_resnet50
from torchvision.models.segmentation.deeplabv3 import DeepLabHead

CLASS_COUNT = 11
IMAGE_SIZE = [512, 640]


class MultiHeadDeepLabV3(nn.Module):
    """One ResNet-50 and a DeepLabV3 head for each class."""

    def __init__(self):
        super().__init__()
        self.backbone = deeplabv3_resnet50(weights_backbone=None).backbone
        self.heads = nn.ModuleList(DeepLabHead(2048, 1) for _ in range(CLASS_COUNT))

    def forward(self, x):
        features = self.backbone(x)["out"]
        logits = torch.cat([head(features) for head in self.heads], 1)
        return interpolate(logits, x.shape[-2:], mode="bilinear")

    def compute_masked_loss(self, x, masks, classes):
        """Run all decoders on every image, and compute the loss on its annotated class only."""
        return binary_cross_entropy_with_logits(self(x)[range(len(x)), classes], masks)


def build_segformer(encoder):
    return smp.Segformer(f"tu-{encoder}", encoder_weights=None, classes=CLASS_COUNT).eval()


def to_input_tensor(frame):
    return (torch.from_numpy(frame).permute(2, 0, 1)[None].contiguous() / 255 - 0.45) / 0.23


def predict_masks_eagerly(model, frame):
    with torch.inference_mode():
        return (model(to_input_tensor(frame))[0] > 0).numpy()


def train_lstm_epoch(lstm, head, optimizer, features, device="cpu"):
    """Train for one epoch, with one video per step."""
    for rows in features:
        x = torch.from_numpy(rows).to(device)
        target = torch.arange(len(x), 0, -1, device=device) / 6000
        loss = binary_cross_entropy_with_logits(head(lstm(x[:, None])[0]).flatten(), target)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        optimizer.step()
