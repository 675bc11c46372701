import pytest

from helpers import run_python_code, write_text_file
from lapsight.core.errors import UserError
from lapsight.experiments.config.recipe_files import list_builtin_files
from lapsight.experiments.config.serialization import (
    get_public_settings,
    save_config,
    to_nested_settings,
)
from lapsight.experiments.config.yaml_io import parse_overrides
from lapsight.experiments.loading import get_result_settings, load_config


def load_with_overrides(recipe, *settings):
    return load_config(str(recipe), parse_overrides(settings))


@pytest.mark.parametrize("recipe", list_builtin_files("recipes"))
def test_saved_config_round_trips(recipe, tmp_path):
    config = load_with_overrides(
        recipe, r"data.root=a \${b} \\\${c}", "wandb.project=010", "wandb.entity=12:30"
    )
    assert (config.wandb.project, config.wandb.entity) == ("010", "12:30")
    assert config.data.root.endswith("/a ${b} \\${c}")
    save_config(config, tmp_path / "config.yaml")
    assert to_nested_settings(load_with_overrides(tmp_path / "config.yaml")) == to_nested_settings(
        config
    )


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("trainer.max_epoch=3", "unknown key. Did you mean trainer.max_epochs"),
        ("epochs=3", r"Did you mean trainer.max_epochs or trainer.min_epochs\?"),
        ("trainer.epochs=3", "Did you mean trainer.max_epochs or"),
        ("lr=0.1", "Did you mean cnn.lr or .*forecast.lr"),
        ("gpus=2", "unknown key. The config reference"),
        ("cnn.lr=-1", "greater than 0"),
        ("cnn.lr=nan", "finite"),
        ("cnn.lr=fast", "valid number"),
        ("cnn.lr=None", "valid number"),
        ("split.folds=0", "or equal to 1"),
        ("data.size=[224]", "height, width"),
        ("data.size=[224,", "not valid YAML"),
        ("data.format=cholec", "Did you mean cholec80"),
        ("methods=[magic]", "magic is not a valid choice"),
        ("trainer.devices=0", "at least 1"),
        ("cnn.trainer.devices=2", "share their devices"),
        ("trainer.max_time=5m", "DD:HH:MM:SS"),
        ("data.inputs=phases", "needs data.inputs=video"),
        ("seed", "key=value"),
        ("trainer.logger=false", "is set by the run itself. Use loggers"),
        ("cnn.trainer.log_every_n_step=1", "Did you mean cnn.trainer.log_every_n_steps"),
        ("trainer.detect_anomaly=often", "of the type bool"),
        ("cnn.optimiser.momentum=0.9", "unknown key"),
        ("cnn.optimiser=[sgd]", "must be a name"),
        ("cnn.loss.args.gamma=2", "has args but no class"),
        ("callbacks=a:B", r"callbacks\.<any name>"),
        ("data.root=${nowhere}/x", "data.root: cannot be resolved"),
        ("data.root=${", "not a valid interpolation"),
    ],
)
def test_load_config_rejects_invalid_setting(setting, message):
    with pytest.raises(UserError, match=message):
        load_with_overrides("rsd-paper", setting)


def test_global_trainer_setting_applies_unless_same_layer_overrides_stage():
    assert load_with_overrides("rsd").cnn.trainer.max_epochs == 10
    assert load_with_overrides("rsd", "trainer.max_epochs=1").cnn.trainer.max_epochs is None
    assert (
        load_with_overrides(
            "rsd", "cnn.trainer.max_epochs=3", "trainer.max_epochs=1"
        ).cnn.trainer.max_epochs
        == 3
    )


def test_recipe_overrides_its_base(tmp_path):
    path = write_text_file(
        tmp_path / "mine.yaml", "\ufeffbase: anatomy\r\nrun:\r\nseg:\r\n  lr: 1e-5\r\nseed: 010\r\n"
    )
    config = load_with_overrides(path)
    assert (config.name, config.task, config.seg.lr, config.seed) == ("mine", "anatomy", 1e-5, 10)


def test_recipe_rejects_duplicate_key(tmp_path):
    path = tmp_path / "mine.yaml"
    with pytest.raises(UserError, match="'seed' is there twice"):
        load_with_overrides(write_text_file(path, "base: rsd\nseed: 1\nseed: 2\n"))


def test_cli_starts_without_heavy_imports():
    imported_modules = run_python_code(
        "import sys, lapsight.experiments.cli.commands; print(*sys.modules)"
    ).split()
    assert not {"torch", "numpy", "av", "matplotlib"} & set(imported_modules)


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("phase", ["forecast.hidden=8"]),
        ("rsd-labels", ["cnn.trainer.max_epochs=1"]),
        ("rsd-paper", ["methods=[time-lstm]", "phase_lstm.hidden=8"]),
    ],
)
def test_load_config_rejects_setting_of_inactive_stage(tmp_path, recipe, settings):
    with pytest.raises(UserError, match="so it would have no effect"):
        load_with_overrides(recipe, *settings)
    lines = [f"base: {recipe}", *(setting.replace("=", ": ") for setting in settings)]
    with pytest.raises(UserError, match="so it would have no effect"):
        load_with_overrides(write_text_file(tmp_path / "mine.yaml", "\n".join(lines)))


