import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from helpers import REPOSITORY_ROOT


def read_locked_requirements():
    lines = (REPOSITORY_ROOT / "requirements.lock").read_text().splitlines()
    return [Requirement(line) for line in lines if not line.startswith("#")]


def test_lock_contains_no_urls():
    assert not [pin for pin in read_locked_requirements() if pin.url]


def test_lock_satisfies_project_requirements():
    locked = read_locked_requirements()
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for extra in project["optional-dependencies"].values() for line in extra]
    for requirement in map(Requirement, [*project["dependencies"], *extras]):
        pins = [pin for pin in locked if pin.name == canonicalize_name(requirement.name)]
        versions = [str(pin.specifier).removeprefix("==") for pin in pins]
        assert versions or requirement.name == "lapsight", f"Run `make lock` for {requirement}"
        assert all(version in requirement.specifier for version in versions), (
            f"Run `make lock` for {requirement}"
        )
