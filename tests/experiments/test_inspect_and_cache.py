"""`lapsight inspect`, its summary in `prepare`, and `lapsight cache`."""

import re
import shutil

import numpy as np
import pytest

from helpers import (
    REPOSITORY_ROOT,
    TINY_OVERRIDES,
    encode_rgb_video,
    inspect_dataset,
    read_metrics,
    run_cli,
    run_python_code,
    score_predictions,
    train_recipe,
    write_image,
    write_text_file,
    write_video,
)
from lapsight.core.errors import UserError


@pytest.fixture
def irregular_dataset(masks, tmp_path):
    """Copy `masks` with a black test frame, a frame absent from frames.csv and an unused file."""
    root = shutil.copytree(masks, tmp_path / "data")
    write_image(root / "images/20.png", np.zeros((40, 48, 3), np.uint8))
    write_image(root / "masks/20.png", np.zeros((40, 48), np.uint8))
    for subdirectory in ("images", "masks"):
        shutil.copy(root / subdirectory / "1.png", root / subdirectory / "extra.png")
    write_text_file(root / "<b>notes.xml", "")
    return root


def test_inspect_lists_unused_files_and_writes_separate_image_page(irregular_dataset, tmp_path):
    code = "import sys; from lapsight.experiments.cli.commands import app\n"
    code += "app(sys.argv[1:], standalone_mode=False); print('torch' in sys.modules)"
    output = run_python_code(code, "inspect", irregular_dataset, "--out", tmp_path / "a page.html")
    assert output.endswith("False\n")
    assert (
        "Not used (has no row in frames.csv): images/extra.png, masks/extra.png\nBlank: 20"
        in output
    )
    page = (tmp_path / "a page.html").read_text()
    assert "&lt;b&gt;notes.xml" in page
    assert 'href="a%20page-images.html"' in page
    assert "image/jpeg" not in page
    assert "image/jpeg" in (tmp_path / "a page-images.html").read_text()


def test_inspect_no_images_writes_no_image_page(irregular_dataset, tmp_path):
    run_cli("inspect", irregular_dataset, "--out", tmp_path / "bare.html", "--no-images")
    assert not (tmp_path / "bare-images.html").exists()


def test_inspect_summary_reports_size_and_skip_reasons(tmp_path):
    run_cli("synth", "dsad", tmp_path / "dsad", "--frames=1")
    output = run_cli("inspect", tmp_path / "dsad", "--out", tmp_path / "page.html")
    assert output.startswith("Size: 32 surgeries, 2")
    assert "merged one is read): abdominal_wall/01/anno_1/mask00.png" in output
    assert "others are visible): vesicular_glands/01/weak_labels.csv" in output
    assert "GENERATED" not in output


def test_inspect_counts_custom_format_labels_as_used(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY_ROOT / "examples")
    write_text_file(
        tmp_path / "op.json", '{"seconds": 2, "steps": [{"name": "a", "start": 0, "end": 2}]}'
    )
    for name in ("op", "stray"):
        write_video(tmp_path / f"{name}.mp4", range(2), fps=1)
    summary = inspect_dataset(tmp_path, "--format", "json_format:JsonLabels")
    assert [row["files"] for row in summary["unused"]] == [["stray.mp4"]]


def test_prepare_prints_inspection_summary(irregular_dataset):
    output = run_cli("prepare", "anatomy", f"data.root={irregular_dataset}", *TINY_OVERRIDES)
    assert all(line in output for line in ("Format: masks", "images/extra.png", "Blank: 20"))


def test_false_alarm_metrics_exclude_blank_frames(irregular_dataset, tmp_path):
    run = train_recipe(
        "anatomy", irregular_dataset, tmp_path / "run", *TINY_OVERRIDES, "data.classes=[liver,tool]"
    )
    assert (
        read_metrics(run)["test/absent_images"]
        == score_predictions("masks", irregular_dataset, run)["absent_images"]
        == 0
    )


def test_inspect_shows_split_and_frame_rate(videos, tmp_path):
    split_path = write_text_file(
        tmp_path / "split.csv", "video,split\nvideo01,train\nvideo02,test\n"
    )
    run_cli("inspect", videos, "--split", split_path, "--out", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert all(text in page for text in ("video02 (test)", "video03 (left out)", "at 25 fps"))


def test_inspect_reports_blank_video_frames(tmp_path):
    (tmp_path / "dark").mkdir()
    encode_rgb_video([np.zeros((48, 64, 3), np.uint8)] * 50, tmp_path / "dark/op.mp4")
    assert inspect_dataset(tmp_path / "dark")["blank"] == ["op at 0 s"]


def test_cache_lists_by_dataset_and_preserves_unrelated_files(masks, videos, tmp_path):
    cache_directory = tmp_path / "cache"
    for recipe, root in (("anatomy", masks), ("phase-cnn", videos)):
        run_cli(
            "prepare", recipe, f"data.root={root}", f"data.cache={cache_directory}", *TINY_OVERRIDES
        )
    write_text_file(cache_directory / "0123456789abcdef/pack", "of release 0.1")
    unrelated_file = write_text_file(cache_directory / "thesis/pack", "not ours")
    listing = run_cli("cache", "--dir", cache_directory)
    assert re.search(rf"{re.escape(str(masks))}\n(  .*\n)*  images +7 entries", listing)
    assert re.search(rf"{re.escape(str(videos))}\n(  .*\n)*  frames +11 entries", listing)
    assert "release 0.1" in listing
    run_cli("cache", "--dir", cache_directory, "--remove", masks)
    listing = run_cli("cache", "--dir", cache_directory)
    assert str(masks) not in listing
    assert str(videos) in listing
    with pytest.raises(UserError, match="has no cache entry for"):
        run_cli("cache", "--dir", cache_directory, "--remove", masks)
    run_cli("cache", "--dir", cache_directory, "--clear")
    assert [path for path in cache_directory.rglob("*") if path.is_file()] == [unrelated_file]
