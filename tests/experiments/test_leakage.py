"""Leakage checks: duplicates across subsets are rejected, and distinct surgeries are accepted."""

import math
import shutil

import pytest

from helpers import (
    TINY_OVERRIDES,
    read_csv_rows,
    read_metrics,
    reencode_video,
    run_cli,
    train_recipe,
    write_image,
    write_text_file,
    write_timelines,
    write_video,
)
from lapsight.core.errors import UserError
from lapsight.experiments.config.serialization import get_public_settings
from lapsight.experiments.config.yaml_io import parse_overrides
from lapsight.experiments.loading import load_config
from lapsight.experiments.planning import prepare_run
from lapsight.sources.io.images import read_rgb


def write_split_file(output_directory, **subsets):
    """Write split.csv from space-separated video names and return its `split.file` override."""
    lines = ["video,split\n"]
    for subset, names in subsets.items():
        lines += [f"{name},{subset}\n" for name in names.split()]
    path = write_text_file(output_directory / "split.csv", "".join(lines))
    return f"split.file={path}"


def test_prepare_and_evaluate_reject_reencoded_video(trained, videos, tmp_path):
    run = trained("rsd")
    training_names = [
        row["case"] for row in read_csv_rows(run / "splits.csv") if row["split"] != "test"
    ]
    largest_name = max(
        training_names, key=lambda name: (videos / f"videos/{name}.mp4").stat().st_size
    )
    root = shutil.copytree(videos / "videos", tmp_path / "data")
    (tmp_path / "new").mkdir()
    shutil.copy(reencode_video(root / f"{largest_name}.mp4", tmp_path / "new/other.mp4", 50), root)
    split_override = write_split_file(tmp_path, train=" ".join(training_names), test="other")
    with pytest.raises(
        UserError, match=rf"'{largest_name}' \(\w+\) and 'other' \(test\) have the same images"
    ):
        run_cli("prepare", "rsd", f"data.root={root}", split_override, *TINY_OVERRIDES)
    with pytest.raises(UserError, match="trained or validated on other, or on copies"):
        run_cli("evaluate", run, f"data.root={tmp_path / 'new'}", "data.unrelated_ids=true")


@pytest.mark.parametrize(("second_start_s", "has_overlap"), [(4, True), (6, False)])
def test_surgeries_may_share_video_only_without_overlap(tmp_path, second_start_s, has_overlap):
    root = tmp_path / "data"
    write_video(root / "day.mp4", range(12), fps=1)
    write_text_file(
        root / "cases.csv",
        f"video,file,start_s,end_s\na,day.mp4,0,6\nb,day.mp4,{second_start_s},\n",
    )
    command = [
        "prepare",
        "rsd-baselines",
        f"data.root={root}",
        write_split_file(tmp_path, train="a", test="b"),
    ]
    if has_overlap:
        with pytest.raises(UserError, match="the same segment of a video file"):
            run_cli(*command)
    else:
        assert "2 surgeries are checked" in run_cli(*command)


def test_prepare_rejects_recompressed_training_image_in_test(masks, tmp_path):
    root = shutil.copytree(masks, tmp_path / "data")
    (root / "images/20.png").unlink()
    write_image(root / "images/20.jpg", read_rgb(root / "images/1.png"))
    with pytest.raises(
        UserError, match=r"'s6' \(test\) and 's0' \(training\) have the same images"
    ):
        run_cli("prepare", "anatomy", f"data.root={root}")


@pytest.mark.parametrize("command", ["evaluate", "init_from"])
@pytest.mark.slow
def test_saved_run_detects_leakage_by_timeline_and_id(timelines, tmp_path, command):
    settings = ["split.folds=1", "methods=[time-lstm]", "trainer.max_epochs=1"]
    run = train_recipe("rsd-labels", timelines, tmp_path / "run", *settings)

    def apply_saved_run(root, *overrides):
        if command == "evaluate":
            run_cli("evaluate", run, f"data.root={root}", f"run.dir={root}-run", *overrides)
        else:
            overrides = [*settings, "split.seed=1", f"model.init_from={run}", *overrides]
            train_recipe("rsd-labels", root, f"{root}-run", *overrides)

    shifted_root = write_timelines(
        tmp_path / "later", "renamed", format_time=lambda seconds: seconds and seconds + 1
    )
    with pytest.raises(UserError, match=r"trained or validated on renamed\d+.*or on copies"):
        apply_saved_run(shifted_root, "data.unrelated_ids=true")
    other_site_root = write_timelines(tmp_path / "hospital", seed=1)
    with pytest.raises(UserError, match=r"the ids op\d+.*data\.unrelated_ids=true"):
        apply_saved_run(other_site_root)
    apply_saved_run(other_site_root, "data.unrelated_ids=true")
    assert (tmp_path / "hospital-run/metrics.json").exists()


