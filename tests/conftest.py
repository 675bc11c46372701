import os
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")
for name in [name for name in os.environ if name.startswith(("WANDB_", "LAPSIGHT_SET"))]:
    del os.environ[name]
os.environ |= {"WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false"}
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

from fake_wandb_server import serve_fake_wandb  # noqa: E402
from helpers import (  # noqa: E402
    TINY_OVERRIDES,
    run_cli,
    train_recipe,
    write_labelled_images,
    write_mask_dataset,
    write_timelines,
)
from lapsight.core.logs import configure_logging  # noqa: E402

SMALL_FORECAST = ["forecast.hidden=8", "forecast.members=2"]
SMALL_STAGES = {
    "rsd": SMALL_FORECAST,
    "rsd-labels": ["time_lstm.hidden=8", *SMALL_FORECAST],
    "rsd-features": ["data.inputs=video", "time_lstm.hidden=8", *SMALL_FORECAST],
    "anticipation": ["anticipation.horizons_min=[0.1,0.2]", "anticipation.members=2"],
    "phase-end-to-end": ["cnn.clip_length=8", "cnn.batch_size=3", "phase.hidden=8"],
    "rsd-end-to-end": ["cnn.clip_length=8", "cnn.batch_size=3", "forecast.hidden=8"],
    "rsd-paper": ["time_lstm.hidden=8", "phase_lstm.hidden=8"],
}

configure_logging()
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Isolate tests from the user's frame cache and W&B login. Downloaded weights are shared."""
    home = tmp_path_factory.mktemp("home")
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    for name in ("XDG_CACHE_HOME", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        os.environ[name] = str(home)
    os.environ["NETRC"] = str(home / "netrc")


@pytest.fixture
def kept_checkpoints(monkeypatch):
    """Keep the checkpoint of a finished training stage, so that tests can inspect its optimizer."""
    unlink = Path.unlink
    monkeypatch.setattr(
        Path, "unlink", lambda path, **kwargs: path.name == "last.ckpt" or unlink(path, **kwargs)
    )


@pytest.fixture
def server():
    """Start a fake W&B server on loopback."""
    with serve_fake_wandb() as fake_server:
        yield fake_server


@pytest.fixture(scope="session")
def real():
    data_directory = Path(os.environ.get("LAPSIGHT_DATA", "not set"))
    if not data_directory.is_dir():
        pytest.skip("LAPSIGHT_DATA is not set to the directory of real data")
    return data_directory


@pytest.fixture(scope="session")
def videos(tmp_path_factory):
    """Eleven synthetic surgeries of about 25 s, in a path with spaces, brackets and non-ASCII."""
    root = tmp_path_factory.mktemp("videos") / "hôpital [2023] data"
    run_cli("synth", "cholec80", root, "--videos=11", "--seconds=25")
    return root


@pytest.fixture(scope="session")
def timelines(tmp_path_factory):
    return write_timelines(tmp_path_factory.mktemp("timelines"))


@pytest.fixture(scope="session")
def dsad(tmp_path_factory):
    root = tmp_path_factory.mktemp("dsad") / "data" / "2023" / "images"
    run_cli("synth", "dsad", root, "--frames=1")
    return root


@pytest.fixture(scope="session")
def masks(tmp_path_factory):
    return write_mask_dataset(tmp_path_factory.mktemp("masks"))


@pytest.fixture(scope="session")
def labelled_images(tmp_path_factory):
    return write_labelled_images(tmp_path_factory.mktemp("labelled"))


@pytest.fixture(scope="session")
def trained(tmp_path_factory, videos, masks, labelled_images):
    """Return a function that trains a tiny run of a built-in recipe, cached for the session."""
    runs = {}

    def get_or_train_run(recipe):
        if recipe not in runs:
            is_anatomy = recipe.startswith("anatomy")
            settings = (
                [*TINY_OVERRIDES, "data.classes=[liver,tool]", "seg.lr=1e-2", "seg.batch_size=2"]
                if is_anatomy
                else [*TINY_OVERRIDES, *SMALL_STAGES.get(recipe, [])]
            )
            if "paper" in recipe and is_anatomy:
                settings = [*settings, "seg.lr=1e-3", "seg.score_at=native"]
            root = labelled_images if recipe == "classification" else videos
            runs[recipe] = train_recipe(
                recipe, masks if is_anatomy else root, tmp_path_factory.mktemp(recipe), *settings
            )
        return runs[recipe]

    return get_or_train_run
