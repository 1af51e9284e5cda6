"""Expanding an experiment: groups of runs that inherit from the top level, each with a grid."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from functools import cache
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from harness.arguments import as_list
from harness.data import check_source, find_catalogue_name, load_dataset, store_dataset
from harness.errors import UsageError, create_unknown_name_error
from harness.plugin.method import TASKS, Method
from harness.plugin.registry import Registry
from harness.plugin.settings import get_settings, parse_settings
from harness.sweep.experiment_file import GROUP_KEYS, TOP_KEYS, prefix_errors, validate_table
from harness.sweep.fingerprint import create_capture_cache
from harness.sweep.grid import MAX_RUNS, GridPoint, MethodChoice, parse_seeds
from harness.training.protocol import Protocol

MAX_GRID_POINTS = 10_000

_OVERRIDABLE_AFTER_TUNING = ("datasets", "methods", "plugins", "seeds", "placement", "memory_limit")
_TASK_KEYS = ("task", "link_split", "split", "split_seed", "inductive", "metric", "tuning", "name")

type Table = Mapping[str, Any]


def expand_experiment(
    experiment: Table,
    file: str | Path | None = None,
    options: Table | None = None,
    layer_classes: Sequence[type] = (),
) -> list[GridPoint]:
    """The points of a parsed experiment, in the order written.

    Args:
        file: Where it was read from: messages name it, and paths are relative to it.
        options: What was given beside the file, under the same keys. Its `datasets` and
            `methods` filter the file's, and the rest replace the file's values.
        layer_classes: Layers that the caller's script defines, which the runs may name.
    """
    directory, file_prefix = Path(file or "").parent, f"{file}: " if file else ""
    options = options or {}
    for key, values in options.get("protocol", {}).items():
        for value in as_list(values):
            parse_settings(Protocol, {key: value}, "")
    with prefix_errors(file_prefix):
        validate_table(experiment, TOP_KEYS)
    methods = options.get("methods", ())
    classes = [type(m) if isinstance(m, Method) else m for m in methods if not isinstance(m, str)]
    load_registry, capture_code = cache(Registry), create_capture_cache()
    points: list[GridPoint] = []
    run_count = 0
    for index, table in enumerate(experiment.get("runs", [{}])):
        title = repr(table["name"]) if "name" in table else index + 1
        prefix = f"{file_prefix}[[runs]] {title}: " if "runs" in experiment else file_prefix
        with prefix_errors(prefix):
            validate_table(table, GROUP_KEYS)
            group = _apply_options(_inherit_values(experiment, table, directory), options)
            if (task := group.get("task", "node")) not in TASKS:
                raise create_unknown_name_error("task", task, TASKS)
            registry = load_registry(tuple(group["plugins"]), task)
            if classes:  # The file may name a method that the caller's script defines.
                registry.methods |= {m.name: type(m) for m in registry.select(classes)}
            for layer_class in layer_classes:
                registry.add_plugins(layer_class)
            base = _create_base_point(group, registry, prefix, capture_code)
            axes = [*group["protocol"].values(), *group["settings"].values()]
            point_count = prod(len(as_list(axis)) for axis in axes)
            run_count += point_count * len(base.datasets) * len(base.choices) * len(base.seeds)
            _check_limit("grid points", len(points) + point_count, MAX_GRID_POINTS)
            _check_limit("runs", run_count, MAX_RUNS)
            group_points = list(_expand_group(group, base))
            _check_settings_used(table.get("settings", {}), group_points)
        points += group_points
    with prefix_errors(file_prefix):
        _check_settings_used(experiment.get("settings", {}), points)
        if not experiment:
            return points
        return _filter_datasets(_filter_methods(points, methods), options.get("datasets", ()))


def split_layers(layers: Any) -> tuple[list[Any], list[type]]:
    """From one or a list of layer names and classes: every layer's name, and the classes."""
    classes = [layer for layer in as_list(layers) if isinstance(layer, type)]
    names = [getattr(layer, "name", layer) for layer in as_list(layers)]
    return names, classes


def get_dataset_address(source: Any) -> str | Path:
    """The name or the directory by which a file refers to a data set. One in memory is cached."""
    if name := find_catalogue_name(source):
        return name
    check_source(source)
    if not isinstance(source, str | Path):
        return store_dataset(load_dataset(source))
    directory = Path(source).expanduser()
    return directory.resolve() if directory.is_dir() else str(source).lower()


def _inherit_values(top: Table, table: Table, directory: Path) -> dict[str, Any]:
    group = {**top, **table}
    for part in ("protocol", "settings"):
        entries = [*top.get(part, {}).items(), *table.get(part, {}).items()]
        group[part] = {key.replace("-", "_"): value for key, value in entries}
    plugins, datasets, group["methods"] = (
        as_list(group.get(key, [])) for key in ("plugins", "datasets", "methods")
    )
    group["plugins"] = [directory / Path(file).expanduser() for file in plugins]
    group["datasets"] = [_resolve_dataset_name(name, directory) for name in datasets]
    if "link_split" in group:
        group["link_split"] = directory / Path(group["link_split"]).expanduser()
    return group


def _resolve_dataset_name(name: str, directory: Path) -> str | Path:
    """A path relative to the file, unless `name` is a data set's name or looks like a typo."""
    path = directory / Path(name).expanduser()
    is_path = path.exists() or "/" in name or Path(name).exists()
    return path if is_path and not find_catalogue_name(name) else name


