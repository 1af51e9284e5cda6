"""Row labels: the method, and the settings that distinguish the row from the method's others."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from harness.records.record import Identity, Record

# The protocol options that calibrate every sampler to the same work.
BUDGET_OPTIONS = ("nodes_per_step", "edges_per_step")
# A label names these only if the row requested them.
_OPTIONAL_NAMES = ("layer", "world_size", "cache_fraction", "rank_partitioner", *BUDGET_OPTIONS)

# A part of the record ("settings" or "protocol") and a name in it.
type Key = tuple[str, str]

_TUNING_KEY: Key = ("", "budget")


class _RowKey(NamedTuple):
    # `Identity.section` without the hardware.
    task: object
    method: str
    request: frozenset[tuple[Key, str]]


def format_value(value: object) -> str:
    """A setting's value as it is typed on the command line."""
    if isinstance(value, list | tuple):
        return "/".join(map(format_value, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def get_labels(
    records: Sequence[Record], *, per_section: bool = True, ignore: Collection[str] = ()
) -> list[str]:
    """One label per record.

    With `per_section=False`, a variant has the same label on all data sets. Rows that differ only
    in the settings named in `ignore` share a label.
    """
    keys = [_get_row_key(record.identity) for record in records]
    tunings: dict[_RowKey, str] = {}
    for key, record in zip(keys, records, strict=True):
        if record.tuning:
            tunings[key] = max(tunings.get(key, ""), record.tuning)
    untuned: defaultdict[_RowKey, list[Record]] = defaultdict(list)
    short_keys = [_get_row_key(record.identity, ignore) for record in records] if ignore else keys
    for key, short_key, record in zip(keys, short_keys, records, strict=True):
        if key not in tunings:
            untuned[short_key].append(record)
    labels = _label_untuned(untuned, per_section)
    tuned_labels = _label_tuned(tunings, ignore, marked=bool(untuned))
    return [tuned_labels.get(key) or labels[x] for key, x in zip(keys, short_keys, strict=True)]


def _get_row_key(identity: Identity, ignore: Collection[str] = ()) -> _RowKey:
    request = frozenset(
        ((part, name), format_value(value))
        for part in ("settings", "protocol")
        for name, value in getattr(identity, part).items()
        if name not in ignore
    )
    return _RowKey(identity.section[:-1], identity.method, request)


def _label_untuned(rows: dict[_RowKey, list[Record]], per_section: bool) -> dict[_RowKey, str]:
    varied = _find_varied_keys(rows)
    variants = {}
    members: defaultdict[tuple[object, str, object], list[Record]] = defaultdict(list)
    for row, runs in rows.items():
        values = tuple(map(dict(row.request).get, varied[row.method]))
        variants[row] = (row.task if per_section else None, row.method, values)
        members[variants[row]] += runs
    labels = {variant: _build_label(runs, varied[variant[1]]) for variant, runs in members.items()}
    # One row may request the value that another has by default.
    counts = Counter((variant[0], label) for variant, label in labels.items())
    for variant, label in labels.items():
        if counts[variant[0], label] > 1:
            labels[variant] = _build_label(members[variant], varied[variant[1]], " by default")
    return {row: labels[variant] for row, variant in variants.items()}


def _find_varied_keys(rows: Iterable[_RowKey]) -> dict[str, list[Key]]:
    """For each method, the keys that differ between two of its rows on any one task."""
    groups = defaultdict(list)
    for task, method, request in rows:
        groups[task, method].append(request)
    varied: defaultdict[str, set[Key]] = defaultdict(set)
    for (_, method), requests in groups.items():
        differing = frozenset.union(*requests) - frozenset.intersection(*requests)
        varied[method] |= dict(differing).keys()
    return {
        method: sorted(keys, key=lambda key: (key[0] == "protocol", key[1]))
        for method, keys in varied.items()
    }


def _build_label(runs: list[Record], keys: list[Key], default_suffix: str = "") -> str:
    request = dict(_get_row_key(runs[0].identity).request)
    details = []
    for part, name in keys:
        if (part, name) in request:
            details.append(f"{name}={request[part, name]}")
        elif not (part == "protocol" and name in _OPTIONAL_NAMES):
            resolved = (getattr(run, part) for run in runs)
            values = {format_value(each[name]) for each in resolved if name in each}
            value = values.pop() + default_suffix if len(values) == 1 else "default"
            details.append(f"{name}={value}")
    return _join_label(runs[0].identity.method, details)


def _label_tuned(
    tunings: dict[_RowKey, str], ignore: Collection[str], marked: bool
) -> dict[_RowKey, str]:
    """A search gives each row its own values, so a label has only enough to be unique."""
    groups: defaultdict[object, dict[_RowKey, dict[Key, str]]] = defaultdict(dict)
    for row, tuning in tunings.items():
        groups[row.task, row.method][row] = dict(row.request) | {_TUNING_KEY: tuning}
    labels = {}
    for requests in groups.values():
        keys = _find_distinguishing_keys(list(requests.values()))
        keys = [key for key in keys if key[1] not in ignore]
        for row, request in requests.items():
            details = [f"{key[1]}={request.get(key, 'default')}" for key in keys]
            labels[row] = _join_label(row.method, ["tuned"] * marked + details)
    return labels


def _find_distinguishing_keys(requests: list[dict[Key, str]]) -> list[Key]:
    def count_distinct(keys: list[Key]) -> int:
        return len({tuple(map(request.get, keys)) for request in requests})

    def get_priority(key: Key) -> tuple[bool, bool, bool, bool, Key]:
        """The keys that a search probably chose come last."""
        numbers = [re.match(r"\d+(\.|e-)?", request.get(key, "")) for request in requests]
        is_fraction = any(number and number[1] for number in numbers)
        return key != _TUNING_KEY, key[1] not in _OPTIONAL_NAMES, is_fraction, any(numbers), key

    selected: list[Key] = []
    for key in sorted(set().union(*requests), key=get_priority):
        if count_distinct([*selected, key]) > count_distinct(selected):
            selected.append(key)
    return selected


def _join_label(method: str, details: list[str]) -> str:
    return method + (f" ({', '.join(details)})" if details else "")
