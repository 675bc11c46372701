"""Tuning of glibc's allocator, so that the next image or tensor reuses freed memory."""

import ctypes
import platform

M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
TRIM_THRESHOLD_BYTES = 2**30
MMAP_THRESHOLD_BYTES = 2**28


def configure_malloc() -> None:
    """Raise glibc's mmap and trim thresholds. Other C libraries are left unchanged.

    By default glibc returns each large block to the kernel, and the next one incurs a page fault
    per page. The setting is process-wide, so only the CLI calls this, and never the Python API.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES)
        libc.mallopt(M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES)
