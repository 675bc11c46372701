"""A fake W&B server on loopback that records requests. Responses are inferred from the client."""

import gzip
import itertools
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import yaml

PROJECT = {"id": "p", "name": "lapsight", "entity": {"id": "e", "name": "team"}}
VIEWER = {"id": "u", "entity": "team", "username": "team", "flags": "{}", "teams": {"edges": []}}
ARTIFACT = {"id": "a", "state": "COMMITTED", "artifactSequence": {"latestArtifact": None}}
STATIC_RESPONSES = {
    "CreateArtifact": {"createArtifact": {"artifact": ARTIFACT}},
    "ArtifactType": {"project": {"artifact": None}},
    "ClientIDMapping": {"clientIDMapping": {"serverID": "a"}},
    "CreateAgent": {"createAgent": {"agent": {"id": "agent"}}},
}
DEFAULT_RESPONSE = {"viewer": VIEWER, "serverInfo": {"features": []}}


class HttpStatusError(Exception):
    """An error response, whose arguments are the HTTP status and the message."""


@dataclass
class RecordedRun:
    """The server-side state of a run."""

    display_name: str = ""
    sweep: str | None = None
    group: str | None = None
    tags: list[str] = field(default_factory=list)
    history_lines: dict[int, str] = field(default_factory=dict)
    """JSON lines of the run's history, by offset."""
    summary: str = "{}"
    was_preempted: bool = False
    exit_codes: list[int] = field(default_factory=list)

    @property
    def history(self):
        return [json.loads(line) for _, line in sorted(self.history_lines.items())]

    def get_metric_values(self, key):
        return [row[key] for row in self.history if key in row]


class FakeWandbServer(ThreadingHTTPServer):
    """A server whose attributes tests set to simulate outages, deletions and stop requests.

    `build_response` dispatches each GraphQL operation to the method with its snake_case name.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), WandbRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.client_environment = {
            "WANDB_BASE_URL": self.url,
            "WANDB_API_KEY": "0" * 40,
            "WANDB_MODE": None,
        }
        self.received_requests = []
        self.runs = {}
        self.sweep = {}
        self.pending_trials = []
        self.error_status = None
        """If set, the HTTP status of every response."""
        self.outage_trigger = None
        """If set, the first request that contains these bytes starts an outage."""
        self.deleted_run_ids = set()
        self.is_stop_requested = False

    def find_run_by_suffix(self, suffix):
        (run,) = [run for run in self.runs.values() if run.display_name.endswith(suffix)]
        return run

    def upsert_bucket(self, variables):
        name = variables.get("name") or variables["id"]
        if name in self.deleted_run_ids:
            raise HttpStatusError(
                409, f"run {name} was previously created and deleted; try a new run id"
            )
        run = self.runs.setdefault(name, RecordedRun())
        run.display_name = variables.get("displayName") or run.display_name
        run.group = variables.get("groupName") or run.group
        run.tags = variables.get("tags") or run.tags
        run.sweep = variables.get("sweep") or run.sweep
        bucket = {
            "id": name,
            "name": name,
            "project": PROJECT,
            "historyLineCount": len(run.history_lines),
        }
        return {"upsertBucket": {"bucket": bucket, "inserted": not run.history_lines}}

    def run_resume_status(self, variables):
        name = variables["name"]
        if name not in self.runs or name in self.deleted_run_ids:
            return {"model": PROJECT | {"bucket": None}}
        run = self.runs[name]
        bucket = {"id": name, "name": name, "displayName": run.display_name, "config": "{}"}
        bucket |= {"summaryMetrics": run.summary, "wandbConfig": '{"t": 1}', "eventsTail": "[]"}
        bucket |= {"historyTail": json.dumps([json.dumps(row) for row in run.history[-1:]])}
        bucket |= {
            "historyLineCount": len(run.history_lines),
            "eventsLineCount": 0,
            "logLineCount": 0,
        }
        return {"model": PROJECT | {"bucket": bucket}}

    def create_run_files(self, variables):
        files = [{"name": name, "uploadUrl": f"{self.url}/{name}"} for name in variables["files"]]
        return {"createRunFiles": {"uploadHeaders": [], "files": files}}

    def upsert_sweep(self, variables):
        """Store the sweep configuration. Only a grid sweep generates trials."""
        self.sweep = yaml.safe_load(variables["config"])
        if self.sweep["method"] == "grid":
            axes = [
                [(name, {"value": value}) for value in spec.get("values", [spec.get("value")])]
                for name, spec in self.sweep["parameters"].items()
            ]
            self.pending_trials = list(map(dict, itertools.product(*axes)))
        sweep = {"name": "sweep1", "project": PROJECT}
        return {"upsertSweep": {"sweep": sweep, "configValidationWarnings": []}}

    def sweep_with_runs(self, variables):
        if (variables["entity"], variables["project"], variables["sweep"]) != (
            "team",
            "lapsight",
            "sweep1",
        ):
            return {"project": None}
        sweep = {"id": "s", "name": "sweep1", "config": yaml.safe_dump(self.sweep)}
        return {"project": {"sweep": sweep | {"runs": {"edges": []}}}}

    def heartbeat(self, variables):
        if json.loads(variables["runState"]):  # The agent is running a trial.
            commands = []
        elif self.pending_trials:
            trial = {
                "run_id": f"trial{len(self.pending_trials)}",
                "args": self.pending_trials.pop(0),
            }
            commands = [{"type": "run", "program": ""} | trial]
        else:
            commands = [{"type": "exit"}]
        return {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": json.dumps(commands)}}

    def record_file_stream(self, run, payload):
        files = payload.get("files") or {}
        if history := files.get("wandb-history.jsonl"):
            run.history_lines |= dict(enumerate(history["content"], history["offset"]))
        if summary := files.get("wandb-summary.json"):
            run.summary = summary["content"][-1]
        run.was_preempted |= bool(payload.get("preempting"))
        if payload.get("complete"):
            run.exit_codes.append(payload["exitcode"])

    def build_response(self, path, body):
        if self.outage_trigger and self.outage_trigger in body:
            self.outage_trigger = None
            self.error_status = 503
        if self.error_status:
            raise HttpStatusError(self.error_status, "refused")
        if path.endswith("file_stream"):
            self.record_file_stream(self.runs[path.split("/")[-2]], json.loads(body))
            return {"stopped": self.is_stop_requested}
        if not path.endswith("graphql"):
            return {}
        request = json.loads(body)
        operation = re.search(r"(?:query|mutation)\s*(\w*)", request["query"])[1]
        if method := getattr(self, re.sub(r"\B([A-Z])", r"_\1", operation).lower(), None):
            return {"data": method(request["variables"])}
        return {"data": STATIC_RESPONSES.get(operation, DEFAULT_RESPONSE)}


class WandbRequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        self.server.received_requests.append(f"{self.path} {self.headers} ".encode() + body)
        try:
            status, response = 200, self.server.build_response(self.path, body)
        except HttpStatusError as error:
            status, response = error.args[0], {"errors": [{"message": error.args[1]}]}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(response).encode())

    do_GET = do_PUT = do_POST

    def log_message(self, *args):
        pass


@contextmanager
def serve_fake_wandb():
    with FakeWandbServer() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
