"""Finding methods and layers: through entry points, and in files that the user names."""

import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from harness.errors import PluginError, UsageError, create_unknown_name_error
from harness.plugin.files import load_file
from harness.plugin.layer import Layer
from harness.plugin.layer_spec import get_settings_class
from harness.plugin.method import RESERVED_NAMES, TASKS, Method, get_hook, get_tasks, trains_network
from harness.plugin.settings import (
    describe_type,
    get_setting_types,
    get_settings,
    parse_settings,
    split_spec,
)
from harness.plugin.source import format_error

METHOD_ENTRY_POINTS, LAYER_ENTRY_POINTS = "gnn_harness.methods", "gnn_harness.layers"
ROLES = ("default", "baseline", "reference")

MethodSpec = str | Method | type[Method]


def register[T: type[Method] | type[Layer]](
    name: str, roles: Iterable[str] = (), tasks: Iterable[str] = TASKS
) -> Callable[[T], T]:
    """Name a method or a layer, and check that it follows the contract.

    A method's roles: "default" runs when no method is named, "baseline" leads the tables, and
    "reference" is the exact baseline of the sampling gap. `tasks` are those that it serves.
    """
    check_name(name)
    tasks = tuple(tasks)
    if problem := next(
        (create_unknown_name_error("task", task, TASKS) for task in tasks if task not in TASKS),
        None,
    ):
        raise PluginError(f"{name}: {problem}")

    def decorate(kind: Any) -> Any:
        is_layer = isinstance(kind, type) and issubclass(kind, Layer)
        problems = _find_layer_problems(kind) if is_layer else _find_method_problems(kind, roles)
        if problem := next(problems, None):
            raise PluginError(f"{name}: {problem}")
        kind.name, kind.roles, kind._tasks = name, tuple(roles), tasks
        # Plugins are found by scanning their module, where a loop would keep only its last class.
        if module := sys.modules.get(kind.__module__):
            vars(module)[f"_registered_{'layer' if is_layer else 'method'}_{name}"] = kind
        return kind

    return decorate


def check_name(name: object) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9][\w.+-]*", name)) or name == "all":
        raise PluginError(
            f"{name!r} cannot name a method or a layer: a name contains letters, digits, '-', '_', "
            "'.' and '+', and is not 'all'"
        )


class Registry:
    """The installed methods and layers, and those of the given plugin files.

    `methods` holds those that serve `task`, or with None those of every task.
    """

    def __init__(self, plugins: Iterable[str | Path] = (), task: str | None = "node") -> None:
        self.task = task
        self._all_methods: dict[str, type[Method]] = {}
        self.methods: dict[str, type[Method]] = {}
        self.layers: dict[str, type[Layer]] = {}
        for group in (LAYER_ENTRY_POINTS, METHOD_ENTRY_POINTS):
            for entry in sorted(entry_points(group=group)):
                try:
                    self.add_plugins(entry.load())
                except Exception as error:  # One broken package must not disable the others.
                    logging.getLogger("harness").warning(
                        "skipped plugin %s: %s", entry.value, error
                    )
        self.installed = set(self.methods)
        for path in dict.fromkeys(Path(plugin).resolve() for plugin in plugins):
            if not self.add_plugins(load_file(path)):
                raise PluginError(
                    f"{path} defines no method or layer; decorate one with @register(NAME)"
                )

    def select(self, specs: Iterable[MethodSpec] = ()) -> list[Method]:
        """Return methods from "name:key=value,..." texts, classes or instances.

        Without any, return the default methods and those of plugin files. "all" is every method.
        """
        selected: list[Method] = []
        for spec in specs:
            selected += map(self._create_method, self.methods if spec == "all" else [spec])
        return selected or [
            self._create_method(name)
            for name, kind in self.methods.items()
            if "default" in kind.roles or name not in self.installed
        ]

    def find_method(self, name: str) -> type[Method] | None:
        """Return the class with this name, whichever task it serves."""
        return self.methods.get(name) or self._all_methods.get(name)

    def add_plugins(self, source: Any) -> list[type]:
        """Add a registered class, or those that a module defines, and return them."""
        kinds = [source]
        if isinstance(source, ModuleType):
            registered = filter(_is_registered, vars(source).values())
            kinds = [kind for kind in registered if kind.__module__ == source.__name__]
        for kind in kinds:
            if not _is_registered(kind):
                raise PluginError(f"{kind!r} is not decorated with @register(NAME)")
            is_layer = issubclass(kind, Layer)
            classes: dict[str, Any] = self.layers if is_layer else self._all_methods
            if classes.setdefault(kind.name, kind) is not kind:
                noun = "layer" if is_layer else "method"
                raise PluginError(f"{kind.name}: another {noun} already has this name")
            if not is_layer and self.task in (None, *get_tasks(kind)):
                self.methods[kind.name] = kind
        return kinds

    def _create_method(self, spec: MethodSpec) -> Method:
        if isinstance(spec, str):
            name, given = split_spec(spec)
            if not (kind := self.find_method(name)):
                raise create_unknown_name_error("method", name, [*self.methods, "all"])
        else:
            kind = spec if isinstance(spec, type) else type(spec)
            if not (_is_registered(kind) and issubclass(kind, Method)):
                raise PluginError(f"{kind.__name__} is not a Method decorated with @register(NAME)")
            given = {} if kind is spec else get_settings(spec)
        if self.task not in (None, *get_tasks(kind)):
            raise UsageError(f"{kind.name} needs --task {' or '.join(get_tasks(kind))}")
        values = parse_settings(kind, given, f"{kind.name}: ")
        try:
            return kind(**values)
        except ValueError as error:
            raise UsageError(f"{kind.name}: {error}") from None
        except Exception as error:
            raise PluginError(f"{kind.name}: {format_error(error, ())}") from error


@cache
def get_installed_layers() -> dict[str, type[Layer]]:
    return Registry().layers


def _is_registered(value: object) -> bool:
    is_plugin = isinstance(value, type) and issubclass(value, Method | Layer)
    return is_plugin and {"name", "roles"} <= vars(value).keys() and value is not Method


def _find_method_problems(kind: Any, roles: Iterable[str]) -> Iterator[str]:
    if not (isinstance(kind, type) and issubclass(kind, Method)):
        yield "a method must subclass harness.Method, and a layer harness.Layer"
    if not is_dataclass(kind) or "__dataclass_fields__" not in vars(kind):
        yield "a method must be a dataclass: put @dataclass below @register"
    if kind.claim is Method.claim:
        yield "a method must define `claim`"
    if not (trains_network(kind) or get_hook(kind, "predict_targets")):
        yield "a method must define `batches` or `sample_batch`, or else `predict_targets`"
    yield from (
        str(create_unknown_name_error("role", role, ROLES)) for role in roles if role not in ROLES
    )
    for entry in fields(kind):
        if entry.name in RESERVED_NAMES:
            yield f"`{entry.name}` belongs to Method and cannot be a setting; drop its annotation"
    yield from _find_setting_problems(kind)


def _find_layer_problems(kind: type[Layer]) -> Iterator[str]:
    if kind.forward is Layer.forward:
        yield "a layer must define `forward`"
    yield from _find_setting_problems(get_settings_class(kind))


def _find_setting_problems(owner: Any) -> Iterator[str]:
    for entry in fields(owner):
        if entry.default is MISSING:
            yield f"the setting `{entry.name}` needs a default"
        try:
            describe_type(get_setting_types(owner)[entry.name])
        except TypeError:
            yield (
                f"the setting `{entry.name}` must be an int, float, bool, str or Literal, "
                "a tuple[..., ...] of these, or one of these | None"
            )
