"""Groups runs into sections of comparable rows."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter

from harness.errors import UsageError, create_unknown_name_error
from harness.records import Identity, Record
from harness.records.labels import BUDGET_OPTIONS, get_labels
from harness.records.supersession import configuration
from harness.report.matching import match_baseline_rows, match_exact_rows
from harness.report.paired import compute_mean
from harness.report.rows import Row

type Names = str | Iterable[str] | None

TARGET_MARGIN = 1.0
# The protocol options that tuning chooses for each row.
TUNED_OPTIONS = ("lr", "dropout", "input_dropout", "weight_decay")
# The protocol options that tables show as columns.
COLUMN_OPTIONS = ("layer", "world_size", *BUDGET_OPTIONS)


@dataclass(frozen=True)
class Section:
    """Rows that may be ranked together."""

    rows: list[Row]
    # What decides the scores: the results version and torch's release.
    software: tuple[str, str] = ("", "")
    # What also decides time and memory: the measurement version and the hardware. Blank if pooled.
    platform: tuple[str, str] = ("", "")
    target: float = math.nan
    # The label of the row that set the target. None if the user set it, or if no run finished.
    target_label: str | None = None

    @property
    def identity(self) -> Identity:
        """Any run's identity, for the fields that all share."""
        return self.rows[0].representative.identity

    @property
    def task(self) -> tuple[object, ...]:
        """The data set, split, inductive setting and metric."""
        return self.identity.section[:-1]

    @property
    def scope(self) -> tuple[object, ...]:
        """Sections with the same scope have comparable scores."""
        return self.task, self.software

    @property
    def has_unequal_tuning(self) -> bool:
        return len({row.tuning for row in self.rows if row.results}) > 1

    @property
    def is_synthetic(self) -> bool:
        return any(row.representative.synthetic for row in self.rows)

    @cached_property
    def mixed_options(self) -> list[str]:
        """The protocol options, other than COLUMN_OPTIONS, that the rows requested differently."""

        def count_requests(name: str) -> int:
            rows = (row for row in self.rows if not (row.tuning and name in TUNED_OPTIONS))
            return len({repr(row.representative.identity.protocol.get(name, ...)) for row in rows})

        names = set().union(*(row.representative.identity.protocol for row in self.rows))
        return [name for name in sorted(names - {*COLUMN_OPTIONS}) if count_requests(name) > 1]

    @cached_property
    def has_training_peak(self) -> bool:
        """False for records of formats 1 and 2, which have only the whole run's peak."""
        return any(row.get_values("train_host_mib") for row in self.rows)

    def get_memory_measurement(self, location: str) -> str:
        """The measurement of "host" or "device" memory by which the rows are ranked."""
        return f"{'train' if self.has_training_peak else 'peak'}_{location}_mib"

    def get_constant_scores(self, name: str) -> list[float]:
        """The constant predictor's "valid_score" or "test_score", once for each seed."""
        pairs = (pair for row in self.rows for pair in row.get_values(f"constant_{name}").items())
        return list(dict(pairs).values())

    def split_by_budget(self) -> list["Section"]:
        groups = group_by(self.rows, attrgetter("budget"))
        return [replace(self, rows=rows) for rows in groups.values()]


