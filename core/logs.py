"""The command line's handler for the messages that library code logs."""

import logging

from .progress import console


class _ConsoleHandler(logging.Handler):
    """A handler that prints above any progress bar. Unlike `RichHandler`, it never wraps lines."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(self.format(record))


def configure_logging() -> None:
    """Print lapsight's log messages of level INFO and above on standard error."""
    logger = logging.getLogger("lapsight")
    logger.setLevel(logging.INFO)
    logger.propagate = False
    if not any(isinstance(handler, _ConsoleHandler) for handler in logger.handlers):
        logger.addHandler(_ConsoleHandler())
