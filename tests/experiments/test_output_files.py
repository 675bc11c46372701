"""Command outputs: overwrite protection, removal of stale files, and file permissions."""

import shutil
import stat

import numpy as np
import pytest
from filelock import FileLock

from helpers import (
    TINY_OVERRIDES,
    assert_exit_success,
    read_csv_rows,
    read_directory_contents,
    run_cli,
    start_cli_process,
    wait_until,
    write_text_file,
    write_video,
)
from lapsight.core.errors import UserError


@pytest.mark.parametrize("suffix", [".html", ".csv", ".md", ".tex"])
@pytest.mark.slow
def test_compare_overwrites_only_unmodified_generated_file(trained, tmp_path, suffix):
    path = tmp_path / f"notes{suffix}"
    command = ["compare", trained("rsd"), trained("rsd"), "--out", path]
    write_text_file(path, "video,surgeon\n")
    with pytest.raises(UserError, match="--overwrite"):
        run_cli(*command)
    assert list(read_directory_contents(tmp_path).values()) == [b"video,surgeon\n"]
    run_cli(*command, "--overwrite")
    run_cli(*command)
    write_text_file(path, path.read_text() + "edited")
    with pytest.raises(UserError, match="--overwrite"):
        run_cli(*command)


def test_inspect_preserves_unrelated_page(masks, tmp_path):
    page = write_text_file(tmp_path / "index.html", "<p>mine</p>")
    with pytest.raises(UserError, match="did not write it"):
        run_cli("inspect", masks, "--out", page)
    assert page.read_text() == "<p>mine</p>"


def test_inspect_no_images_removes_stale_image_page(masks, tmp_path):
    for option in ("--images", "--no-images"):
        run_cli("inspect", masks, "--out", tmp_path / "page.html", option)
    assert [path.name for path in tmp_path.iterdir()] == ["page.html"]


def test_patient_images_have_owner_only_permissions(trained, masks, tmp_path):
    run_cli("inspect", masks, "--out", tmp_path / "page.html")
    for source in (masks / "images/0.png", write_video(tmp_path / "op.mp4", range(2), fps=1)):
        run_cli("predict", trained("anatomy"), source, "--overlay", "--out", tmp_path / "out")
    names = ("page-images.html", "out/0.overlay.jpg", "out/op.overlay.mp4")
    paths = [trained("anatomy") / "images.html", *(tmp_path / name for name in names)]
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o600] * 4


def test_predict_overwrite_removes_stale_masks_and_preserves_other_files(trained, tmp_path):
    output_directory = tmp_path / "out"
    command = [
        "predict",
        trained("anatomy"),
        tmp_path / "op.mp4",
        "--out",
        output_directory,
        "--overwrite",
    ]
    write_video(tmp_path / "op.mp4", range(4), fps=1)
    run_cli(*command, "--masks", "--overlay")
    write_text_file(output_directory / "liver/op/notes.txt", "mine")
    write_video(tmp_path / "op.mp4", range(2), fps=1)
    run_cli(*command, "--masks")
    assert len(list(output_directory.glob("*/op/*.png"))) == 2 * 2
    run_cli(*command)
    assert sorted(map(str, read_directory_contents(output_directory))) == [
        "liver/op/notes.txt",
        "op.anatomy.csv",
    ]


@pytest.mark.parametrize("subcommand", ["predict", "extract"])
def test_command_can_be_rerun_only_after_failure(trained, tmp_path, subcommand):
    write_video(tmp_path / "in/a.mp4", range(3), fps=1)
    write_text_file(tmp_path / "in/b.mp4", "damaged")
    command = [subcommand, trained("rsd"), tmp_path / "in", "--out", tmp_path / "out"]
    with pytest.raises(UserError, match=r"b\.mp4: cannot be decoded"):
        run_cli(*command)
    write_video(tmp_path / "in/b.mp4", range(3), fps=1)
    run_cli(*command)
    assert {path.name[0] for path in (tmp_path / "out").iterdir()} == {"a", "b"}
    with pytest.raises(UserError, match="exists already"):
        run_cli(*command)


