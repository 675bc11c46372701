"""Pluggable components, selected by a built-in name or by the import path `module:Class`."""

import inspect
import pkgutil
import re
from collections.abc import Callable, Collection, Generator, Mapping, Sequence, Set
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum
from os import PathLike, fspath
from typing import Any

from .errors import UserError, format_exception, suggest_closest_name
from .setting_names import format_setting

ComponentSpec = str | Mapping[str, Any] | type
"""A component's name, `{"name": ..., "args": {...}}`, or in Python the class itself."""

_IMPORT_PATH_PATTERN = re.compile(r"([\w.]+):[\w.]+")
_import_filter: ContextVar[Callable[[str], bool]] = ContextVar(
    "import_filter", default=lambda _: True
)


def to_primitives(value: Any) -> Any:
    """Convert `value` to types that a config or checkpoint stores, a class to `module:Class`."""
    if isinstance(value, type):
        return f"{value.__module__}:{value.__qualname__}"
    if isinstance(value, PathLike):
        return fspath(value)
    if hasattr(type(value), "tolist"):  # NumPy, pandas and PyTorch
        return to_primitives(value.tolist())
    if isinstance(value, Enum):
        return to_primitives(value.value)
    if isinstance(value, Mapping):
        return {key: to_primitives(item) for key, item in value.items()}
    if isinstance(value, Sequence | Set) and not isinstance(value, str | bytes):
        return [to_primitives(item) for item in value]
    return value


@dataclass(frozen=True)
class Component:
    """A class name and its user-supplied constructor arguments. Creating one imports nothing."""

    name: str
    args: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def from_spec(spec: ComponentSpec) -> Component:
        """Parse any form of `ComponentSpec`, and raise `UserError` for other values."""
        spec = to_primitives(spec)
        if isinstance(spec, str):
            return Component(spec)
        if isinstance(spec, dict) and spec.keys() - {"args"} == {"name"}:
            return Component(spec["name"], spec.get("args") or {})
        raise UserError(
            f"Invalid component of type {type(spec).__name__}. Expected a name, a class, or "
            "{'name': ..., 'args': {...}}."
        )

    def to_spec(self) -> str | dict[str, Any]:
        """Return the shortest equivalent spec, which is the stored form."""
        return {"name": self.name, "args": self.args} if self.args else self.name

    @property
    def module_name(self) -> str | None:
        """The module to import, or None if the name is not an import path."""
        match = _IMPORT_PATH_PATTERN.fullmatch(self.name)
        return match[1] if match else None


def is_module_in_packages(module: str, packages: Collection[str]) -> bool:
    """Return whether `module` is one of `packages` or a submodule of one."""
    return any(module == package or module.startswith(f"{package}.") for package in packages)


@contextmanager
def restrict_imports(is_allowed: Callable[[str], bool]) -> Generator[None]:
    """Restrict component imports within the block, for names that are read from a stored file.

    Args:
        is_allowed: Returns whether the module with the given name may be imported.
    """
    token = _import_filter.set(is_allowed)
    try:
        yield
    finally:
        _import_filter.reset(token)


def accepts_parameter(cls: type, parameter: str) -> bool:
    """Return whether the constructor of `cls` declares `parameter` by name."""
    return parameter in inspect.signature(cls).parameters


@dataclass(frozen=True)
class ComponentFactory[Base]:
    """A factory for one type of pluggable component.

    Args:
        key: The setting that selects the component, for error messages.
        base_class: The class that every component must subclass.
        builtin_classes: The classes that have a short name, by that name.
        reserved_arguments: Constructor arguments that have dedicated settings, and are therefore
            rejected in `args`.
    """

    key: str
    base_class: type[Base]
    builtin_classes: Mapping[str, type[Base]] = field(default_factory=dict)
    reserved_arguments: tuple[str, ...] = ()

    def resolve_class(self, spec: ComponentSpec) -> type[Base]:
        """Return the class that `spec` names. No other function imports a user's module.

        Raises:
            UserError: If the name is unknown, its import is disallowed or fails, or the result
                is not a subclass of `base_class`.
        """
        component = Component.from_spec(spec)
        setting = format_setting(self.key, component.name)
        base_name = f"{self.base_class.__name__} (in {self.base_class.__module__})"
        if component.name in self.builtin_classes:
            return self.builtin_classes[component.name]
        if component.module_name is None:
            hint = ""
            if self.builtin_classes:
                hint = f"{suggest_closest_name(component.name, self.builtin_classes)} "
            raise UserError(
                f"{setting}: unknown name. {hint}For a custom class, write module:Class, with "
                f"a subclass of {base_name} at the top level of its module.",
                key=self.key,
            )
        is_import_allowed = _import_filter.get()
        if not is_import_allowed(component.module_name):
            raise UserError(
                f"This model needs the class {component.name}, and importing it runs code. If you "
                f"trust it, add --allow-import {component.module_name} (run.allow_import in a "
                "config, allow_import in Python). A bundle needs no import."
            )
        try:
            resolved = pkgutil.resolve_name(component.name)
        except Exception as error:  # the user's module may raise anything
            raise UserError(
                f"{setting}: cannot be imported ({format_exception(error)}). Check the name. The "
                "module must be installed, or its directory must be on PYTHONPATH.",
                key=self.key,
            ) from error
        if not (isinstance(resolved, type) and issubclass(resolved, self.base_class)):
            raise UserError(
                f"{setting}: is not a subclass of {base_name}. Derive it from that class.",
                key=self.key,
            )
        return resolved

    def check_arguments(
        self, spec: ComponentSpec, *args: Any, **optional_kwargs: Any
    ) -> dict[str, Any]:
        """Check the arguments of `build_component` without building, and return the keywords."""
        component = Component.from_spec(spec)
        cls = self.resolve_class(spec)
        setting = format_setting(self.key, component.name)
        reserved = [name for name in self.reserved_arguments if name in component.args]
        if reserved:
            raise UserError(
                f"{setting}: {reserved[0]} has a dedicated setting. Move it out of args.",
                key=self.key,
            )
        kwargs = {
            name: value for name, value in optional_kwargs.items() if accepts_parameter(cls, name)
        }
        kwargs |= component.args
        signature = inspect.signature(cls)
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise UserError(
                f"{setting}: {error}. Correct its args; it takes "
                f"{', '.join(signature.parameters) or 'none'}.",
                key=self.key,
            ) from None
        return kwargs

    def build_component(self, spec: ComponentSpec, *args: Any, **optional_kwargs: Any) -> Base:
        """Instantiate the component that `spec` names.

        Args:
            spec: The component. Its `args` override `optional_kwargs`.
            *args: Positional arguments, which are always passed.
            **optional_kwargs: Keyword arguments, each passed only if the constructor declares it.

        Raises:
            UserError: If the class cannot be resolved, the arguments are reserved or do not
                match its signature, or its constructor raises.
        """
        kwargs = self.check_arguments(spec, *args, **optional_kwargs)
        cls = self.resolve_class(spec)
        setting = format_setting(self.key, Component.from_spec(spec).name)
        try:
            return cls(*args, **kwargs)
        except UserError:
            raise
        except Exception as error:  # the user's class may raise anything
            raise UserError(
                f"{setting}: cannot be built ({format_exception(error)}). Check its args.",
                key=self.key,
            ) from error
