"""A test that a new temporal estimator needs one file, a registry entry and a config section."""

import shutil
import tomllib

import pytest

from helpers import (
    REPOSITORY_ROOT,
    TINY_OVERRIDES,
    assert_exit_success,
    assert_same_rows,
    read_csv_rows,
    read_metrics,
    start_cli_process,
    write_text_file,
)

pytestmark = pytest.mark.slow

ESTIMATOR_SOURCE = """
from .quantiles import sigmoid
from .base import Estimator, EstimatorNetworkSpec


class TimeTCN(Estimator):
    name = "time-tcn"
    network = EstimatorNetworkSpec("time-tcn", "time_tcn", head="rsd")

    def predict_columns(self, seconds, outputs):
        return {"rsd_s": sigmoid(outputs[:, 0]) * self.network_spec.unit_s}
"""


def test_new_estimator_gets_settings_stage_metrics_and_predictions(videos, tmp_path):
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())
    for package_directory in project["tool"]["setuptools"]["package-dir"].values():
        shutil.copytree(
            REPOSITORY_ROOT / package_directory, tmp_path / "copy/lapsight" / package_directory
        )
    estimators_directory = tmp_path / "copy/lapsight/estimators"
    write_text_file(estimators_directory / "time_tcn.py", ESTIMATOR_SOURCE)
    registry_source = (
        (estimators_directory / "registry.py")
        .read_text()
        .replace("from . import ", "from . import time_tcn, ")
    )
    registry_entry = "forecast.ForecastEstimator,"
    write_text_file(
        estimators_directory / "registry.py",
        registry_source.replace(registry_entry, f"{registry_entry} time_tcn.TimeTCN,"),
    )

    config_path = tmp_path / "copy/lapsight/experiments/tasks/duration/config.py"
    section = "    time_tcn: TemporalConfig = TemporalConfig(backbone='tcn', layers=2)\n"
    config_path.write_text(
        config_path.read_text().replace("    forecast:", f"{section}    forecast:")
    )
    run_directory, environment = tmp_path / "run", {"PYTHONPATH": str(tmp_path / "copy")}
    settings = [
        f"data.root={videos}",
        f"run.dir={run_directory}",
        "methods=[time-tcn]",
        "time_tcn.hidden=4",
    ]
    assert_exit_success(start_cli_process("run", "rsd", *TINY_OVERRIDES, *settings, **environment))
    assert {"val/time-tcn/mae_s", "test/time-tcn/mae_s"} <= read_metrics(run_directory).keys()
    assert '"backbone": "tcn"' in (run_directory / "models/fold0/manifest.json").read_text()
    expected_path = next((run_directory / "predictions/time-tcn").iterdir())
    video = videos / "videos" / f"{expected_path.stem}.mp4"
    assert_exit_success(
        start_cli_process("predict", run_directory, video, "--out", tmp_path / "out", **environment)
    )
    assert_same_rows(
        read_csv_rows(tmp_path / "out" / expected_path.name), read_csv_rows(expected_path)
    )
