import pytest

from helpers import assert_exit_success, read_metrics, start_cli_process

pytestmark = pytest.mark.slow


def test_demo_learns_without_downloads(tmp_path):
    output = assert_exit_success(start_cli_process("demo", "--out", tmp_path, HF_HUB_OFFLINE="1"))
    duration_metrics, anatomy_metrics = (
        read_metrics(tmp_path / "duration"),
        read_metrics(tmp_path / "anatomy"),
    )
    assert "generated data" in output
    assert len(list(tmp_path.glob("review/*.html"))) == 1
    assert duration_metrics["test/time-lstm/mae_s"] < duration_metrics["test/elapsed-median/mae_s"]
    assert (
        duration_metrics["test/phase-lstm/accuracy"] > duration_metrics["test/phase-cnn/accuracy"]
    )
    assert anatomy_metrics["test/iou"] > 0.7