def test_load_config_allows_recipe_settings_of_deselected_methods():
    assert load_with_overrides(
        "rsd-labels", "methods=[naive-mean]", "forecast.horizon_s=60"
    ).methods == ["naive-mean"]


def test_interpolation_resolves_environment_and_config_keys(tmp_path, monkeypatch):
    monkeypatch.setenv("DATA", str(tmp_path))
    config = load_with_overrides(
        "rsd", "data.root=${oc.env:DATA}/x", "forecast.lr=${cnn.lr}", "cnn.lr=0.25"
    )
    assert config.data.root == str(tmp_path / "x")
    assert config.forecast.lr == 0.25


def test_interpolated_value_is_validated():
    with pytest.raises(UserError, match=r"forecast\.hidden=0: must be greater"):
        load_with_overrides("rsd", "forecast.hidden=${seed}")


def test_format_1_config_is_not_interpolated(tmp_path):
    write_text_file(tmp_path / "run.json", '{"format_version": 1}')
    config_path = write_text_file(tmp_path / "config.yaml", "base: rsd\ndata:\n  root: /a/${b}\n")
    assert load_with_overrides(config_path).data.root == "/a/${b}"


def test_component_arguments_merge_until_class_changes(tmp_path):
    recipe = write_text_file(
        tmp_path / "mine.yaml",
        "base: rsd\nforecast:\n  optimiser: {name: sgd, args: {momentum: 0.9, nesterov: true}}\n"
        "callbacks: {a: 'nowhere:A', b: 'nowhere:B'}",
    )
    merged = load_with_overrides(
        recipe, "forecast.optimiser.args.momentum=5e-1", "callbacks.a=null"
    )
    arguments = {"momentum": 0.5, "nesterov": True}
    assert merged.forecast.optimiser == {"name": "sgd", "args": arguments}
    assert merged.callbacks == {"b": "nowhere:B"}
    assert load_with_overrides(recipe, "forecast.optimiser=sgd").forecast.optimiser["args"][
        "nesterov"
    ]
    assert load_with_overrides(recipe, "forecast.optimiser=adam").forecast.optimiser == "adam"


def test_saved_config_preserves_component_argument_types(tmp_path):
    arguments_yaml = (
        "{a: 010, b: '7', c: 7, d: 1e-5, e: '1e-5', f: None, g: [1, 'None'], h: {k.l: 12:30}}"
    )
    config = load_with_overrides(
        "rsd", "callbacks.x=nowhere:X", f"callbacks.x.args={arguments_yaml}"
    )
    expected = {"a": "010", "b": "7", "c": 7, "d": 1e-5, "e": "1e-5", "f": None}
    assert config.callbacks["x"]["args"] == expected | {"g": [1, "None"], "h": {"k.l": "12:30"}}
    save_config(config, tmp_path / "config.yaml")
    assert load_with_overrides(tmp_path / "config.yaml").callbacks == config.callbacks


def test_public_settings_omit_string_component_arguments():
    settings = get_public_settings(
        load_with_overrides(
            "rsd", "loggers.csv={name: 'a:B', args: {save_dir: /patients, every: 5}}"
        )
    )
    assert {key: value for key, value in settings.items() if key.startswith("loggers")} == {
        "loggers.csv": "a:B",
        "loggers.csv.args.every": 5,
    }


def test_config_hash_ignores_only_monitoring_settings():
    default_settings = get_result_settings(load_with_overrides("rsd"))
    assert (
        get_result_settings(load_with_overrides("rsd", "trainer.profiler=simple", "loggers.a=b:C"))
        == default_settings
    )
    assert (
        get_result_settings(load_with_overrides("rsd", "trainer.val_check_interval=0.5"))
        != default_settings
    )
    assert get_result_settings(load_with_overrides("rsd", "callbacks.a=b:C")) != default_settings


def test_setting_of_another_task_is_rejected():
    with pytest.raises(UserError, match="unknown key") as raised:
        load_with_overrides("anatomy", "cnn.lr=0.1")
    assert raised.value.key == "cnn.lr"


def test_changing_task_drops_settings_of_base_recipe():
    config = load_with_overrides("rsd", "task=anatomy")
    assert config.model.encoder.startswith("convnext")
    assert not hasattr(config, "cnn")


def test_phase_recipe_is_same_run_as_under_duration():
    as_duration = load_with_overrides("phase", "task=duration", "methods=[phase]")
    assert load_with_overrides("phase").task == "phase"
    assert get_result_settings(load_with_overrides("phase")) == get_result_settings(as_duration)