def test_evaluate_rejects_copied_real_labels_with_extra_row(real, tmp_path):
    names = [f"video{number:02}" for number in range(1, 81)]
    split_override = write_split_file(
        tmp_path, train=" ".join(names[40:]), test=" ".join(names[:40])
    )
    run = train_recipe(
        "rsd-baselines", real / "cholec80", tmp_path / "run", split_override, "methods=[naive-mean]"
    )
    for number, path in enumerate(real.glob("tmrnet/truth/*")):
        write_text_file(tmp_path / f"copy/phase_annotations/op{number}.txt", path.read_text())
    with pytest.raises(UserError, match="and 32 more, or on copies"):
        run_cli("evaluate", run, f"data.root={tmp_path / 'copy'}")


def test_distinct_surgeries_overrides_one_pair_and_is_reported(masks, tmp_path):
    root = shutil.copytree(masks, tmp_path / "data")
    shutil.copy(root / "images/1.png", root / "images/20.png")
    with pytest.raises(UserError, match=r"""distinct_surgeries=\[\["s6","s0"\]\]"""):
        run_cli("prepare", "anatomy", f"data.root={root}", "data.distinct_surgeries=[[s1,s6]]")
    run = train_recipe(
        "anatomy", root, tmp_path / "run", *TINY_OVERRIDES, "data.distinct_surgeries=[[s0,s6]]"
    )
    assert "s0 and s6" in (run / "report.html").read_text()
    config = load_config(str(run / "config.yaml"))
    assert config.data.distinct_surgeries == [["s0", "s6"]]
    assert "data.distinct_surgeries" not in get_public_settings(config)


@pytest.mark.parametrize("value", ["[s0,s6]", "[[s0]]", "[[x,y]]"])
@pytest.mark.slow
def test_distinct_surgeries_rejects_invalid_pairs(masks, value):
    with pytest.raises(UserError, match=r"data\.distinct_surgeries"):
        run_cli("prepare", "anatomy", f"data.root={masks}", f"data.distinct_surgeries={value}")


def test_placeholder_image_in_every_surgery_is_accepted(masks, tmp_path):
    root = shutil.copytree(masks, tmp_path / "data")
    for number in range(5, 21, 3):
        shutil.copy(root / "images/2.png", root / f"images/{number}.png")
    run = train_recipe("anatomy", root, tmp_path / "run", *TINY_OVERRIDES)
    run_cli(
        "evaluate",
        run,
        f"data.root={root}",
        f"split.file={run}/splits.csv",
        f"run.dir={tmp_path}/again",
    )
    assert read_metrics(tmp_path / "again")["test/iou"] == read_metrics(run)["test/iou"]


def test_evaluate_accepts_equal_timelines_in_whole_minutes(tmp_path):
    def write_minutes(prefix):
        return write_timelines(
            tmp_path / prefix, prefix, format_time=lambda seconds: math.ceil(seconds / 60) * 60
        )

    run = train_recipe("rsd-baselines", write_minutes("op"), tmp_path / "run", "split.folds=1")
    run_cli("evaluate", run, f"data.root={write_minutes('new')}", f"run.dir={tmp_path}/again")
    assert read_metrics(tmp_path / "again")["test/naive-mean/mae_s"] > 0


@pytest.mark.parametrize("gap_s", [1, 5])
def test_label_only_duplicates_with_phase_gaps_are_excluded(timelines, tmp_path, gap_s):
    lines = ["video,start_s,end_s,phase", "new,0,50,access"]
    for row in read_csv_rows(timelines / "phases.csv"):
        lines.append(f"x{row['video']},{row['start_s']},{int(row['end_s']) - gap_s},{row['phase']}")
    label_only_root = write_text_file(tmp_path / "archive/phases.csv", "\n".join(lines)).parent
    settings = [f"data.root={timelines}", f"data.label_only={label_only_root}"]
    plan = prepare_run(load_config("rsd-labels", parse_overrides(settings)))
    assert list(plan.task.auxiliary.label_only.surgery_summaries) == ["new"]
