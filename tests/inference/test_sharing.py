"""Model cards, and bundles from a fake Hugging Face hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import ModelCard

from helpers import (
    assert_exit_success,
    read_directory_contents,
    read_metrics,
    run_cli,
    start_cli_process,
    wait_for_exit,
)
from lapsight.core.errors import UserError
from lapsight.inference import load

pytestmark = pytest.mark.slow

COMMIT = "a" * 40


@pytest.fixture(scope="module")
def bundle(trained, tmp_path_factory):
    directory = tmp_path_factory.mktemp("bundle")
    run_cli("export", trained("anatomy"), "--out", directory, "--license", "cc-by-nc-sa-4.0")
    return directory


@pytest.fixture
def hub_environment(bundle, tmp_path):
    """Serve `bundle` as the model `lab/anatomy`, and return the client's environment variables."""
    files = {path.name: path.read_bytes() for path in bundle.iterdir()}

    class HubHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, status = self.path.partition("?")[0], 200
            if "lab/anatomy" not in path:
                status, body = 404, b""
            elif "/resolve/" in path:
                body = files[path.rpartition("/")[2]]
            elif "/tree/" in path:
                entries = [
                    {"type": "file", "path": name, "size": len(data), "oid": name}
                    for name, data in files.items()
                ]
                body = json.dumps(entries).encode()
            else:
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps(
                    {"id": "lab/anatomy", "sha": COMMIT, "siblings": siblings}
                ).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hub"),
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": None,
            "HF_TOKEN": None,
            "no_proxy": "127.0.0.1",
        }
        server.shutdown()


def test_model_card_has_data_scores_use_and_licence(bundle, trained, masks):
    card = ModelCard.load(bundle / "README.md")
    assert card.data.license == "cc-by-nc-sa-4.0"
    assert f"| IoU | {read_metrics(trained('anatomy'))['test/iou']:.3f} |" in card.text
    for phrase in ("content hash", "test\\_resnet", "liver, tool", "not a medical device"):
        assert phrase in card.text
    for private_text in (masks.name, trained("anatomy").name, "s4"):
        assert private_text not in card.text


def test_predict_takes_hub_id(bundle, hub_environment, masks, tmp_path):
    image = masks / "images/1.png"
    run_cli("predict", bundle, image, "--out", tmp_path / "local")
    command = [image, "--out", tmp_path / "remote"]
    assert_exit_success(start_cli_process("predict", "lab/anatomy", *command, **hub_environment))
    assert read_directory_contents(tmp_path / "remote") == read_directory_contents(
        tmp_path / "local"
    )
    process = start_cli_process("predict", "lab/absent", *command, **hub_environment)
    status, output = wait_for_exit(process)
    assert (status, "cannot be downloaded" in output) == (2, True), output


def test_mistyped_local_path_is_no_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail())
    (tmp_path / "runs").mkdir()
    with pytest.raises(UserError, match="neither a run nor a bundle"):
        load("runs/anatomyy")
