"""A W&B client that runs calls in order on a worker thread, so that training never blocks."""

import logging
import os
import re
import shlex
import signal
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from queue import Queue, ShutDown
from typing import Any

from ...core.errors import SignalInterrupt, format_exception
from ...core.files import write_text
from .wandb_settings import REDACTED_HOSTNAME, import_wandb, is_logged_in, is_under_agent

logger = logging.getLogger(__name__)

TIMEOUT_S = 30
"""The timeout of `wandb.init` and of `run.finish`. After either, logging continues offline."""
PRIVACY_SETTINGS = {
    "console": "off",
    "disable_git": True,
    "save_code": False,
    "disable_code": True,
    "disable_job_creation": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
    "host": REDACTED_HOSTNAME,
    "program": "lapsight",
    "program_relpath": "lapsight",
    "program_abspath": "lapsight",
    "x_executable": "python",
}
"""The W&B settings that prevent the upload of paths, host name, code and console output."""

# In wandb 0.32, `wandb.init` raises a plain CommError without a status code or a cause for HTTP
# 401, for a deleted run and for a timeout. Only the message distinguishes them.
_UNAUTHORIZED_PATTERN = re.compile(r"\b401\b")  # not within a run ID or a port number
_DELETED_RUN_PATTERN = re.compile("deleted")
_TIMEOUT_PATTERN = re.compile("timed out|timeout|deadline exceeded", re.IGNORECASE)


class AsyncWandbClient:
    """The client for all W&B runs of one job.

    Args:
        mode: The result of `resolve_wandb_mode`.
    """

    def __init__(self, mode: str) -> None:
        self.mode = mode
        self._is_stop_requested = False
        self._call_queue: Queue[Callable[[], object]] = Queue()
        self._thread = threading.Thread(target=self._process_calls, daemon=True)
        self._online_directories: list[str] = []
        self._unsynced_directories: list[str] = []
        self._is_offline_fallback = False
        self._has_failed = False

    def _process_calls(self) -> None:
        while True:
            try:
                self._call_queue.get()()
            except ShutDown:
                return
            except Exception as error:  # no W&B error may cause a loss of results
                if not self._has_failed:
                    logger.warning("W&B: a logging call failed (%s).", format_exception(error))
                self._has_failed = True

    def submit(self, call: Callable[[], object]) -> None:
        self._call_queue.put(call)

    def start(self, id_file: Path | None, **init_kwargs: Any) -> QueuedRun:
        """Queue the start of a run.

        Args:
            id_file: The file with the ID of the run to create or resume. None lets W&B choose.
            **init_kwargs: Keyword arguments of `wandb.init`.
        """
        if not self._thread.is_alive():
            if self.mode != "offline" and not is_logged_in():
                if self.mode == "online":
                    logger.warning("W&B: not logged in, so logging offline.")
                self.mode = "offline"
            import_wandb()
            self._thread.start()
        run_future: Future[Any] = Future()

        def initialize_run() -> None:
            try:
                run_future.set_result(self._initialize_run(id_file, init_kwargs))
            except Exception as error:
                run_future.set_exception(error)
                raise

        self.submit(initialize_run)
        return QueuedRun(self, run_future)

    def _handle_stop_request(self) -> None:
        """Interrupt the process on a request from W&B's stop button or Hyperband."""
        self._is_stop_requested = True
        os.kill(os.getpid(), signal.SIGINT)

    def _initialize_run(self, id_file: Path | None, init_kwargs: dict[str, Any]) -> Any:
        wandb = import_wandb()
        is_online = self.mode != "offline"
        run_id = id_file.read_text() if id_file else None
        settings = wandb.Settings(
            **PRIVACY_SETTINGS, silent=True, stop_fn=self._handle_stop_request
        )
        if is_online:
            settings.init_timeout = TIMEOUT_S
            settings.finish_timeout = TIMEOUT_S
            settings.finish_timeout_raises = True
        try:
            run = wandb.init(
                **init_kwargs,
                **{} if is_under_agent() else {"id": run_id},
                mode="online" if is_online else "offline",
                resume="allow" if is_online and run_id else None,
                settings=settings,
            )
        except wandb.errors.Error as error:
            if not is_online:
                raise
            wandb.teardown()  # its service may still hold the run ID of the failed attempt
            if id_file and _DELETED_RUN_PATTERN.search(str(error)):
                logger.warning("W&B: run %s was deleted on the server. Starting a new run.", run_id)
                write_text(id_file, generate_run_id())
            else:
                self._fall_back_to_offline(_describe_init_error(error))
            return self._initialize_run(id_file, init_kwargs)
        if is_online:
            self._online_directories.append(run.sync_dir)
        elif self._is_offline_fallback:
            self._unsynced_directories.append(run.sync_dir)
        return run

    def _fall_back_to_offline(self, cause: str) -> None:
        logger.warning("W&B %s, so logging continues offline.", cause)
        self.mode = "offline"
        self._is_offline_fallback = True
        # The outage may have begun during the last online run.
        self._unsynced_directories += self._online_directories[-1:]

    def finish(self, run: Any, error: BaseException | None) -> None:
        """Finish `run` with the exit code for `error`. Call this on the worker thread."""
        is_interrupted = isinstance(error, SignalInterrupt | KeyboardInterrupt)
        # A sweep requeues a preempted trial, which must not happen to one that W&B stopped.
        if is_interrupted and not self._is_stop_requested:
            run.mark_preempting()
        exit_code = 0 if error is None else 1
        if isinstance(error, SignalInterrupt):
            exit_code = error.exit_status
        try:
            run.finish(exit_code=exit_code)
        except TimeoutError:
            self._fall_back_to_offline("has stopped responding")

    def close(self) -> None:
        """Wait for the queued calls, and log the command that uploads any unsynced runs."""
        if not self._thread.is_alive():
            return
        self._call_queue.shutdown()
        self._thread.join()
        if self._unsynced_directories:
            directories = shlex.join(map(str, self._unsynced_directories))
            logger.warning(
                "To upload the unsynced runs: wandb sync --include-online %s", directories
            )


class QueuedRun:
    """A proxy for a W&B run. `log`, `submit` and `end` never block; other attributes do."""

    def __init__(self, client: AsyncWandbClient, run_future: Future[Any]) -> None:
        self._client = client
        self._run_future = run_future

    def submit(self, call: Callable[[Any], object]) -> None:
        """Queue `call`, which receives the W&B run, after all previously submitted calls."""
        self._client.submit(lambda: call(self._run_future.result()))

    def log(self, *args: Any, **kwargs: Any) -> None:
        self.submit(lambda run: run.log(*args, **kwargs))

    def end(self, error: BaseException | None) -> None:
        """Queue the end of the run: as finished, or after an `error` as preempted or failed."""
        self.submit(lambda run: self._client.finish(run, error))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._run_future.result(), name)


def generate_run_id() -> str:
    return uuid.uuid4().hex[:16]


def _describe_init_error(error: Exception) -> str:
    """Describe an error of `wandb.init` as a phrase that follows the word "W&B"."""
    message = str(error)
    is_authentication_error = isinstance(error, import_wandb().errors.AuthenticationError)
    if is_authentication_error or _UNAUTHORIZED_PATTERN.search(message):
        return "rejected the API key (run 'wandb login --relogin')"
    if _TIMEOUT_PATTERN.search(message):
        return "cannot be reached"
    return f"rejected the run ({format_exception(error)})"
