"""Tests of the code in docs/python.md, docs/extending.md and examples/."""

import json
import shutil
import subprocess
import sys
from itertools import groupby

import pytest

from helpers import (
    REPOSITORY_ROOT,
    TINY_OVERRIDES,
    assert_exit_success,
    assert_same_rows,
    extract_code_blocks,
    parse_cli_commands,
    read_csv_rows,
    start_cli_process,
    train_recipe,
    write_text_file,
)

pytestmark = pytest.mark.slow

EXAMPLES_DIRECTORY = REPOSITORY_ROOT / "examples"


def run_script(directory, code):
    """Run `code` from a file, because Lightning re-executes the script to start other ranks."""
    path = write_text_file(directory / "script.py", code)
    process = subprocess.run([sys.executable, path], cwd=directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_plain_trainer_metrics_match_on_one_and_two_ranks(videos, dsad, tmp_path):
    """Use one validation and three test surgeries, to get an empty shard and uneven shards."""
    _, sequence_code, image_code, _ = extract_code_blocks("docs/python.md", "python")
    subsets = ["train"] * 7 + ["val"] + ["test"] * 3
    split_rows = "".join(f"video{number:02},{subset}\n" for number, subset in enumerate(subsets, 1))
    tiny_image_code = image_code.replace("(224, 224)", "(32, 32)").replace("(512, 640)", "(32, 32)")
    tiny_image_code = tiny_image_code.replace("resnet18", "test_resnet")
    report_code = """
import json
scores = trainer.test(model, data)
for module, module_data in ((cnn, frames), (segmenter, masks)):
    other = Trainer(accelerator="cpu", devices=trainer.num_devices, max_steps=3)
    other.fit(module, module_data)
    scores += other.test(module, module_data)
predicted = [prediction.name for batch in trainer.predict(model, data) for prediction in batch]
json.dump([scores, predicted], open(f"rank{trainer.global_rank}.json", "w"))
"""
    results_by_world_size = {}
    for world_size in (1, 2):
        directory = write_text_file(
            tmp_path / str(world_size) / "split.csv", f"video,split\n{split_rows}"
        ).parent
        (directory / "data").mkdir()
        (directory / "data/cholec80").symlink_to(videos)
        (directory / "data/dsad").symlink_to(dsad)
        code = sequence_code.replace("devices=2", f"accelerator='cpu', devices={world_size}")
        run_script(directory, code + "seed_everything(0)\n" + tiny_image_code + report_code)
        results_by_world_size[world_size] = [
            json.loads(path.read_text()) for path in directory.glob("rank*.json")
        ]
    ((expected, predicted),) = results_by_world_size[1]
    assert {"test/mae_s", "test/accuracy", "test/iou"} <= {key for row in expected for key in row}
    for scores, _ in results_by_world_size[2]:
        for actual_metrics, expected_metrics in zip(scores, expected, strict=True):
            assert actual_metrics == pytest.approx(expected_metrics, rel=1e-3, nan_ok=True)
    assert sorted(name for _, names in results_by_world_size[2] for name in names) == predicted


def test_python_page_recipe_and_custom_loader_examples_run(videos, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LAPSIGHT_SET", "trainer.max_epochs=2")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/cholec80").symlink_to(videos)
    recipe_code, _, _, custom_loader_code = extract_code_blocks("docs/python.md", "python")
    namespace = {}
    exec(recipe_code + custom_loader_code, namespace)
    assert namespace["result"].metrics["test/forecast/mae_s"] > 0
    assert namespace["cnn"].trainer.callback_metrics["val/accuracy"] > 0


def test_extending_page_examples_run(masks, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES_DIRECTORY)
    exec(extract_code_blocks("docs/extending.md", "python")[0], {})
    recipe = write_text_file(
        tmp_path / "mine.yaml", extract_code_blocks("docs/extending.md", "yaml")[0]
    )
    run_directory = train_recipe(recipe, masks, tmp_path / "run", *TINY_OVERRIDES)
    logged_rows = read_csv_rows(next(run_directory.glob("logs/**/metrics.csv")))
    learning_rates = {float(row["lr-SGD/pg2"]) for row in logged_rows if row["lr-SGD/pg2"]}
    assert sorted(learning_rates) == pytest.approx([0.95e-3, 1e-3])


def write_json_labels(videos, directory):
    shutil.copytree(videos / "videos", directory)
    for video in directory.glob("*.mp4"):
        lines = (videos / f"phase_annotations/{video.stem}-phase.txt").read_text().splitlines()
        phases = [line.split()[1] for line in lines[1::25]][: (len(lines) - 1) // 25]
        steps, start_s = [], 0
        for name, group in groupby(phases):
            steps.append({"name": name, "start": start_s, "end": start_s + len(list(group))})
            start_s = steps[-1]["end"]
        write_text_file(
            video.with_suffix(".json"), json.dumps({"seconds": len(phases), "steps": steps})
        )


def test_example_bundle_predicts_without_example_sources(videos, tmp_path, monkeypatch):
    line_counts = [len(path.read_text().splitlines()) for path in EXAMPLES_DIRECTORY.glob("*.py")]
    assert sum(count < 40 for count in line_counts) == 4
    monkeypatch.chdir(tmp_path)
    shutil.copytree(EXAMPLES_DIRECTORY, "examples")
    write_json_labels(videos, tmp_path / "data/mine")
    run_command, export_command = parse_cli_commands(
        extract_code_blocks("docs/extending.md", "sh")[0]
    )
    assert_exit_success(start_cli_process(*run_command, *TINY_OVERRIDES, PYTHONPATH="examples"))
    assert_exit_success(start_cli_process(*export_command, PYTHONPATH="examples"))
    shutil.rmtree("examples")
    expected = next((tmp_path / "runs/mine/predictions/time-lstm").iterdir())
    assert_exit_success(
        start_cli_process(
            "predict", "bundles/mine", f"data/mine/{expected.stem}.mp4", "--out", "out"
        )
    )
    assert_same_rows(read_csv_rows(tmp_path / "out" / expected.name), read_csv_rows(expected))
    assert float(read_csv_rows(tmp_path / "runs/mine/tables/history.csv")[0]["train/epoch_s"]) > 0