def group_by[T, K: Hashable](items: Iterable[T], get_key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return dict(groups)


def sort_rows(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=attrgetter("sort_key"))


def summarise_records(
    records: list[Record], target: float | None = None, baseline: str | None = None
) -> list[Section]:
    labels = zip(
        get_labels(records),
        get_labels(records, per_section=False),
        get_labels(records, ignore=COLUMN_OPTIONS),
        strict=True,
    )
    grouped: defaultdict[tuple, dict[object, Row]] = defaultdict(dict)
    for record, names in zip(records, labels, strict=True):
        rows = grouped[record.identity.section[:-1], *_describe_environment(record)]
        rows.setdefault(configuration(record.identity), Row([], *names)).records.append(record)
    sections = [Section(sort_rows(grouped[key].values()), *key[1:]) for key in sorted(grouped)]
    if baseline is not None:
        known = {n for each in sections for r in each.rows for n in (r.method, r.label)}
        _check_names("baseline", baseline, known)
    return [
        section
        for machines in group_by(sections, attrgetter("scope")).values()
        for section in _add_references(machines, target, baseline)
    ]


def pool_sections(sections: list[Section]) -> list[Section]:
    """Merges the sections of each scope. Only the result's scores are valid, not its costs."""
    return list(map(_merge_sections, group_by(sections, attrgetter("scope")).values()))


def select_rows(sections: list[Section], datasets: Names, methods: Names) -> list[Section]:
    """Filters after `summarise_records`, so that no target, label or difference changes."""
    datasets = _check_names("data set", datasets, {each.identity.dataset for each in sections})
    methods = _check_names("method", methods, {r.method for each in sections for r in each.rows})
    selected = [
        replace(section, rows=rows)
        for section in sections
        if section.identity.dataset in datasets
        and (rows := [row for row in section.rows if row.method in methods])
    ]
    if not selected:
        raise UsageError(
            f"no runs of {', '.join(sorted(methods))} on {', '.join(sorted(datasets))}"
        )
    return selected


def _check_names(kind: str, names: Names, known: set[str]) -> set[str]:
    selected = {names} if isinstance(names, str) else set(names or known)
    if missing := selected - known:
        raise create_unknown_name_error(kind, min(missing), known)
    return selected


def _describe_environment(record: Record) -> tuple[tuple[str, str], tuple[str, str]]:
    """`Section.software` and `Section.platform`."""
    # Formats 1 and 2 have neither version, so each release counts as a version of its own.
    results, measurement = f"gnn-harness {record.versions.get('gnn-harness', '')}", ""
    if record.results_version is not None:
        results = f"results version {record.results_version}"
        measurement = f"measurement version {record.measurement_version}"
    # The CPU and CUDA builds of one release differ only after the "+".
    torch = record.versions.get("torch", "").partition("+")[0]
    return (results, torch and f"torch {torch}"), (measurement, f"on {record.identity.hardware}")


def _add_references(
    machines: list[Section], target: float | None, baseline: str | None
) -> list[Section]:
    """Sets the target and each row's `exact` and `baseline`, from the scores of all machines."""
    pooled = _merge_sections(machines).rows
    exact = match_exact_rows(pooled)
    baselines = match_baseline_rows(pooled, baseline) if baseline else {}
    target, target_label = _derive_target(pooled) if target is None else (target, None)

    def link_row(row: Row) -> Row:
        return replace(row, exact=exact[row.label], baseline=baselines.get(row.label))

    return [
        replace(each, rows=list(map(link_row, each.rows)), target=target, target_label=target_label)
        for each in machines
    ]


def _derive_target(rows: list[Row]) -> tuple[float, str | None]:
    # Times are read from the curves, so the target is too. The final validation score may come
    # from more nodes, from the last checkpoint or from post-processing.
    def get_best_score(row: Row) -> float:
        curves = [list(filter(math.isfinite, r.curve.valid_score)) for r in row.results.values()]
        return compute_mean([max(scores) for scores in curves if scores])

    scores = [(get_best_score(row), row.label) for row in rows]
    scores = [pair for pair in scores if math.isfinite(pair[0])]
    score, label = max(scores, key=lambda pair: pair[0], default=(math.nan, None))
    return score - TARGET_MARGIN, label


def _merge_sections(sections: list[Section]) -> Section:
    rows = sections[0].rows
    if len(sections) > 1:
        groups = group_by((row for each in sections for row in each.rows), attrgetter("label"))
        rows = sort_rows(map(_merge_rows, groups.values()))
    return replace(sections[0], rows=rows, platform=("", ""))


def _merge_rows(rows: list[Row]) -> Row:
    """Keeps each seed's latest run, a finished one if possible, all from one version of code."""
    records = [run for row in rows for run in row.records]
    records.sort(key=lambda run: (run.status == "ok", run.current_since))
    digest = records[-1].identity.source_digest
    by_seed = {run.identity.seed: run for run in records if run.identity.source_digest == digest}
    return replace(rows[0], records=[by_seed[seed] for seed in sorted(by_seed)])
