"""Batched and CUDA graph inference on a GPU matches the CPU."""

import numpy as np
import pytest
import torch

from helpers import read_csv_rows, run_cli
from lapsight.inference import load
from lapsight.sources.io.images import read_rgb

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
]


def test_cuda_graph_matches_cpu_for_each_frame(trained, masks, capsys):
    on_gpu = load(trained("anatomy"))
    on_cpu = load(trained("anatomy"), device="cpu")
    assert on_gpu.runtime.device == "cuda"
    frames = [read_rgb(path) for path in sorted((masks / "images").iterdir())[:4]]
    actual = [on_gpu.push(frame).logits["liver"] for frame in frames]
    expected = [on_cpu.push(frame).logits["liver"] for frame in frames]
    assert np.array(actual) == pytest.approx(np.array(expected), abs=1e-3)
    assert np.abs(actual[0] - actual[1]).max() > 0.01
    assert "without a CUDA graph" not in capsys.readouterr().err


def test_predict_with_two_models_matches_cpu(trained, videos, tmp_path):
    video = min((videos / "videos").iterdir())
    for device in ("cpu", "auto"):
        options = [f"--also={trained('rsd')}", f"--device={device}", "--overlay"]
        run_cli("predict", trained("anatomy"), video, "--out", tmp_path / device, *options)
    for table, column, tolerance in (("anatomy.csv", "area", 1e-3), ("csv", "rsd_s", 0.1)):
        on_cpu, on_gpu = (
            [
                float(row[column])
                for row in read_csv_rows(tmp_path / device / f"{video.stem}.{table}")
            ]
            for device in ("cpu", "auto")
        )
        assert on_gpu == pytest.approx(on_cpu, abs=tolerance)
