"""`task: lightning`, with the YAML file of docs/tasks.md."""

import json
import re
import sys
from argparse import Namespace

import numpy as np
import pytest
import torch

import plain_lightning
from helpers import (
    REPOSITORY_ROOT,
    assert_exit_success,
    extract_code_blocks,
    read_csv_rows,
    read_metrics,
    run_cli,
    start_cli_process,
    wait_for_exit,
    write_text_file,
)
from lapsight.core.errors import UserError
from lapsight.experiments.pipeline.trainer_factory import StageCheckpointIO

CPU = "trainer.accelerator=cpu"
SHORT = [CPU, "trainer.max_epochs=3"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = (REPOSITORY_ROOT / "tests/plain_lightning.py").read_text()
    assert not re.search(r"(from|import) lapsight\b(?!\.\"\"\")", source)
    write_text_file(tmp_path / "my_lab.py", source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "my_lab", raising=False)
    write_text_file(tmp_path / "skill.yaml", extract_code_blocks("docs/tasks.md", "yaml")[0])
    (tmp_path / "data/skill").mkdir(parents=True)
    inputs = torch.randn(51, 4, generator=torch.Generator().manual_seed(0))
    torch.save(inputs, tmp_path / "data/skill/inputs.pt")


@pytest.mark.slow
def test_documented_yaml_trains_seeds_and_reports(tmp_path):
    run_cli("run", "skill.yaml", "seeds=[0,1,2]", "module.args.hidden_size=128", CPU, "run.dir=a")
    run, seed = tmp_path / "a", tmp_path / "a/seeds/1"
    metrics = read_metrics(run)
    assert metrics["test/mae"] < 0.15
    assert metrics["seed_sd/test/mae"] > 0
    history = read_csv_rows(seed / "tables/history.csv")
    assert len(history) == 50
    best = min(float(row["val/mae"]) for row in history)
    assert read_metrics(seed)["val/mae"] == pytest.approx(best)
    module = plain_lightning.SkillModel.load_from_checkpoint(seed / "models/fold0/model.ckpt")
    assert module.hparams["hidden_size"] == 128
    inputs = torch.load("data/skill/inputs.pt")[40:]
    expected = (module.net(inputs)[:, 0] - inputs.sum(1) / 4).abs().mean().item()
    assert read_metrics(seed)["test/mae"] == pytest.approx(expected, rel=1e-5)
    for directory in (run, seed):
        assert "has not checked it for leakage" in (directory / "report.html").read_text()


@pytest.mark.slow
def test_stopped_run_resumes_to_same_scores(tmp_path):
    command = ["run", "skill.yaml", *SHORT, "run.dir=resumed", "wandb.mode=offline"]
    stopped = start_cli_process(*command, fault="SIGTERM 1 last.ckpt", PYTHONPATH=str(tmp_path))
    assert wait_for_exit(stopped)[0] == 143
    assert list(tmp_path.glob("resumed/wandb/offline-run-*"))
    run_cli(*command[:-1])
    run_cli("run", "skill.yaml", *SHORT, "run.dir=whole")
    assert read_metrics(tmp_path / "resumed") == read_metrics(tmp_path / "whole")


@pytest.mark.slow
def test_two_ranks_count_each_test_item_once(tmp_path):
    command = ["run", "skill.yaml", *SHORT, "run.dir=two", "trainer.devices=2"]
    assert_exit_success(start_cli_process(*command, PYTHONPATH=str(tmp_path)))
    assert read_metrics(tmp_path / "two")["test/count"] == 11


def test_scores_by_surgery_give_intervals_and_compare(tmp_path):
    for name, size in (("small", 1), ("large", 32)):
        module = f"module={{name: 'my_lab:SurgerySkillModel', args: {{hidden_size: {size}}}}}"
        run_cli("run", "skill.yaml", *SHORT, module, f"run.dir={name}")
    (headline,) = read_csv_rows(tmp_path / "large/tables/headline.csv")
    assert float(headline["low"]) < float(headline["mean"]) < float(headline["high"])
    assert "on 11 surgeries" in run_cli("compare", "small", "large")


def test_edited_module_trains_again(tmp_path):
    run_cli("run", "skill.yaml", *SHORT)
    source = tmp_path / "my_lab.py"
    source.write_text(source.read_text().replace("lr=0.02", "lr=0.001"))
    del sys.modules["my_lab"]
    run_cli("run", "skill.yaml", *SHORT)
    first, second = (json.loads(p.read_text()) for p in tmp_path.glob("runs/*/metrics.json"))
    assert first["test/mae"] != second["test/mae"]


def test_run_without_monitor_keeps_last_epoch(tmp_path):
    run_cli("run", "skill.yaml", *SHORT, "monitor.name=null", "run.dir=a")
    last = read_csv_rows(tmp_path / "a/tables/history.csv")[-1]
    assert read_metrics(tmp_path / "a")["val/mae"] == pytest.approx(float(last["val/mae"]))
    with pytest.raises(UserError, match="no scores by surgery"):
        run_cli("compare", "a", "a")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("module.args.hidden=3", "unexpected keyword argument 'hidden'"),
        ("module=my_lab:SkillData", "not a subclass of LightningModule"),
        ("datamodule=null", "datamodule: is required"),
        ("monitor.name=val/mse", "val/mse was not logged.*val/mae"),
        ("monitor.goal=min", "'minimize' or 'maximize'"),
        ("data.root=x", "no effect"),
        ("seeds=[0,1] module.args.hidden_size=${seed}", "same for all `seeds`"),
    ],
)
def test_invalid_setting_is_rejected(setting, message):
    with pytest.raises(UserError, match=message):
        run_cli("run", "skill.yaml", *SHORT, *setting.split())


def test_unknown_key_is_rejected_when_task_is_repeated(tmp_path):
    recipe = tmp_path / "skill.yaml"
    recipe.write_text(recipe.read_text().replace("trainer:", "trainr:"))
    with pytest.raises(UserError, match=r"trainr\.max_epochs"):
        run_cli("run", "skill.yaml", "task=lightning")


def test_evaluate_is_rejected_with_alternative():
    run_cli("run", "skill.yaml", *SHORT, "run.dir=a")
    with pytest.raises(UserError, match=r"^A run of task=lightning.*trainer\.test"):
        run_cli("evaluate", "a")


def test_stage_checkpoint_restores_numpy_state_and_rejects_other_objects(tmp_path):
    state = {"lr": np.cos(1.0), "order": np.arange(3), "root": tmp_path}
    torch.save({"SkillData": state, "hyper_parameters": {"x": Namespace()}}, "a.ckpt")
    restored = StageCheckpointIO().load_checkpoint("a.ckpt")["SkillData"]
    assert (restored["lr"], restored["root"]) == (np.cos(1.0), tmp_path)
    assert restored["order"].tolist() == [0, 1, 2]
    torch.save({"SkillData": {"options": [Namespace()]}}, "b.ckpt")
    with pytest.raises(UserError, match=r"SkillData contains Python objects.*add_safe_globals"):
        StageCheckpointIO().load_checkpoint("b.ckpt")
