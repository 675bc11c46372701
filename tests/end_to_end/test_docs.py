"""Tests of the documented commands, with tiny overrides and synthetic datasets."""

import re
import runpy
import shutil

import pytest

from helpers import (
    REPOSITORY_ROOT,
    TINY_OVERRIDES,
    assert_exit_success,
    extract_code_blocks,
    parse_cli_commands,
    run_cli,
    start_cli_process,
    write_text_file,
    write_video,
)
from lapsight.experiments.config.yaml_io import parse_overrides
from lapsight.experiments.loading import load_config
from lapsight.experiments.sweeps.spec import read_search_space
from lapsight.sources.io.name_lookup import SYNTHETIC_MARKER_FILE

pytestmark = pytest.mark.slow

COMMAND_PAGES = [
    "README.md",
    *(
        f"docs/{name}.md"
        for name in (
            "data",
            "recipes",
            "comparing",
            "metrics",
            "clusters",
            "wandb",
            "deployment",
            "phases",
            "facts",
            "anatomy",
            "classification",
            "anticipation",
        )
    ),
]
ALL_PAGES = [*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/**/*.md")]


def add_tiny_overrides(command):
    if command[0] not in ("run", "prepare", "sweep") or command[1].endswith(".yaml"):
        return command
    overrides = [*TINY_OVERRIDES, "report.images=false"]
    return [
        *command[:2],
        *overrides,
        "trainer.max_steps=2",
        "trainer.accelerator=cpu",
        *command[2:],
    ]


def test_documented_commands_run(videos, dsad, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    # Omit the marker: surgeries marked as synthetic are never matched to real ones by ID.
    shutil.copytree(videos, tmp_path / "data/cholec80", ignore=lambda *_: [SYNTHETIC_MARKER_FILE])
    for name, target in {
        "data/dsad": dsad,
        "surgery.mp4": tmp_path / "short.mp4",
    }.items():
        (tmp_path / name).symlink_to(target)
    covariate_rows = "".join(
        f"video{number:02},{number % 3 + 2},{40 + number}\n" for number in range(1, 12)
    )
    write_text_file(tmp_path / "data/cholec80/facts.csv", f"video,surgeon,age\n{covariate_rows}")
    write_text_file(
        tmp_path / "data/archive/phases.csv", "video,start_s,end_s,phase\nold,0,30,Preparation\n"
    )
    write_video(tmp_path / "short.mp4", range(3), fps=1)
    image_element = '<image name="pancreas/01/image00.png" width="80" height="64"/>'
    write_text_file(tmp_path / "readers/a.xml", f"<annotations>{image_element}</annotations>")
    write_text_file(tmp_path / "readers.csv", "reader,profession,experience\na,student,none\n")
    commands = [
        command
        for page in COMMAND_PAGES
        for block in extract_code_blocks(page, "sh")
        for command in parse_cli_commands(block)
        if command != ["demo"]  # test_demo.py runs it
    ]
    for command in commands:
        if "trainer.devices=2" in command:
            # Use a subprocess, because the ranks must not be children of the pytest process.
            assert_exit_success(start_cli_process(*add_tiny_overrides(command)))
        else:
            run_cli(*add_tiny_overrides(command))
    exec(extract_code_blocks("docs/deployment.md", "python")[0], {})
    exec(extract_code_blocks("docs/facts.md", "python")[0], {})
    monkeypatch.setenv("LAPSIGHT_SET", " ".join([*TINY_OVERRIDES, "trainer.accelerator=cpu"]))
    exec(extract_code_blocks("README.md", "python")[0], {})
    for output_path in (
        "with-facts/surgery.csv",
        "comparison.html",
        "readers.html",
        "runs/search/metrics.json",
        "predicted/surgery.overlay.mp4",
        "review/video01.html",
    ):
        assert (tmp_path / output_path).exists()


def test_documented_configs_and_result_overrides_are_valid(tmp_path):
    recipe_yaml = extract_code_blocks("docs/recipes.md", "yaml")[0]
    recipe_path = write_text_file(tmp_path / "r.yaml", recipe_yaml)
    assert load_config(str(recipe_path)).forecast.horizon_s == 180
    sweep_yaml = extract_code_blocks("docs/wandb.md", "yaml")[0]
    sweep_path = write_text_file(tmp_path / "s.yaml", sweep_yaml)
    assert read_search_space(sweep_path).recipe == "rsd"
    run_commands = [
        command
        for block in extract_code_blocks("docs/results.md", "console")
        for command in parse_cli_commands(block)
        if command[0] == "run"
    ]
    assert run_commands
    for _, recipe, *settings in run_commands:
        load_config(recipe, parse_overrides(settings))


@pytest.mark.parametrize("page", ["config", "formats"])
def test_generated_pages_are_up_to_date(page):
    render_page = runpy.run_path(str(REPOSITORY_ROOT / f"docs/write_{page}.py"))["render_page"]
    assert (REPOSITORY_ROOT / f"docs/{page}.md").read_text() == render_page()


def test_relative_links_resolve():
    for page in ALL_PAGES:
        for link in re.findall(r"\]\(([^):#]+)", page.read_text()):
            assert (page.parent / link).exists(), (page, link)
