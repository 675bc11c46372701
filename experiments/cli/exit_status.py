"""Conversion of signals and exceptions to error messages and exit statuses."""

import io
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from ...core.errors import RunError, SignalInterrupt, UserError


def _raise_interrupt(signal_number: int, frame: object) -> None:
    raise SignalInterrupt(signal_number)


def _exit_with_error(message: str, status: int) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if status != 2 or os.environ.get("LOCAL_RANK", "0") == "0":
        print(message, file=sys.stderr, flush=True)
    else:
        # The launcher kills all ranks when one exits, so give rank 0 time to print the error.
        time.sleep(1)
    from ..pipeline.launch import exit_immediately, kill_loader_workers

    # PyTorch's SIGCHLD handler would report the killed workers as an error.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if "LOCAL_RANK" in os.environ:
        exit_immediately(status)
    kill_loader_workers()
    sys.exit(status)


def run_with_exit_status(command: Callable[[], None]) -> None:
    """Run `command`, exiting with 2 on invalid input, 1 on failure and 128 + n on signal n."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, _raise_interrupt)
    try:
        command()
    except UserError as error:
        _exit_with_error(f"Error: {error}", 2)
    except RunError as error:
        _exit_with_error(f"Failed: {error}", 1)
    except OSError as error:
        _exit_with_error(f"Failed: {error}. Fix the cause and rerun the same command.", 1)
    except SignalInterrupt as interrupt:
        _exit_with_error("Stopped. Completed work is saved.", interrupt.exit_status)
    except Exception:
        if "LOCAL_RANK" not in os.environ:
            raise
        _exit_with_error(traceback.format_exc(), 1)
