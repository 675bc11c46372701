"""The task in examples/skill_score.py, through the command line."""

import runpy
import shutil
import sys

import numpy as np
import pytest
import torch

from helpers import (
    REPOSITORY_ROOT,
    assert_exit_success,
    extract_code_blocks,
    parse_cli_commands,
    read_csv_rows,
    read_metrics,
    run_cli,
    start_cli_process,
    wait_for_exit,
    write_text_file,
)
from lapsight.core.errors import UserError
from lapsight.inference import load

EXAMPLES = REPOSITORY_ROOT / "examples"
TASK = "skill_score:SkillTask"
SMALL = ["data.size=[16,16]", "split.folds=2", "trainer.max_epochs=3", "trainer.accelerator=cpu"]


@pytest.fixture(scope="module")
def skill_data(tmp_path_factory, videos):
    root = shutil.copytree(videos, tmp_path_factory.mktemp("skill") / "data")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["skill_score.py", str(root)])
        runpy.run_path(str(EXAMPLES / "skill_score.py"), run_name="__main__")
    return root


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLES))
    monkeypatch.delitem(sys.modules, "variant", raising=False)


@pytest.fixture
def command(skill_data):
    return ["run", TASK, f"data.root={skill_data}", *SMALL]


def test_example_has_under_80_lines():
    assert len((EXAMPLES / "skill_score.py").read_text().splitlines()) < 80


@pytest.mark.slow
def test_killed_run_of_two_folds_and_seeds_resumes_to_same_scores(command, tmp_path):
    command = [*command, "seeds=[0,1]"]
    killed = start_cli_process(*command, "run.dir=resumed", fault="SIGKILL 4 last.ckpt")
    assert wait_for_exit(killed)[0] == -9
    assert len(list(tmp_path.glob("resumed/stages/fit-*/last.ckpt"))) == 1
    run_cli(*command, "run.dir=resumed")
    output = run_cli(*command, "run.dir=whole")
    assert read_metrics(tmp_path / "resumed") == read_metrics(tmp_path / "whole")
    assert read_metrics(tmp_path / "whole")["seed_sd/test/mae"] > 0
    assert "points (95% interval" in output
    assert "points (95% interval" in (tmp_path / "whole/report.html").read_text()


def test_score_is_mean_over_surgeries_of_written_predictions(command, skill_data, tmp_path):
    run_cli(*command, "run.dir=a")
    errors = []
    for label in read_csv_rows(skill_data / "skill.csv"):
        rows = read_csv_rows(tmp_path / f"a/predictions/{label['video']}.csv")
        assert [int(row["second"]) for row in rows] == list(range(len(rows)))
        predicted = np.mean([float(row["predicted"]) for row in rows])
        errors.append(abs(predicted - float(label["score"])))
    assert read_metrics(tmp_path / "a")["test/mae"] == pytest.approx(np.mean(errors), rel=1e-4)


@pytest.mark.slow
def test_two_ranks_give_same_scores(command, tmp_path):
    run_cli(*command, "run.dir=one")
    assert_exit_success(start_cli_process(*command, "run.dir=two", "trainer.devices=2"))
    assert read_metrics(tmp_path / "two") == pytest.approx(read_metrics(tmp_path / "one"), rel=1e-3)


@pytest.mark.slow
def test_sweep_ranks_trials_without_testing(command, tmp_path):
    write_text_file(tmp_path / "sweep.yaml", extract_code_blocks("docs/tasks.md", "yaml")[1])
    run_cli("sweep", "sweep.yaml", *command[2:], "run.dir=out", "--trials=2")
    trials = read_csv_rows(tmp_path / "out/trials.csv")
    assert float(trials[0]["val/mae"]) < float(trials[1]["val/mae"])
    assert not list(tmp_path.glob("out/stages/test-*"))
    run_cli("run", "out/best.yaml")
    assert len(list(tmp_path.glob("out/stages/fit-*"))) == 2
    assert read_metrics(tmp_path / "out")["val/mae"] == pytest.approx(float(trials[0]["val/mae"]))


@pytest.mark.slow
def test_compare_uses_declared_direction_without_importing_task(command, tmp_path):
    source = (EXAMPLES / "skill_score.py").read_text().replace("return 3 +", "return 13 +")
    write_text_file(tmp_path / "variant.py", source)
    command = [*command, "seeds=[0,1,2]", "trainer.max_epochs=1"]
    run_cli(*command, "run.dir=example")
    run_cli(*command, "run.dir=biased", "task=variant:SkillTask", "lr=1e-9")
    output = assert_exit_success(start_cli_process("compare", "biased", "example", PYTHONPATH=None))
    assert "example is better than biased: its MAE is lower by" in output
    assert "lr (0.01 against 1e-09)" in output


@pytest.mark.slow
def test_documented_commands_run(tmp_path, monkeypatch):
    monkeypatch.setenv("LAPSIGHT_SET", " ".join([*SMALL, "trainer.max_epochs=1"]))
    synth, *commands = parse_cli_commands(extract_code_blocks("docs/tasks.md", "sh")[0])
    run_cli(*synth, "--videos=6", "--seconds=10")
    monkeypatch.setattr(sys, "argv", ["skill_score.py", synth[-1]])
    runpy.run_path(str(EXAMPLES / "skill_score.py"), run_name="__main__")
    for arguments in commands:
        run_cli(*arguments)
    assert (tmp_path / "comparison.html").exists()


