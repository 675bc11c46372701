"""Source hashes of custom classes, so that an edit invalidates the cached results."""

import ast
import importlib.util
import inspect
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType

from ...core.components import Component, ComponentFactory, is_module_in_packages
from ...core.files import hash_value

LIBRARIES = (
    "lapsight",
    "lightning",
    "segmentation_models_pytorch",
    "timm",
    "torch",
    "torchmetrics",
    "torchvision",
)
"""Packages that are not hashed. Their versions are recorded with each stage instead."""
_INSTALL_DIRECTORIES = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]


def _iter_imports(source: bytes, package: str | None) -> Iterator[str]:
    """Yield the name of every module that `source` may import, in any scope."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield module
            yield from (f"{module}.{alias.name}" for alias in node.names)


def _find_source_file(module_name: str) -> Path | None:
    """Find the file without importing it, so that a lazy import does not change the hash."""
    top_level_name, *submodule_parts = module_name.split(".")
    try:
        spec = importlib.util.find_spec(top_level_name)
    except ImportError, ValueError:
        return None
    if spec is None:
        return None
    candidates: list[Path] = []
    if submodule_parts:
        for directory in spec.submodule_search_locations or ():
            stem = Path(directory, *submodule_parts)
            candidates += [stem.with_suffix(".py"), stem / "__init__.py"]
    elif spec.origin:
        candidates.append(Path(spec.origin))
    return next((path for path in candidates if path.suffix == ".py" and path.is_file()), None)


def _hash_module_files(modules: Iterable[str], root_package: str) -> dict[str, str]:
    """Hash `modules` and their transitive imports, except installed ones outside `root_package`."""
    hashes: dict[str, str] = {}
    pending_modules = list(modules)
    while pending_modules:
        name = pending_modules.pop()
        if name in hashes or is_module_in_packages(name, LIBRARIES):
            continue
        file = _find_source_file(name)
        if file is None:
            continue
        is_installed = any(map(file.is_relative_to, _INSTALL_DIRECTORIES))
        if is_module_in_packages(name, [root_package]) or not is_installed:
            source = file.read_bytes()
            hashes[name] = hash_value(source)
            package = name if file.stem == "__init__" else name.rpartition(".")[0]
            pending_modules += _iter_imports(source, package)
    return hashes


def _serialize_loaded_code(value: object, visited_ids: set[int]) -> object:
    """Serialize the loaded bytecode and constants, which differ from a file edited after import.

    A notebook has no source file, so for `__main__` the referenced globals are included too.
    """
    if isinstance(value, int | float | str | None):
        return repr(value)
    if isinstance(value, tuple | list):
        return [_serialize_loaded_code(item, visited_ids) for item in value]
    if isinstance(value, CodeType):
        return [
            value.co_code.hex(),
            value.co_names,
            _serialize_loaded_code(value.co_consts, visited_ids),
        ]
    if id(value) in visited_ids or not (inspect.isfunction(value) or inspect.isclass(value)):
        return None
    if visited_ids and value.__module__ != "__main__" and inspect.isclass(value):
        return value.__qualname__
    visited_ids.add(id(value))
    if inspect.isfunction(value):
        names = value.__code__.co_names if value.__module__ == "__main__" else ()
        referenced_globals = [value.__globals__.get(name) for name in names]
        return _serialize_loaded_code(
            [value.__code__, value.__defaults__, referenced_globals], visited_ids
        )
    members = vars(value).items()
    attributes = [item for name, item in members if callable(item) or not name.startswith("__")]
    return _serialize_loaded_code([attributes, value.__bases__], visited_ids)


def hash_component_source(component: Component) -> str | None:
    """Import a custom class and hash its source. Return None for a built-in or library class."""
    if component.module_name is None or is_module_in_packages(component.module_name, LIBRARIES):
        return None
    cls = ComponentFactory("class", object).resolve_class(component.name)
    modules = {component.module_name, *(base.__module__ for base in cls.__mro__)} - {"__main__"}
    file_hashes = _hash_module_files(modules, component.module_name.split(".")[0])
    return hash_value([file_hashes, _serialize_loaded_code(cls, set())])
