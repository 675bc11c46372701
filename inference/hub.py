"""Bundles on the Hugging Face hub."""

import logging
import re
from pathlib import Path

from ..core.errors import UserError, format_exception

logger = logging.getLogger(__name__)

_HUB_ID = re.compile(r"(?P<repository>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>[\w.-]+))?")
BUNDLE_FILE_PATTERNS = ["*.json", "*.onnx"]


def download_if_hub_id(path: Path) -> Path:
    """Return the cached copy of the bundle `owner/name[@revision]`, or any other `path` as it is.

    If `owner` exists in the working directory, `path` is local, so a typing error in it causes no
    request.
    """
    match = _HUB_ID.fullmatch(path.as_posix())
    if not match or Path(match["owner"]).exists():
        return path
    from huggingface_hub import snapshot_download

    logger.info(f"{path} is not a local path, so it is loaded from the Hugging Face hub.")
    try:
        directory = snapshot_download(
            match["repository"], revision=match["revision"], allow_patterns=BUNDLE_FILE_PATTERNS
        )
    except (OSError, ValueError) as error:
        raise UserError(
            f"{path}: is no local path, and cannot be downloaded from the Hugging Face hub "
            f"({format_exception(error)}). For a private model, run `hf auth login`.",
            key="path",
        ) from None
    return Path(str(directory))
