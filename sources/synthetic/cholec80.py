"""Synthetic surgeries in Cholec80's official layout. They do not resemble surgical video.

One random factor scales all phase durations of a surgery, so its elapsed phases predict its
remaining duration. A frame encodes its phase as a noisy color, and sometimes shows another phase's
color or smoke.
"""

from pathlib import Path

import av
import numpy as np

from ...core.concurrency import map_with_progress
from ...core.errors import Problems
from ...core.files import write_file_atomically, write_text
from ..surgeries.cholec80 import PHASES, TOOLS
from ..surgeries.phase_files import DEFAULT_LABEL_FPS

PHASE_DURATION_FRACTIONS = np.array([0.06, 0.39, 0.08, 0.33, 0.05, 0.08, 0.04])
PHASE_COLORS = np.array(
    [
        (200, 150, 130),
        (190, 70, 60),
        (200, 190, 70),
        (90, 150, 80),
        (190, 190, 210),
        (80, 110, 190),
        (140, 70, 160),
    ]
)
TOOL_INDEX_BY_PHASE = (0, 2, 4, 2, 6, 5, 6)
WRONG_PHASE_PROBABILITY = 0.12
HEIGHT = 48
WIDTH = 80


def sample_timeline(rng: np.random.Generator, typical_duration_s: int) -> np.ndarray:
    """Sample a phase index per second. As in Cholec80, some surgeries skip a phase or swap two."""
    durations_s = (
        PHASE_DURATION_FRACTIONS
        * typical_duration_s
        * rng.lognormal(0, 0.35)
        * rng.lognormal(0, 0.25, len(PHASE_DURATION_FRACTIONS))
    )
    order = [0, 1, 2, 3, 5, 4, 6] if rng.random() < 0.15 else list(range(7))
    skipped = {phase for phase, probability in ((0, 0.11), (5, 0.08)) if rng.random() < probability}
    order = [phase for phase in order if phase not in skipped]
    return np.repeat(order, np.maximum(1, durations_s[order].round().astype(int)))


def _render_frame(rng: np.random.Generator, phase: int, channel_gains: np.ndarray) -> np.ndarray:
    rendered_phase = rng.integers(len(PHASES)) if rng.random() < WRONG_PHASE_PROBABILITY else phase
    y, x = np.mgrid[:HEIGHT, :WIDTH]
    center = rng.uniform(0.3, 0.7, 2) * (HEIGHT, WIDTH)
    organ_mask = np.hypot(y - center[0], x - center[1]) < rng.uniform(14, 22)
    frame = np.where(
        organ_mask[..., None], PHASE_COLORS[rendered_phase] + rng.normal(0, 12, 3), (110, 50, 45)
    )
    frame[np.abs(y - center[0] - (x - center[1]) * rng.uniform(-1, 1)) < 2] = 170
    smoke_opacity = rng.uniform(0.7, 1) if rng.random() < WRONG_PHASE_PROBABILITY / 2 else 0
    frame = (
        (1 - smoke_opacity) * frame * channel_gains
        + smoke_opacity * 150
        + rng.normal(0, 6, frame.shape)
    )
    return frame.clip(0, 255).astype(np.uint8)


def _write_surgery(
    root: Path, name: str, rng: np.random.Generator, typical_duration_s: int
) -> None:
    phases = sample_timeline(rng, typical_duration_s)
    channel_gains = rng.uniform(0.85, 1.15) * rng.uniform(0.95, 1.05, 3)
    with (
        write_file_atomically(root / "videos" / f"{name}.mp4") as path,
        av.open(str(path), "w") as container,
    ):
        stream = container.add_stream(
            "libx264", DEFAULT_LABEL_FPS, {"preset": "superfast", "threads": "1"}
        )
        assert isinstance(stream, av.VideoStream)
        stream.codec_context.width = WIDTH
        stream.codec_context.height = HEIGHT
        for second, phase in enumerate(phases):
            rgb_frame = av.VideoFrame.from_ndarray(
                _render_frame(rng, phase, channel_gains), format="rgb24"
            )
            frame = rgb_frame.reformat(format="yuv420p")
            for frame.pts in range(second * DEFAULT_LABEL_FPS, (second + 1) * DEFAULT_LABEL_FPS):
                container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    rows = [
        f"{frame}\t{PHASES[phase]}\n"
        for frame, phase in enumerate(phases.repeat(DEFAULT_LABEL_FPS))
    ]
    write_text(root / "phase_annotations" / f"{name}-phase.txt", "".join(["Frame\tPhase\n", *rows]))
    tools = rng.random((len(phases), len(TOOLS))) < 0.03
    is_phase_tool_visible = rng.random(len(phases)) < 0.8
    tools[np.arange(len(phases)), np.take(TOOL_INDEX_BY_PHASE, phases)] = is_phase_tool_visible
    table = [
        ["Frame", *TOOLS],
        *([second * DEFAULT_LABEL_FPS, *row] for second, row in enumerate(tools.astype(int))),
    ]
    text = "".join("\t".join(map(str, row)) + "\n" for row in table)
    write_text(root / "tool_annotations" / f"{name}-tool.txt", text)


def generate_cholec80(
    root: Path, video_count: int = 40, typical_duration_s: int = 100, seed: int = 0
) -> None:
    """Write synthetic videos with their phase and tool annotations.

    Args:
        root: The output directory.
        video_count: The number of surgeries.
        typical_duration_s: The duration of a surgery before random scaling.
        seed: Seeds each surgery's generator, together with the surgery's number.
    """

    def write_numbered_surgery(number: int) -> None:
        _write_surgery(
            root, f"video{number:02}", np.random.default_rng([seed, number]), typical_duration_s
        )

    with Problems() as errors:
        map_with_progress(
            "Generating", "videos", write_numbered_surgery, range(1, video_count + 1), errors
        )
