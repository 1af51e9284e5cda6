"""A registry from the arguments of a Python call."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from harness.arguments import as_list
from harness.plugin.layer import Layer
from harness.plugin.registry import Registry

type Plugins = str | Path | type[Layer] | Iterable[str | Path | type[Layer]]


def create_registry(plugins: Plugins, *specs: object) -> Registry:
    """Load the files in `plugins`. A class there or in `specs` replaces an installed one."""
    items = as_list(plugins)
    registry = Registry(plugin for plugin in items if not isinstance(plugin, type))
    for plugin in (*specs, *items):
        if isinstance(plugin, type) and (name := getattr(plugin, "name", None)):
            classes: Any = registry.layers if issubclass(plugin, Layer) else registry.methods
            classes[name] = plugin
    return registry
