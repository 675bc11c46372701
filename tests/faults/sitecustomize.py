"""Fault injection into a CLI process, just before a matching file is atomically renamed.

FAULT is "<action> <n> <pattern>": the n-th file that matches the pattern triggers the action.
The action is `full` (ENOSPC), or a signal name with an optional `:parent` or `:group` recipient.
The action `keep` injects no fault: it prevents the deletion of all matching files.
"""

import errno
import os
import pathlib
import signal
from concurrent.futures import ThreadPoolExecutor

action, trigger_count, pattern = os.environ["FAULT"].split()
original_replace = pathlib.Path.replace
matches = []


def replace_with_fault(self, target):
    if pathlib.Path(target).match(pattern):
        matches.append(target)
        if len(matches) == int(trigger_count):
            if action == "full":
                raise OSError(errno.ENOSPC, "No space left on device", str(target))
            signal_name, _, recipient = action.partition(":")
            pids = {"": os.getpid(), "parent": os.getppid(), "group": 0}
            os.kill(pids[recipient], signal.Signals[signal_name])
    return original_replace(self, target)


pathlib.Path.replace = replace_with_fault

# A checkpoint's background write is awaited, so that its fault occurs at a known step.
original_shutdown = ThreadPoolExecutor.shutdown
ThreadPoolExecutor.shutdown = lambda self, wait=True, **kwargs: original_shutdown(
    self, wait or pattern == "last.ckpt", **kwargs
)

if action == "keep":
    original_unlink = pathlib.Path.unlink
    pathlib.Path.unlink = lambda self, **kwargs: (
        self.match(pattern) or original_unlink(self, **kwargs)
    )
