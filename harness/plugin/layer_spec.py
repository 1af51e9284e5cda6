"""A registered layer with its settings, as `--layer NAME:key=value,...` gives it."""

import inspect
import sys
from collections.abc import Mapping
from dataclasses import dataclass, make_dataclass
from typing import Any

from harness.errors import UsageError, create_unknown_name_error
from harness.plugin.layer import Layer
from harness.plugin.settings import parse_settings, split_spec
from harness.records.labels import format_value

# Constructor parameters that the harness fills in. The others with a default are settings.
_POSITION_PARAMETERS = "index", "is_output"


@dataclass(frozen=True)
class LayerSpec:
    layer_class: type[Layer]
    # Only those that differ from their defaults.
    settings: dict[str, Any]

    @classmethod
    def parse(cls, text: str, layer_classes: Mapping[str, type[Layer]]) -> "LayerSpec":
        name, given = split_spec(text)
        if name not in layer_classes:
            raise create_unknown_name_error("layer", name, layer_classes)
        settings_class = get_settings_class(layer_classes[name])
        values = parse_settings(settings_class, given, f"{name}: ")
        changed = {k: v for k, v in sorted(values.items()) if v != getattr(settings_class, k)}
        return cls(layer_classes[name], changed)

    @property
    def label(self) -> str:
        pairs = ",".join(f"{key}={format_value(value)}" for key, value in self.settings.items())
        return f"{self.layer_class.name}:{pairs}" if pairs else self.layer_class.name

    def create_layer(self, in_width: int, out_width: int, index: int, is_output: bool) -> Layer:
        """`index` counts the model's aggregating layers from 0 at the input."""
        accepted = _get_parameters(self.layer_class)
        position = zip(_POSITION_PARAMETERS, (index, is_output), strict=True)
        arguments = self.settings | {key: value for key, value in position if key in accepted}
        try:
            layer = self.layer_class(in_width, out_width, **arguments)
        except ValueError as error:
            raise UsageError(f"{self.label}: {error}") from None
        layer.name = self.label
        return layer


def get_settings_class(layer_class: type[Layer]) -> type:
    """Return a dataclass with one field for each of the layer's settings."""
    entries = [
        (name, type(p.default) if p.annotation is p.empty else p.annotation, p.default)
        for name, p in list(_get_parameters(layer_class).items())[3:]  # After self and the widths.
        if p.default is not p.empty and name not in _POSITION_PARAMETERS
    ]
    return make_dataclass("Settings", entries, module=layer_class.__module__)


def _get_parameters(layer_class: type[Layer]) -> Mapping[str, inspect.Parameter]:
    if sys.version_info < (3, 14):
        return inspect.signature(layer_class.__init__).parameters
    from annotationlib import Format

    return inspect.signature(layer_class.__init__, annotation_format=Format.FORWARDREF).parameters
