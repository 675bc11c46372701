"""Pinned stage directory names, which hash their inputs. A change would retrain stored runs."""

import json
import tarfile

import pytest

from helpers import REPOSITORY_ROOT, TINY_OVERRIDES, train_recipe

EXPECTED_STAGES = json.loads((REPOSITORY_ROOT / "tests/released/stage_hashes.json").read_text())
SETTINGS = {
    "rsd": ["data.facts=[surgeon,age]", "forecast.hidden=8", "forecast.members=2"],
    "rsd-paper": ["time_lstm.hidden=8", "phase_lstm.hidden=8"],
    "phase": [],
    "anatomy": [  # the recipe of 0.2.0
        *(
            "data.classes=[liver,tool]",
            "seg.presence=0",
            "seg.keep_best=true",
            "seg.drop_path=0.15",
        ),
        *("seg.augment.scale=0.4", "seg.augment.rotation_deg=20"),
        *("seg.augment.brightness=0.3", "seg.augment.colour=0.12"),
    ],
    "anatomy-paper-combined": ["data.classes=[liver,tool]"],
}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", SETTINGS)
def test_stage_hashes_match_pinned_values(recipe, tmp_path):
    # The archive's files are the same on every machine, unlike newly encoded ones.
    with tarfile.open(REPOSITORY_ROOT / "tests/released/format-2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    root = tmp_path / ("masks" if recipe.startswith("anatomy") else "videos")
    settings = [
        *TINY_OVERRIDES,
        "trainer.max_epochs=1",
        "trainer.accelerator=cpu",
        *SETTINGS[recipe],
    ]
    run = train_recipe(recipe, root, tmp_path / "run", *settings)
    assert sorted(path.name for path in run.glob("stages/*")) == EXPECTED_STAGES[recipe]
