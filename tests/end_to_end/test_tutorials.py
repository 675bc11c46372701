"""Each tutorial, run as it is written, in an empty directory."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import REPOSITORY_ROOT, read_csv_rows, read_metrics

pytestmark = pytest.mark.slow

FAKE_SBATCH = 'sbatch() { bash "${@: -1}"; }\n'


def run_tutorial(name, directory):
    """Save each code block that names its file in a comment, and run the `sh` blocks in order."""
    script = FAKE_SBATCH
    text = (REPOSITORY_ROOT / f"docs/tutorials/{name}.md").read_text()
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "sh":
            script += code
        elif file_name := re.search(r"^# (\w+\.\w+)$", code, re.MULTILINE):
            (directory / file_name[1]).write_text(code)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    process = subprocess.run(
        ["bash", "-ec", script], cwd=directory, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


def test_first_result(tmp_path):
    run_tutorial("first-result", tmp_path)
    metrics = read_metrics(tmp_path / "runs/first")
    assert metrics["test/phase/accuracy"] > metrics["test/commonest-phase/accuracy"] + 0.2
    (page,) = tmp_path.glob("review/*.html")
    assert "phase" in read_csv_rows(tmp_path / f"predicted/{page.stem}.csv")[0]


def test_custom_task(tmp_path):
    run_tutorial("custom-task", tmp_path)
    default, low_lr = (read_metrics(tmp_path / "runs" / name) for name in ("default", "low-lr"))
    assert default["test/mae"] < low_lr["test/mae"]
    assert (
        rf"default & \textbf{{{default['test/mae']:.3f}}}" in (tmp_path / "table.tex").read_text()
    )


def test_cluster_sweep(tmp_path):
    run_tutorial("cluster-sweep", tmp_path)
    assert len(read_csv_rows(tmp_path / "runs/search/trials.csv")) == 3
    assert "test/time-lstm/mae_s" in read_metrics(tmp_path / "runs/search")
