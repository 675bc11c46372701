"""The baselines of gpu.py: short scripts on Lightning, smp and OpenCV, without lapsight.

python plain_gpu.py train ENCODER HEIGHT WIDTH WEIGHTS DATA EPOCHS TIMES
python plain_gpu.py predict ENCODER HEIGHT WIDTH WEIGHTS VIDEOS OUT
"""

import csv
import os
import sys
from itertools import batched
from pathlib import Path

import cv2
import numpy as np
import segmentation_models_pytorch as smp
import torch
from torch.utils.data import DataLoader

CLASS_COUNT = 6
IGNORED_LABEL = 255
HAS_GPU = torch.cuda.is_available()


def build_network(encoder):
    net = smp.FPN(f"tu-{encoder}", encoder_weights=None, classes=CLASS_COUNT)
    return net.to(memory_format=torch.channels_last)


def normalize_images(images):
    return (images.permute(0, 3, 1, 2).float() - 114) / 58


class MaskDataset(torch.utils.data.Dataset):
    def __init__(self, root, subset, size):
        with (root / "frames.csv").open() as table:
            self.names = [row["frame"] for row in csv.DictReader(table) if row["split"] == subset]
        self.root, self.size, self.is_training = root, size, subset == "train"

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        name, size = self.names[index], self.size[::-1]
        image = cv2.resize(cv2.imread(self.root / f"images/{name}.jpg", cv2.IMREAD_COLOR_RGB), size)
        mask = cv2.imread(self.root / f"masks/{name}.png", cv2.IMREAD_GRAYSCALE)
        mask = cv2.resize(mask, size, interpolation=cv2.INTER_NEAREST)
        if self.is_training:
            angle, zoom, gain = (2 * torch.rand(3) - 1).tolist()
            matrix = cv2.getRotationMatrix2D((size[0] / 2, size[1] / 2), 15 * angle, 1.3**zoom)
            image = cv2.convertScaleAbs(cv2.warpAffine(image, matrix, size), alpha=1 + gain / 4)
            mask = cv2.warpAffine(mask, matrix, size, None, cv2.INTER_NEAREST, 0, IGNORED_LABEL)
        return image, mask


def train_network(encoder, size, weights_path, root, epoch_count, times_path):
    import lightning
    from epoch_timer import EpochTimer

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = build_network(encoder)
            self.cross_entropy = smp.losses.SoftBCEWithLogitsLoss(ignore_index=IGNORED_LABEL)
            self.dice = smp.losses.DiceLoss("multilabel", ignore_index=IGNORED_LABEL)

        def compute_outputs(self, batch):
            masks = batch[1][:, None]
            classes = torch.arange(1, CLASS_COUNT + 1, device=self.device)[:, None, None]
            target = torch.where(masks == IGNORED_LABEL, masks, masks == classes).float()
            return self.net(normalize_images(batch[0])).float().contiguous(), target

        def training_step(self, batch, batch_idx):
            outputs = self.compute_outputs(batch)
            loss = self.cross_entropy(*outputs) + self.dice(*outputs)
            self.log("train/loss", loss)
            return loss

        def validation_step(self, batch, batch_idx):
            logits, target = self.compute_outputs(batch)
            counts = smp.metrics.get_stats(logits > 0, target == 1, "multilabel")
            self.log("val/iou", smp.metrics.iou_score(*counts, reduction="macro-imagewise"))

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 3e-4, fused=True)

    cv2.setNumThreads(0)
    loaders = [
        DataLoader(
            MaskDataset(Path(root), subset, size),
            batch_size=8,
            shuffle=subset == "train",
            num_workers=min(12, os.cpu_count()),
            persistent_workers=True,
            pin_memory=HAS_GPU,
            multiprocessing_context="fork",
        )
        for subset in ("train", "val")
    ]
    trainer = lightning.Trainer(
        devices=1,
        precision="bf16-mixed" if HAS_GPU else "32",
        benchmark=True,
        max_epochs=int(epoch_count),
        num_sanity_val_steps=0,
        logger=False,
        enable_progress_bar=False,
        callbacks=[EpochTimer(times_path)],
    )
    module = Module()
    trainer.fit(module, *loaders)
    torch.save(module.net.state_dict(), weights_path)


def iter_frames(video):
    capture = cv2.VideoCapture(video)
    while (frame := capture.read()[1]) is not None:
        yield frame


@torch.inference_mode()
def predict_boxes(encoder, size, weights_path, videos, output_path):
    """Write each class's area and boxes in each frame. It finds them at the network's size."""
    device = "cuda" if HAS_GPU else "cpu"
    net = build_network(encoder).to(device).eval()
    net.load_state_dict(torch.load(weights_path))
    with Path(output_path).open("w") as table:
        for video in sorted(Path(videos).iterdir()):
            for frames in batched(iter_frames(video), 16, strict=False):
                images = [
                    cv2.cvtColor(cv2.resize(f, size[::-1]), cv2.COLOR_BGR2RGB) for f in frames
                ]
                with torch.autocast(device, torch.bfloat16, HAS_GPU):
                    logits = net(normalize_images(torch.from_numpy(np.stack(images)).to(device)))
                scale = np.tile(np.divide(frames[0].shape[1::-1], size[::-1]), 2)
                for mask in (logits > 0).byte().flatten(0, 1).contiguous().cpu().numpy():
                    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
                    boxes = [(cv2.boundingRect(contour) * scale).tolist() for contour in contours]
                    print(cv2.countNonZero(mask) / mask.size, boxes, file=table)


if __name__ == "__main__":
    command, encoder, height, width, *arguments = sys.argv[1:]
    function = {"train": train_network, "predict": predict_boxes}[command]
    function(encoder, (int(height), int(width)), *arguments)