@pytest.mark.parametrize("source", ["data", "data/videos"])
def test_extract_trims_and_joins_videos_by_cases_table(trained, tmp_path, source):
    for seed, name in enumerate(("first", "second", "whole")):
        write_video(tmp_path / f"data/videos/{name}.mp4", range(6), fps=1, seed=seed)
    run_cli("extract", trained("rsd"), tmp_path / source, "--out", tmp_path / "uncut")
    write_text_file(
        tmp_path / "data/cases.csv", "video,file,start_s,end_s\nop,first.mp4,2,\nop,second.mp4,,3\n"
    )
    run_cli("extract", trained("rsd"), tmp_path / source, "--out", tmp_path / "cut")
    assert sorted(path.stem for path in (tmp_path / "cut").iterdir()) == ["op", "whole"]
    first, second = (np.load(tmp_path / f"uncut/{name}.npy") for name in ("first", "second"))
    expected = np.concatenate([first[2:], second[:3]])
    assert np.load(tmp_path / "cut/op.npy") == pytest.approx(expected, abs=1e-4)


def test_extract_stops_at_end_of_labels(trained, tmp_path):
    write_video(tmp_path / "data/video_01.mp4", range(12), fps=1)
    steps = "".join(f"1,{second},{1 if second < 5 else -1}\n" for second in range(12))
    write_text_file(tmp_path / "data/annotations_01.csv", f"int_video,int_time,int_step\n{steps}")
    run_cli("extract", trained("rsd"), tmp_path / "data", "--out", tmp_path / "out")
    assert len(np.load(tmp_path / "out/video_01.npy")) == 5


def test_cache_clear_preserves_locked_entry(masks, tmp_path):
    run_cli("prepare", "anatomy", f"data.root={masks}", f"data.cache={tmp_path}", *TINY_OVERRIDES)
    blob_path = next(tmp_path.rglob("pack"))
    with FileLock(blob_path.with_name("lock")), pytest.raises(UserError, match="in use"):
        run_cli("cache", "--dir", tmp_path, "--clear")
    assert list(tmp_path.rglob("pack")) == [blob_path]


@pytest.mark.slow
def test_cache_clear_preserves_data_of_running_job(masks, tmp_path):
    write_text_file(
        tmp_path / "pause.py",
        "import os, time, lightning\n"
        "class Pause(lightning.Callback):\n"
        "    def on_train_start(self, *_):\n"
        f"        open('{tmp_path}/paused', 'w').close()\n"
        f"        while os.path.exists('{tmp_path}/paused'): time.sleep(0.05)\n",
    )
    path_settings = [
        f"data.root={masks}",
        f"data.cache={tmp_path}/cache",
        f"run.dir={tmp_path}/run",
    ]
    process = start_cli_process(
        "run",
        "anatomy",
        *path_settings,
        *TINY_OVERRIDES,
        "callbacks.pause=pause:Pause",
        PYTHONPATH=str(tmp_path),
    )
    wait_until(lambda: (tmp_path / "paused").exists() or process.poll() is not None)
    try:
        with pytest.raises(UserError, match="in use"):
            run_cli("cache", "--dir", tmp_path / "cache", "--clear")
    finally:
        (tmp_path / "paused").unlink()
    assert_exit_success(process)
    run_cli("cache", "--dir", tmp_path / "cache", "--clear")
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


@pytest.mark.parametrize(("recipe", "method"), [("rsd", "forecast"), ("phase", "phase")])
def test_compare_scores_external_predictions_on_test_surgeries(
    trained, videos, tmp_path, recipe, method
):
    external_directory = shutil.copytree(
        trained(recipe) / "predictions" / method, tmp_path / "outside"
    )
    test_paths = list(external_directory.iterdir())
    for name in (*(video.stem for video in (videos / "videos").iterdir()), "unknown"):
        if not (external_directory / f"{name}.csv").exists():
            shutil.copy(test_paths[0], external_directory / f"{name}.csv")
    run_cli(
        "compare",
        trained(recipe),
        external_directory,
        "--horizon=10",
        "--out",
        tmp_path / "out.csv",
    )
    rows = read_csv_rows(tmp_path / "out.csv")
    primary_rows = [row for row in rows if row["metric"].endswith(("/mae_s", "/accuracy"))]
    (row,) = (row for row in primary_rows if row["run"] == "outside")
    assert (int(row["surgeries"]), float(row["difference"])) == (len(test_paths), 0)
