"""No private data leaves the machine or the user's account without an opt-in."""

import os
import socket
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import (
    REPOSITORY_ROOT,
    TINY_OVERRIDES,
    assert_exit_success,
    run_cli,
    run_python_code,
    start_cli_process,
    wait_for_exit,
    write_timelines,
)


def run_baselines(timelines, run, **environment):
    command = ["run", "rsd-baselines", f"data.root={timelines}", f"run.dir={run}", "split.folds=1"]
    return assert_exit_success(start_cli_process(*command, **environment))


@pytest.mark.slow
def test_online_run_sends_no_path_hostname_or_surgery_id(tmp_path, server):
    """The surgery IDs are long because a short one can occur in W&B's random IDs by chance."""
    run_baselines(
        write_timelines(tmp_path / "data", "patient-name"),
        tmp_path / "run",
        **server.client_environment,
    )
    request_text = b"\n".join(server.received_requests).decode(errors="replace")
    assert "test/naive-mean/mae_s" in request_text
    private_strings = [
        str(REPOSITORY_ROOT),
        sys.prefix,
        "__main__",
        "-m lapsight",
        tmp_path.name,
        "patient-name",
    ]
    assert [
        text for text in [*private_strings, f'"{socket.gethostname()}"'] if text in request_text
    ] == []


@pytest.mark.parametrize(
    ("mode", "offline_run_count"), [("offline", 1), ("disabled", 0), ("dryrun", 1)]
)
@pytest.mark.slow
def test_wandb_offline_and_disabled_modes_are_respected(
    timelines, tmp_path, monkeypatch, server, mode, offline_run_count
):
    monkeypatch.chdir(tmp_path)
    environment = server.client_environment | {"WANDB_CONFIG_DIR": str(tmp_path / "config")}
    if mode == "dryrun":
        environment["WANDB_MODE"] = mode
    else:
        command = [Path(sys.executable).with_name("wandb"), mode]
        process_environment = {
            key: value for key, value in (os.environ | environment).items() if value
        }
        subprocess.run(command, env=process_environment, check=True)
    run_baselines(timelines, tmp_path / "run", **environment)
    exit_code, output = wait_for_exit(
        start_cli_process("sweep", "rsd-labels", f"data.root={timelines}", "--wandb", **environment)
    )
    assert server.received_requests == []
    assert len(list(tmp_path.glob("run/wandb/offline-run-*"))) == offline_run_count
    assert exit_code == 2
    assert "Omit --wandb" in output


@pytest.mark.slow
def test_sweep_agent_sends_no_hostname(timelines, tmp_path, monkeypatch, server):
    monkeypatch.chdir(tmp_path)
    command = ["sweep", "rsd-labels", f"data.root={timelines}", "trainer.max_epochs=1"]
    assert (
        wait_for_exit(
            start_cli_process(*command, "--wandb", "--trials=1", **server.client_environment)
        )[0]
        == 0
    )
    (registration,) = [
        request for request in server.received_requests if b"mutation CreateAgent" in request
    ]
    assert b'"redacted"' in registration
    assert f'"{socket.gethostname()}"'.encode() not in b"".join(server.received_requests)


@pytest.mark.parametrize("module", ["lapsight.inference", "lapsight.inference.export"])
def test_onnx_runtime_telemetry_is_disabled_before_import(module):
    """The process exits before importing ONNX Runtime, so a failure sends no telemetry."""
    code = f"""
import os, sys
del os.environ["ORT_DISABLE_TELEMETRY"]
class ImportInterceptor:
    def find_spec(self, name, *args):
        if name == "onnxruntime":
            print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
            os._exit(0)
sys.meta_path.insert(0, ImportInterceptor())
import {module}, onnxruntime
"""
    assert run_python_code(code) == "1\n"


def test_bundle_contains_no_local_path(trained, tmp_path):
    run_cli("export", trained("phase-cnn"), "--out", tmp_path)
    for path in tmp_path.iterdir():
        assert b"site-packages" not in path.read_bytes()
        assert str(REPOSITORY_ROOT).encode() not in path.read_bytes()


def test_report_links_to_patient_images_without_embedding_them(trained):
    report, images = (
        (trained("anatomy") / f"{name}.html").read_text() for name in ("report", "images")
    )
    assert "image/jpeg" not in report
    assert '<a href="images.html#surgery-3">' in report
    assert 'id="surgery-3"' in images
    assert (
        images.count("data:image/jpeg") == 9 + 3 * 3 + 4
    )  # lowest-scoring, per surgery, per class
    assert "holds patient images" in images


@pytest.mark.parametrize(
    ("name", "initial_mode", "expected_mode"),
    [
        ("new/cache", None, 0o700),
        ("team", 0o2775, 0o2775),
        ("readable", 0o755, 0o755),
        ("lapsight", 0o755, 0o700),
        ("lapsight", 0o2770, 0o2770),
    ],
)
def test_cache_is_private_unless_user_created_or_shared(
    masks, tmp_path, monkeypatch, name, initial_mode, expected_mode
):
    """`lapsight` is the default directory, which release 0.1 created world-readable."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache = tmp_path / name
    if initial_mode:
        cache.mkdir()
        cache.chmod(initial_mode)
    run_cli("prepare", "anatomy", f"data.root={masks}", f"data.cache={cache}", *TINY_OVERRIDES)
    assert list(cache.glob("**/pack"))
    assert stat.S_IMODE(cache.stat().st_mode) == expected_mode
