"""Time each feature against its baseline, and print a Markdown table.

    LAPSIGHT_DATA=... python benchmarks/compare.py [GROUP ...]

Each group runs in a separate process. `decoding` needs ffmpeg.
"""

import importlib
import logging
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

from harness import print_header

GROUPS = {
    "segmentation": ("networks", "benchmark_segmentation"),
    "training_step": ("networks", "benchmark_training_step"),
    "live_duration": ("networks", "benchmark_live_duration"),
    "lstm_epoch": ("networks", "benchmark_lstm_epoch"),
    "phase_fit": ("phases", "benchmark_phase_training"),
    "decoding": ("files", "benchmark_decoding"),
    "loading": ("files", "benchmark_loading"),
    "starting": ("files", "benchmark_startup"),
}
"""The module and the function of each group."""

if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        module_name, function_name = GROUPS[sys.argv[2]]
        module = importlib.import_module(module_name)
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        with tempfile.TemporaryDirectory() as temp_directory:
            getattr(module, function_name)(Path(os.environ["LAPSIGHT_DATA"]), Path(temp_directory))
    else:
        print_header()
        for group in sys.argv[1:] or GROUPS:
            subprocess.run([sys.executable, __file__, "--one", group], check=True)
