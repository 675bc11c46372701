"""Baseline scripts that use OpenCV without lapsight. The weights are random.

python benchmarks/plain_scripts.py overlay|features VIDEO OUT
"""

import sys
from itertools import batched

import cv2
import numpy as np
import segmentation_models_pytorch as smp
import timm
import torch

from baselines import IMAGE_SIZE, to_input_tensor

CLASS_COUNT = 6


def iter_frames(video):
    capture = cv2.VideoCapture(video)
    while (frame := capture.read()[1]) is not None:
        yield frame


def preprocess_frame(frame, height, width):
    return to_input_tensor(cv2.cvtColor(cv2.resize(frame, (width, height)), cv2.COLOR_BGR2RGB))


def predict_contours(video):
    """Yield each frame and its contours by class. Masks are smooth, like a trained model's."""
    net = smp.FPN("tu-mobilenetv3_large_100", encoder_weights=None, classes=CLASS_COUNT).eval()
    for frame in iter_frames(video):
        logits = net(preprocess_frame(frame, *IMAGE_SIZE))[0].numpy()
        planes = [cv2.resize(plane[::64, ::64], frame.shape[1::-1]) for plane in logits]
        masks = [(plane > 0).view(np.uint8) for plane in planes]
        contours_by_class = [
            cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0] for mask in masks
        ]
        yield frame, contours_by_class


def write_overlay_video(video, output_path):
    writer = cv2.VideoWriter(
        f"{output_path}.mp4", cv2.VideoWriter_fourcc(*"mp4v"), 25, (1920, 1080)
    )
    for frame, contours_by_class in predict_contours(video):
        for contours in contours_by_class:
            cv2.drawContours(frame, contours, -1, (0, 255, 255), 4)
        writer.write(frame)
    writer.release()


def extract_features(video, output_path):
    net = timm.create_model("convnext_tiny", num_classes=0).eval()
    images = (preprocess_frame(frame, 224, 224) for frame in iter_frames(video))
    rows = [net(torch.cat(batch)) for batch in batched(images, 16, strict=False)]
    np.save(output_path, torch.cat(rows).numpy())


if __name__ == "__main__":
    run_script = {
        "overlay": write_overlay_video,
        "features": extract_features,
    }[sys.argv[1]]
    with torch.inference_mode():
        run_script(*sys.argv[2:])
