"""The notes under a table, which state how its numbers were obtained."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from operator import attrgetter
from textwrap import shorten

from harness.records.labels import format_value
from harness.report.columns import COLUMNS, CONSTANT_MARK, CONTENTION_MARK, UNCONVERGED_MARK
from harness.report.rows import Row
from harness.report.summary import (
    COLUMN_OPTIONS,
    TARGET_MARGIN,
    TUNED_OPTIONS,
    Section,
    group_by,
)
from harness.report.titles import get_dataset_name

_MAX_LISTED_NAMES = 12
# Calibration promises this relative error, but cannot foresee how an adaptive sampler drifts.
_BUDGET_TOLERANCE = 0.03
# By protocol option and value.
_LINK_NOTES = {
    ("target_edges", "separate"): "Trained on a fixed part of the training edges, which passes no "
    "messages in training",
    ("target_edges", "keep"): "Trained with each batch's target edges left in its message passing",
    ("negatives", "batch"): "Training negatives come from the method's own batch, not from the "
    "whole graph",
}


def list_section_notes(section: Section, columns: Container[str]) -> list[str]:
    """`columns` are the keys of COLUMNS that the table shows."""
    notes = [
        *_describe_target(section),
        *_describe_comparisons(section, columns),
        *list_score_notes(section.rows),
        *_describe_link_training(section.rows),
        _describe_missed_budgets(section.rows),
        _describe_contention(section.rows),
        describe_missing_fields(section),
        *_describe_protocol(section),
        describe_tuning(section),
        *map(_describe_settings, section.rows),
        *_describe_failures(section.rows),
        f"Hardware: {section.identity.hardware}.",
        f"Software: {', '.join(filter(None, [*section.software, section.platform[0]]))}.",
    ]
    return list(filter(None, notes))


def list_score_notes(rows: list[Row]) -> list[str]:
    """Explains the marks and the `n/a` cells of a column of scores."""
    inapplicable = [row for row in rows if row.representative.status == "n/a"]
    reasons = group_by(inapplicable, lambda row: _shorten_message(row.representative.message))
    notes = [
        format_list(
            f"{UNCONVERGED_MARK} A limit stopped the run before it converged",
            _list_seed_counts(rows, attrgetter("unconverged_count")),
        ),
        format_list(
            f"{CONSTANT_MARK} No better than the constant predictor on validation",
            (row.label for row in rows if row.beats_constant is False),
        ),
        *(
            f"n/a for {', '.join(map(_name_pair, group))}: {reason}."
            for reason, group in reasons.items()
        ),
    ]
    return list(filter(None, notes))


def list_overview_notes(sections: list[Section], pooled: list[Section]) -> list[str]:
    machine_counts = Counter(section.scope for section in sections)
    predicates: dict[str, Callable[[Section], object]] = {
        "Mixed protocols": attrgetter("mixed_options"),
        "Unequal tuning": attrgetter("has_unequal_tuning"),
        "Scores from unlike machines are pooled, each seed once,": lambda section: (
            machine_counts[section.scope] > 1
        ),
    }
    rows = [row for section in pooled for row in section.rows]
    notes = ["Mean ± standard deviation over seeds. Each data set's table gives its protocol."]
    if any(row.unconverged_count for row in rows):
        notes.append(f"{UNCONVERGED_MARK} A limit stopped the run before it converged.")
    if any(row.beats_constant is False for row in rows):
        notes.append(f"{CONSTANT_MARK} No better than the constant predictor on validation.")
    for remark, applies in predicates.items():
        if names := dict.fromkeys(map(get_dataset_name, filter(applies, pooled))):
            notes.append(f"{remark} on {', '.join(names)}.")
    if len({row.tuning for row in rows}) == 1:
        notes.append(describe_tuning(pooled[0]))
    return notes


def describe_tuning(section: Section) -> str:
    rows = [row for row in section.rows if row.results] or section.rows
    if section.has_unequal_tuning:
        parts = (
            f"{tuning or 'none'} for {', '.join(row.label for row in group)}"
            for tuning, group in group_by(rows, attrgetter("tuning")).items()
        )
        return f"Unequal tuning: {'; '.join(parts)}."
    tuning = rows[0].tuning
    return f"Tuning: {tuning} for each row, on validation scores." if tuning else "Tuning: none."


def describe_missing_fields(section: Section) -> str:
    """The limits of records of formats 1 and 2."""
    results = [result for row in section.rows for result in row.results.values()]
    if not results or section.has_training_peak:
        return ""
    return (
        "These records have no training peak, so memory is the whole run's peak, evaluation "
        "included. They were validated only between epochs, and record no constant predictor, "
        "convergence or CPU contention."
    )


def format_list(prefix: str, names: Iterable[str], separator: str = ": ") -> str:
    """A sentence that lists `names`, or "" if there are none."""
    items = list(names)
    more = f" and {len(items) - _MAX_LISTED_NAMES} more" * (len(items) > _MAX_LISTED_NAMES)
    return f"{prefix}{separator}{', '.join(items[:_MAX_LISTED_NAMES])}{more}." if items else ""


def _name_pair(row: Row) -> str:
    return row.label if "layer=" in row.label or not row.layer else f"{row.label} with {row.layer}"


def _list_seed_counts(rows: list[Row], get_count: Callable[[Row], int]) -> Iterator[str]:
    for row in filter(get_count, rows):
        count, total = get_count(row), len(row.results)
        yield row.label + f" on {count} of {total} seeds" * (count < total)


def _describe_contention(rows: list[Row]) -> str:
    prefix = f"{CONTENTION_MARK} Other processes delayed"
    note = format_list(prefix, _list_seed_counts(rows, attrgetter("contention_count")), " ")
    return note and (
        f"{note} Times come from a row's undelayed seeds; with none they are not ranked. "
        "run --retry repeats delayed runs."
    )


def _describe_link_training(rows: list[Row]) -> Iterator[str]:
    for (name, value), text in _LINK_NOTES.items():
        labels = (row.label for row in rows if row.representative.protocol.get(name) == value)
        yield format_list(text, labels)


def _describe_missed_budgets(rows: list[Row]) -> str:
    missed = (
        f"{row.label} at {row.get_mean(option):,.0f}"
        for row in rows
        for option, budget in row.budget
        if abs(row.get_mean(option) - budget) > _BUDGET_TOLERANCE * budget
    )
    return format_list(f"Work more than {_BUDGET_TOLERANCE:.0%} from the budget", missed)


def _describe_target(section: Section) -> Iterator[str]:
    origin = "as requested"
    if section.target_label:
        origin = f"{TARGET_MARGIN:g} point under the mean best of {section.target_label}"
    if not math.isnan(section.target):
        yield f"Target: validation {section.identity.metric} {section.target:.2f}%, {origin}."


def _describe_comparisons(section: Section, columns: Container[str]) -> Iterator[str]:
    for name in ("sampling_gap", "test_difference", "empty_row_share"):
        if name in columns:
            spec = COLUMNS[name]
            yield f"{spec.heading}: {spec.description[0].lower()}{spec.description[1:]}"
    if "test_difference" in columns:
        labels = (row.baseline.label for row in section.rows if row.baseline)
        yield format_list("Baseline", dict.fromkeys(labels))


def _describe_protocol(section: Section) -> Iterator[str]:
    """The values that most methods used, then the rows that used others."""
    protocols = {
        row.label: {
            name: format_value(value)
            for name, value in row.representative.protocol.items()
            if name not in (*COLUMN_OPTIONS, "placement", *_get_tuned_options(row))
        }
        for row in section.rows
    }
    # A value counts once per method, however many rows the method has.
    uses = dict.fromkeys(
        (r.method, pair) for r in section.rows for pair in protocols[r.label].items()
    )
    counts = Counter(pair for _, pair in uses)
    common: dict[str, str] = {}
    for (name, value), _ in counts.most_common():
        common.setdefault(name, value)
    if stated := {name: common[name] for name, _ in counts if common[name] != format_value(None)}:
        yield f"Protocol: {_format_assignments(stated)}."
    if section.mixed_options:
        differing = ", ".join(section.mixed_options)
        yield f"Mixed protocols: the rows did not all request the same {differing}."

    def format_overrides(label: str) -> str:
        """What the label does not already say."""
        overrides = (f"{n}={value}" for n, value in protocols[label].items() if value != common[n])
        return ", ".join(each for each in overrides if not _contains_assignment(label, each))

    prefix = "Protocol of" if section.mixed_options else "Own defaults of"
    names: defaultdict[str, list[str]] = defaultdict(list)
    # A method is named once if its overrides are the same for all of its layers and budgets.
    for short_label, rows in group_by(section.rows, attrgetter("short_label")).items():
        variants = group_by((row.label for row in rows), format_overrides)
        for overrides, labels in variants.items():
            names[overrides] += labels if len(variants) > 1 or len(rows) == 1 else [short_label]
    for overrides in filter(None, names):
        yield f"{prefix} {', '.join(names[overrides])}: {overrides}."


def _describe_settings(row: Row) -> str:
    """The requested settings, unless the label contains them all."""
    settings = row.representative.identity.settings
    if row.tuning and (tuned := settings | _get_tuned_options(row)):
        rounded = {name: f"{v:.3g}" if isinstance(v, float) else v for name, v in tuned.items()}
        return f"Tuned settings of {row.label}: {_format_assignments(rounded)}."
    assignments = (_format_assignments({name: value}) for name, value in settings.items())
    if all(_contains_assignment(row.label, each) for each in assignments):
        return ""
    return f"Settings of {row.label}: {_format_assignments(settings)}."


def _get_tuned_options(row: Row) -> dict[str, object]:
    protocol = row.representative.protocol if row.tuning else {}
    return {name: protocol[name] for name in TUNED_OPTIONS if name in protocol}


def _describe_failures(rows: list[Row]) -> Iterator[str]:
    """One message for each status of each row's unfinished runs."""
    for row in rows:
        failed = (run for run in row.records if run.status in row.failures and run.message)
        for status, message in {run.status: run.message for run in failed}.items():
            yield f"Unfinished runs of {row.label} ({status}): {_shorten_message(message)}."


def _shorten_message(message: str) -> str:
    return shorten(message, 200).rstrip(".")


def _contains_assignment(label: str, assignment: str) -> bool:
    return assignment in label.partition(" (")[2].removesuffix(")").split(", ")


def _format_assignments(values: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={format_value(value)}" for name, value in values.items())
