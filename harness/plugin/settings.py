"""Typed dataclass fields as settings: their declaration, parsing and validation."""

import inspect
import math
import sys
import typing
from collections.abc import Iterable, Mapping
from dataclasses import Field, field, fields
from functools import cache
from numbers import Integral, Real
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, Literal, TypeAliasType, Union, get_args, get_origin, get_type_hints

from harness.errors import PluginError, UsageError, create_unknown_name_error

_BOOLEANS = {"true": True, "on": True, "yes": True, "1": True}
_BOOLEANS |= {"false": False, "off": False, "no": False, "0": False}
_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_MAX_INTEGER = 2**31 - 1


def setting[T](
    default: T,
    help: str,
    *,
    low: float | None = None,
    below: float | None = None,
    search: Iterable[Any] = (),
    spread: float | None = None,
) -> T:
    """A field with its line of help, its range (low <= value < below) and its search space.

    A default of None stands for a value that follows from the graph, or for "off".

    Args:
        search: The values that `tune` tries besides the default.
        spread: Instead, `tune` tries from 1 / spread to spread times the default on that graph.
    """
    space = {"search": tuple(search), "spread": spread}
    if spread is not None and (space["search"] or not spread > 1):
        raise PluginError("a setting takes either `search` or a `spread` above 1")
    return field(default=default, metadata={"help": help, "low": low, "below": below, **space})


def parse_settings(owner: type, given: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Typed and checked values for the fields of `owner`, from text or from Python values."""
    declared = {entry.name: entry for entry in fields(owner)}
    kinds = get_setting_types(owner)
    values = {}
    for key, value in given.items():
        name = key.replace("-", "_")
        if name not in declared:
            raise UsageError(f"{where}{create_unknown_name_error('setting', key, declared)}")
        try:
            values[name] = _convert(name, value, kinds[name], declared[name].metadata)
        except UsageError as error:
            raise UsageError(f"{where}{error}") from None
    return values


def split_spec(spec: str) -> tuple[str, dict[str, Any]]:
    """Split "name:key=value,..." into the name and the values as text."""
    name, _, text = map(str.strip, spec.partition(":"))
    values = {}
    for pair in filter(str.strip, text.split(",")):
        key, equals, value = map(str.strip, pair.partition("="))
        if not equals:
            raise UsageError(f"{name}: {pair!r} is not key=value; write a list as 15/10/5")
        if key in values:
            raise UsageError(f"{name}: {key} is set twice")
        values[key] = value
    return name, values


@cache
def get_setting_types(owner: type) -> dict[str, Any]:
    """Return each field's type, with aliases and forward references resolved."""
    return {entry.name: _resolve_field_type(owner, entry) for entry in fields(owner)}


def _resolve_field_type(owner: type, entry: Field) -> Any:
    # Only this annotation is evaluated: the class's others may exist for type checkers alone.
    definer = next(
        base
        for base in reversed(inspect.getmro(owner))
        if vars(base).get("__dataclass_fields__", {}).get(entry.name) is entry
    )
    module = sys.modules.get(definer.__module__)
    namespace = vars(typing) | (vars(module) if module else {}) | dict(vars(definer))
    namespace.pop(entry.name, None)
    holder = SimpleNamespace(__annotations__={entry.name: entry.type})
    try:
        return _expand_aliases(get_type_hints(holder, namespace)[entry.name])
    except NameError:  # The type itself was imported under TYPE_CHECKING.
        default = entry.default
        is_list = isinstance(default, tuple) and default
        return tuple[type(default[0]), ...] if is_list else type(default)  # type: ignore[index,misc]


def _expand_aliases(kind: Any) -> Any:
    if isinstance(kind, TypeAliasType):
        return _expand_aliases(kind.__value__)
    origin, arguments = get_origin(kind), tuple(map(_expand_aliases, get_args(kind)))
    if origin in (Union, UnionType):
        return Union[arguments]  # noqa: UP007
    return tuple[arguments] if origin is tuple else kind  # type: ignore[valid-type]


def get_settings(instance: Any, changed_only: bool = False) -> dict[str, Any]:
    """An instance's settings as JSON values."""
    return {
        entry.name: _to_json_value(getattr(instance, entry.name))
        for entry in fields(instance)
        if not changed_only or getattr(instance, entry.name) != entry.default
    }


def describe_type(kind: Any) -> str:
    """The values that a type admits, in words. Raises TypeError if it cannot be a setting."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType) and len(arguments) == 2 and NoneType in arguments:
        return describe_type(_remove_none(kind))
    if origin is Literal:
        return " | ".join(map(str, arguments))
    if origin is tuple and arguments[1:] == (...,):
        return f"{describe_type(arguments[0])}, or several joined by /"
    if kind not in _NAMES:
        raise TypeError(kind)
    return _NAMES[kind]


def _convert(name: str, value: Any, kind: Any, limits: Mapping[str, Any]) -> Any:
    origin = get_origin(kind)
    if origin in (Union, UnionType):
        if value is None or value == "auto":
            return None
        return _convert(name, value, _remove_none(kind), limits)
    if origin is Literal:
        choices = {str(choice): choice for choice in get_args(kind)}
        if str(value) not in choices:
            raise create_unknown_name_error(name, value, choices)
        return choices[str(value)]
    if origin is tuple:
        items = value.split("/") if isinstance(value, str) else value
        items = items if isinstance(items, list | tuple) else [items]
        return tuple(_convert(name, item, get_args(kind)[0], limits) for item in items)
    try:
        converted = _convert_scalar(value, kind)
    except (KeyError, ValueError):
        raise UsageError(f"{name} must be {_NAMES[kind]}, not {value!r}") from None
    low, below = limits.get("low"), limits.get("below")
    if kind is int and below is None:
        below = _MAX_INTEGER
    if low is not None and converted < low:
        raise UsageError(f"{name}={value} is impossible; the least is {low}")
    if below is not None and converted >= below:
        raise UsageError(f"{name}={value} is impossible; it must be below {below}")
    return converted


def _convert_scalar(value: Any, kind: type) -> Any:
    if kind is bool:
        return _BOOLEANS[str(value).lower()]
    accepted = {int: Integral, float: Real, str: str}[kind]
    if isinstance(value, bool) or not isinstance(value, str | accepted):
        raise ValueError(value)
    converted = kind(value)
    if kind is float and not math.isfinite(converted):
        raise ValueError(value)
    return converted


def _remove_none(kind: Any) -> Any:
    return next(argument for argument in get_args(kind) if argument is not NoneType)


def _to_json_value(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_to_json_value(item) for item in value]
    # `prepare` may fill a setting in with a NumPy or torch scalar.
    return value.item() if hasattr(value, "item") else value