def _apply_options(group: Table, options: Table) -> dict[str, Any]:
    """An option replaces the group's value, and plugins add to the group's own.

    Data sets and methods only fill in where the group names none. Elsewhere they are filters.
    """
    protocol = options.get("protocol", {})
    merged = {**group, **options, "protocol": group["protocol"] | protocol}
    merged["plugins"] = [*group["plugins"], *map(Path, options.get("plugins", ()))]
    for key in ("datasets", "methods"):
        merged[key] = group[key] or options.get(key, [])
    if group["methods"] and any(map(_get_fixed_settings, options.get("methods", ()))):
        raise UsageError("a method beside the file only picks among its runs, so give no settings")
    changes = sorted({*options, *protocol} - {"protocol", *_OVERRIDABLE_AFTER_TUNING})
    if group.get("tuning") and changes:
        # Another split would even test on nodes that the search has seen.
        raise UsageError(f"these runs were tuned without that {changes[0]}; give it to tune")
    return merged


def _get_fixed_settings(method: Any) -> frozenset[str]:
    """The settings that a "name:key=value,..." text or a method instance gives a value."""
    if isinstance(method, str):
        pairs = filter(str.strip, method.partition(":")[2].split(","))
        return frozenset(pair.partition("=")[0].strip().replace("-", "_") for pair in pairs)
    return frozenset(() if isinstance(method, type) else get_settings(method, changed_only=True))


def _create_base_point(
    group: Table, registry: Registry, error_prefix: str, capture_code: Callable[..., Any]
) -> GridPoint:
    """What all points of the group share."""
    choices = [
        MethodChoice(method, _get_fixed_settings(given))
        for given in group["methods"]
        for method in registry.select([given])
    ]
    return GridPoint(
        datasets=group["datasets"] or ["demo"],
        choices=choices or [MethodChoice(method) for method in registry.select()],
        seeds=parse_seeds(group.get("seeds", 3)),
        protocol={},
        plugins=group["plugins"],
        layer_classes=registry.layers,
        error_prefix=error_prefix,
        capture_code=capture_code,
        **{key: group[key] for key in _TASK_KEYS if key in group},
    )


def _expand_group(group: Table, base: GridPoint) -> Iterator[GridPoint]:
    grids = _expand_grid(group["protocol"]), _expand_grid(group["settings"])
    for protocol, settings in product(*grids):
        has_layer = parse_settings(Protocol, protocol, "[protocol] ").get("layer")
        choices = [_apply_settings(choice, settings) for choice in base.choices]
        point = replace(base, protocol=protocol, settings=settings, choices=choices)
        yield point
        if not group["methods"] and not has_layer:
            yield from _create_baseline_points(point)


def _create_baseline_points(point: GridPoint) -> Iterator[GridPoint]:
    """The reference method with each further layer that the point's methods use."""
    layers = dict.fromkeys(choice.method.paper_layer for choice in point.choices)
    references = [choice for choice in point.choices if "reference" in choice.method.roles]
    for layer in layers:
        if references and all(choice.method.paper_layer != layer for choice in references):
            yield replace(point, protocol=point.protocol | {"layer": layer}, choices=references[:1])


def _expand_grid(table: Table) -> list[dict[str, Any]]:
    axes = map(as_list, table.values())
    return [dict(zip(table, values, strict=True)) for values in product(*axes)]


def _apply_settings(choice: MethodChoice, settings: Table) -> MethodChoice:
    """A method takes the settings that it has, unless its own "name:key=value" gives them."""
    method: Any = choice.method
    open_names = _get_field_names(method) - choice.fixed_settings
    values = {name: value for name, value in settings.items() if name in open_names}
    if not values:
        return choice
    try:
        method = replace(method, **parse_settings(type(method), values, ""))
    except ValueError as error:
        raise UsageError(f"[settings] {method.name}: {error}") from None
    return MethodChoice(method, choice.fixed_settings.union(values))


def _filter_methods(points: list[GridPoint], methods: Sequence[Any]) -> list[GridPoint]:
    names = [m.partition(":")[0].strip() if isinstance(m, str) else m.name for m in methods]
    if not names or "all" in names:
        return points
    _check_present("method", names, (c.method.name for point in points for c in point.choices))
    return [
        replace(point, choices=choices)
        for point in points
        if (choices := [choice for choice in point.choices if choice.method.name in names])
    ]


def _filter_datasets(points: list[GridPoint], datasets: Sequence[Any]) -> list[GridPoint]:
    if not (addresses := list(map(get_dataset_address, datasets))):
        return points
    present = (get_dataset_address(source) for point in points for source in point.datasets)
    _check_present("data set", addresses, present)
    return [
        replace(point, datasets=sources)
        for point in points
        if (sources := [s for s in point.datasets if get_dataset_address(s) in addresses])
    ]


def _check_present(kind: str, requested: Iterable[Any], present: Iterable[Any]) -> None:
    names = list(dict.fromkeys(map(str, present)))
    for name in map(str, requested):
        if name not in names:
            raise UsageError(f"no run has the {kind} {name}; pick from {', '.join(names)}")


def _check_limit(unit: str, count: int, limit: int) -> None:
    if not 0 < count <= limit:
        amount = f"{count:,}" if count < 10**18 else "over 10^18"
        raise UsageError(f"this asks for {amount} {unit}; one command takes 1 to {limit:,}")


def _check_settings_used(settings: Table, points: list[GridPoint]) -> None:
    classes = {type(choice.method) for point in points for choice in point.choices}
    known = {name for cls in classes for name in _get_field_names(cls)}
    for key in settings:
        if (name := key.replace("-", "_")) not in known:
            if name in TOP_KEYS:
                raise UsageError(f"{key} is under [settings]; move it above that line")
            if name in _get_field_names(Protocol):
                raise UsageError(f"{key} is under [settings], and belongs under [protocol]")
            raise UsageError(f"[settings] {create_unknown_name_error('setting', key, known)}")


def _get_field_names(dataclass: Any) -> set[str]:
    return {field.name for field in fields(dataclass)}
