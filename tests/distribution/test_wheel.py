import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile

import pytest

from helpers import REPOSITORY_ROOT, write_text_file


@pytest.mark.slow
def test_wheel_is_complete_and_not_shadowed_by_user_modules(videos, tmp_path):
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())
    package_directories = project["tool"]["setuptools"]["package-dir"].values()
    source = tmp_path / "source"
    for directory in package_directories:
        shutil.copytree(
            REPOSITORY_ROOT / directory,
            source / directory,
            ignore=shutil.ignore_patterns("__pycache__"),
        )
    expected = {f"lapsight/{path.relative_to(source)}" for path in source.rglob("*.*")}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY_ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        wheel.extractall(tmp_path / "site")

    # -S hides the editable install, so lapsight can come only from the wheel.
    working_directory = write_text_file(
        tmp_path / "work/datamodules.py", "raise SystemExit('the wrong module')"
    ).parent
    write_text_file(
        working_directory / "experiments/__init__.py", "raise SystemExit('the wrong package')"
    )
    path = f"{tmp_path / 'site'}:{sysconfig.get_path('purelib')}"
    command = [sys.executable, "-S", "-m", "lapsight.experiments", "run", "rsd-baselines"]
    settings = [f"data.root={videos}", "data.cache=cache", "wandb.mode=disabled"]
    subprocess.run(
        [*command, *settings], check=True, cwd=working_directory, env={"PYTHONPATH": path}
    )
    assert len(list(working_directory.glob("runs/*/report.html"))) == 1
