"""Listing the methods and the data sets."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.data import list_catalogue
from harness.nn.binding import configure_method
from harness.plugin.layer_spec import get_settings_class
from harness.plugin.method import get_tasks
from harness.plugin.registry import Registry
from harness.plugin.settings import describe_type, get_setting_types, get_settings
from harness.records.labels import format_value
from harness.training.protocol import Protocol

if TYPE_CHECKING:
    from pandas import DataFrame


def list_methods(plugins: Iterable[str | Path] = ()) -> "DataFrame":
    """One row a method: its claim, roles, summary, settings and tasks."""
    from pandas import DataFrame

    return DataFrame(describe_methods(plugins))


def list_datasets() -> "DataFrame":
    from pandas import DataFrame

    return DataFrame(list_catalogue().items(), columns=["dataset", "description"])


def describe_methods(plugins: Iterable[str | Path] = ()) -> list[dict[str, Any]]:
    described = []
    registry = Registry(plugins, task=None)
    for name, cls in sorted(registry.methods.items()):
        method = configure_method(cls(), Protocol(), registry.layers)
        described.append(
            {
                "method": name,
                "claim": method.claim,
                "roles": list(cls.roles),
                "summary": _get_summary(cls),
                "settings": _describe_settings(method),
                "tasks": list(get_tasks(cls)),
            }
        )
    return described


def describe_layers(plugins: Iterable[str | Path] = ()) -> list[dict[str, Any]]:
    return [
        {
            "layer": name,
            "summary": _get_summary(cls),
            "settings": _describe_settings(get_settings_class(cls)()),
        }
        for name, cls in sorted(Registry(plugins).layers.items())
    ]


def _get_summary(cls: type) -> str:
    return inspect.cleandoc(cls.__doc__ or "").partition("\n")[0]


def _describe_settings(instance: Any) -> dict[str, dict[str, Any]]:
    types, defaults = get_setting_types(type(instance)), get_settings(instance)  # type: ignore[arg-type]
    return {
        entry.name: {
            "default": defaults[entry.name],
            "values": describe_type(types[entry.name]),
            "help": entry.metadata.get("help", ""),
            "search": _describe_search(entry.metadata),
        }
        for entry in fields(instance)
    }


def _describe_search(declared: Mapping[str, Any]) -> str:
    if spread := declared.get("spread"):
        return f"1/{spread:g} to {spread:g} times the default"
    return ", ".join(map(format_value, declared.get("search", ())))