def test_edited_label_is_another_run(command, skill_data, tmp_path):
    root = shutil.copytree(skill_data, tmp_path / "data")
    command = [*command, f"data.root={root}", "run.dir=a", "trainer.max_epochs=1"]
    run_cli(*command)
    table = root / "skill.csv"
    table.write_text(table.read_text().replace("video01,", "video01,1"))
    with pytest.raises(UserError, match="another config, split or data"):
        run_cli(*command)


def test_duplicate_video_across_subsets_is_rejected(command, skill_data, tmp_path):
    root = shutil.copytree(skill_data, tmp_path / "data")
    for path in list(root.rglob("video01*")):
        shutil.copy(path, path.with_name(path.name.replace("video01", "video02")))
    rows = "".join(f"video{n:02},{'test' if n == 1 else 'train'}\n" for n in range(1, 12))
    write_text_file(tmp_path / "split.csv", f"video,split\n{rows}")
    with pytest.raises(UserError, match="would leak"):
        run_cli(*command, f"data.root={root}", "split.file=split.csv")


def test_datamodule_that_ignores_fold_is_rejected(command, tmp_path):
    source = (EXAMPLES / "skill_score.py").read_text().replace(" fold=fold,", "")
    write_text_file(tmp_path / "variant.py", source)
    with pytest.raises(UserError, match="fold=fold"):
        run_cli(*command, "task=variant:SkillTask")


def test_evaluate_needs_import_permission_and_reproduces_scores(command, skill_data, tmp_path):
    run_cli(*command, "run.dir=a", "split.folds=1")
    evaluate = ["evaluate", "a", f"data.root={skill_data}", "run.dir=b"]
    with pytest.raises(UserError, match="--allow-import skill_score"):
        run_cli(*evaluate)
    with pytest.raises(UserError, match="trained or validated on"):
        run_cli(*evaluate, "--allow-import=skill_score")
    run_cli(*evaluate, "--allow-import=skill_score", "split.file=a/splits.csv")
    assert read_metrics(tmp_path / "b")["test/mae"] == read_metrics(tmp_path / "a")["test/mae"]


def test_declared_predictor_matches_test_predictions(command, skill_data, tmp_path):
    write_text_file(tmp_path / "variant.py", extract_code_blocks("docs/tasks.md", "python")[0])
    run_cli(*command, "task=variant:LiveSkillTask", "run.dir=a", "split.folds=1")
    with pytest.raises(UserError, match="--allow-import variant"):
        load("a")
    expected = min(tmp_path.glob("a/predictions/*.csv"))
    video = skill_data / "videos" / f"{expected.stem}.mp4"
    run_cli("predict", "a", video, "--out=out", "--allow-import=variant", "--overlay")
    actual = [float(row["skill"]) for row in read_csv_rows(tmp_path / "out" / expected.name)]
    assert actual == pytest.approx([float(r["predicted"]) for r in read_csv_rows(expected)], 1e-4)


@pytest.mark.parametrize(
    ("setting", "message"),
    [("lr=0", "lr=0: must be greater than 0"), ("chanels=2", "Did you mean channels")],
)
def test_task_setting_is_validated(command, setting, message):
    with pytest.raises(UserError, match=message):
        run_cli(*command, setting)


def write_variant(directory, old, new):
    source = (EXAMPLES / "skill_score.py").read_text()
    assert old in source
    write_text_file(directory / "variant.py", source.replace(old, new))


def test_task_config_has_each_seed(command, tmp_path):
    write_variant(tmp_path, "self.config.channels,", "self.config.seed,")
    run_cli(*command, "task=variant:SkillTask", "run.dir=a", "seeds=[3,4]", "split.folds=1")
    for seed in (3, 4):
        checkpoint = torch.load(tmp_path / f"a/seeds/{seed}/models/fold0/model.ckpt")
        assert checkpoint["hyper_parameters"]["channels"] == seed


@pytest.mark.parametrize(("annotation", "value"), [("Path", "x"), ("list[Path]", "[x/1.txt]")])
def test_edited_file_of_path_setting_is_another_run(command, tmp_path, annotation, value):
    field = f"from pathlib import Path\nclass SkillConfig(TaskConfig):\n    notes: {annotation}"
    write_variant(tmp_path, "class SkillConfig(TaskConfig):", field)
    command = [*command, "task=variant:SkillTask", f"notes={value}", "run.dir=a", "split.folds=1"]
    (tmp_path / "x").mkdir()
    write_text_file(tmp_path / "x/1.txt", "a")
    run_cli(*command)
    write_text_file(tmp_path / "x/1.txt", "b")
    with pytest.raises(UserError, match="another config, split or data"):
        run_cli(*command)


def test_evaluate_uses_phases_of_training(command, skill_data, tmp_path):
    check = "assert datamodule.info.classes[-1] == 'x'\n        return SkillModel("
    write_variant(tmp_path, "return SkillModel(", check)
    source = (tmp_path / "variant.py").read_text()
    classes = "classes=None if self.is_evaluation else [*self.data.dataset.phases, 'x']"
    write_text_file(tmp_path / "variant.py", source.replace("batch_size=32", classes))
    run_cli(*command, "task=variant:SkillTask", "run.dir=a", "split.folds=1")
    settings = [f"data.root={skill_data}", "split.file=a/splits.csv", "run.dir=b"]
    run_cli("evaluate", "a", *settings, "--allow-import=variant")
    assert read_metrics(tmp_path / "b")["test/mae"] == read_metrics(tmp_path / "a")["test/mae"]
