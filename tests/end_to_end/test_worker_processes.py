"""Work that is divided among processes gives the results of one process."""

import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

from helpers import (
    REPOSITORY_ROOT,
    read_metrics,
    run_cli,
    start_cli_process,
    wait_for_exit,
    wait_until,
    write_text_file,
)
from lapsight.core.errors import UserError
from lapsight.experiments import runner
from lapsight.inference import anatomy_rows, load, multi_gpu
from lapsight.inference.runtimes import Runtime
from lapsight.sources.io.images import read_rgb

pytestmark = pytest.mark.slow


@pytest.fixture
def three_videos(videos, tmp_path):
    (tmp_path / "in").mkdir()
    for path in sorted((videos / "videos").iterdir())[:3]:
        shutil.copy(path, tmp_path / "in")
    return tmp_path / "in"


@pytest.fixture
def two_gpus(monkeypatch):
    """Start two workers, which see no GPU. The main process must not process a video itself."""
    monkeypatch.setattr(multi_gpu, "list_visible_gpus", lambda: ["", ""])

    def forbid_local_work():
        monkeypatch.setattr("lapsight.inference.predict.FileFrameSource", None)
        monkeypatch.setattr("lapsight.inference.extract.iter_encoded_frames", None)

    return forbid_local_work


def test_predict_shares_videos_among_gpus(trained, three_videos, two_gpus, tmp_path):
    command = ["predict", trained("anatomy"), three_videos, f"--also={trained('rsd')}"]
    run_cli(*command, "--out", tmp_path / "one", "--device=cpu")
    write_text_file(three_videos / "broken.mp4", "no video")
    two_gpus()
    with pytest.raises(UserError, match=r"broken\.mp4"):
        run_cli(*command, "--out", tmp_path / "two")
    tables = list(tmp_path.glob("one/*.csv"))
    assert len(tables) == 9
    for path in tables:
        assert (tmp_path / "two" / path.name).read_text() == path.read_text()


def test_extract_shares_videos_among_gpus(trained, three_videos, two_gpus, tmp_path):
    run_cli("extract", trained("rsd"), three_videos, "--out", tmp_path / "one", "--device=cpu")
    two_gpus()
    assert "Wrote 3" in run_cli("extract", trained("rsd"), three_videos, "--out", tmp_path / "two")
    for path in tmp_path.glob("one/*.npy"):
        np.testing.assert_allclose(np.load(tmp_path / "two" / path.name), np.load(path), atol=1e-6)


def test_rows_from_worker_processes_equal_local_rows(trained, masks, monkeypatch):
    monkeypatch.setattr(anatomy_rows, "MIN_WORKER_COUNT", 1)
    frames = [(0, 0.0, load(trained("anatomy")).push(read_rgb(masks / "images/0.png")))]
    with anatomy_rows.AnatomyRowBuilder(Runtime("cuda", optimize_throughput=True)) as builder:
        rows = builder.build_rows(frames)
    assert "logits" not in vars(frames[0][2])  # another process has post-processed them
    assert rows == anatomy_rows.AnatomyRowBuilder(None).build_rows(frames)


def test_pool_does_not_run_unguarded_script_again(tmp_path):
    script = write_text_file(
        tmp_path / "script.py",
        "import os\nfrom lapsight.core.processes import open_process_pool\nprint('started')\n"
        "with open_process_pool([{'A': 'b'}]) as pool: print(pool.submit(os.getenv, 'A').result())",
    )
    assert subprocess.check_output([sys.executable, script], text=True) == "started\nb\n"


@pytest.fixture
def small_fits(timelines):
    settings = ["methods=[time-lstm]", "time_lstm.hidden=4", "trainer.max_epochs=20"]
    settings += ["split.folds=2", "seeds=[0,1]", "trainer.accelerator=cpu"]
    return ["run", "rsd-labels", f"data.root={timelines}", *settings]


def test_folds_side_by_side_give_same_scores(small_fits, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "count_usable_cores", lambda: 1)
    run_cli(*small_fits, f"run.dir={tmp_path}/one")
    run_seed = runner._run_seed

    def run_seed_after_worker(*arguments):
        wait_until(lambda: list(tmp_path.glob("two/stages/test-*/done.json")))
        return run_seed(*arguments)

    monkeypatch.setattr(runner, "count_usable_cores", lambda: 2)
    monkeypatch.setattr(runner, "_run_seed", run_seed_after_worker)
    run_cli(*small_fits, f"run.dir={tmp_path}/two")
    assert read_metrics(tmp_path / "two") == read_metrics(tmp_path / "one")


@pytest.mark.skipif(os.process_cpu_count() < 2, reason="one core starts no worker")
@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGKILL])
def test_stopped_run_leaves_no_worker(small_fits, tmp_path, stop_signal):
    process = start_cli_process(*small_fits, f"run.dir={tmp_path}", "trainer.max_epochs=100000")
    wait_until(lambda: len(list(tmp_path.glob("stages/*/last.ckpt"))) >= 2)
    children = psutil.Process(process.pid).children()
    process.send_signal(stop_signal)
    status, output = wait_for_exit(process)
    assert status == (143 if stop_signal == signal.SIGTERM else -9), output
    assert "Traceback" not in output
    wait_until(lambda: not any(c.is_running() and c.status() != "zombie" for c in children))


def test_gpu_benchmark_runs_at_tiny_size(real, tmp_path):
    command = [sys.executable, REPOSITORY_ROOT / "benchmarks/gpu.py", tmp_path, "--tiny"]
    output = subprocess.check_output(
        [*command, "anatomy", "video", "features", "end-to-end"], text=True
    )
    assert (output.count("images/s"), output.count("frames/s")) == (1, 4)
