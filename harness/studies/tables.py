"""A study's tables: its published figures, its claims, and the numbers behind each figure."""

import math
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean, stdev

from pandas import DataFrame

from harness.records.labels import format_value
from harness.report.cells import Table
from harness.report.paired import FALSE_ALARM_RATE
from harness.studies.configurations import Configuration, label_view_rows
from harness.studies.judging import NOT_RUN, format_reproduction_rate
from harness.studies.quantities import QUANTITIES
from harness.studies.study import Study, View

MISSING = "–"


def build_tables(
    study: Study, configurations: list[Configuration], verdicts: DataFrame
) -> list[Table]:
    is_score = verdicts["kind"] == "score"
    tables = [
        *(
            _build_score_table(name, rows)
            for name, rows in verdicts[is_score].groupby("table", sort=False)
        ),
        *([] if is_score.all() else [_build_claim_table(verdicts[~is_score])]),
        *(_build_view_table(view, configurations) for view in study.views),
    ]
    return [_build_summary_table(study, configurations, verdicts), *tables]


def _build_summary_table(
    study: Study, configurations: list[Configuration], verdicts: DataFrame
) -> Table:
    subjects = verdicts["kind"].map(lambda kind: "Scores" if kind == "score" else "Claims")
    counts = verdicts.groupby([subjects, "verdict"]).size()
    rows = [[subject, verdict, str(count)] for (subject, verdict), count in counts.items()]
    skipped = {
        config.dataset: config.skip_reason for config in configurations if config.skip_reason
    }
    present = {config.dataset for config in configurations if not config.skip_reason}
    substitutes = {config.dataset for config in configurations if config.is_substitute}
    substitutes &= set(verdicts.query("kind == 'score'")["dataset"])
    machines = {run.identity.hardware for config in configurations for run in config.records}
    notes = [
        "A quick run: one seed, and training cut short. Its scores reproduce nothing."
        if any(config.quick for config in configurations)
        else format_reproduction_rate(verdicts),
        *(
            f"{dataset} is {'run only in part' if dataset in present else 'not run'}: {reason}."
            for dataset, reason in skipped.items()
        ),
        *(
            f"{name} is synthetic here, and fills no published cell."
            for name in sorted(substitutes)
        ),
        *sorted({f"Hardware: {machine}." for machine in machines}),
        "Runs shared the machine, which disturbs their times." * any(m.shared for m in machines),
        *(f"Deviation: {text}" for text in study.metadata.deviations),
    ]
    headings = ["Of", "Verdict", "Count"]
    return Table.from_rows(study.metadata.title, headings, rows, [*filter(None, notes)], ["Count"])


def _build_score_table(name: str, verdicts: DataFrame) -> Table:
    headings = ["Row", "Data set", "Published", "Ours", "Gap", "Seeds", "Verdict"]
    rows = [
        [
            row.row,
            row.dataset + " (synthetic)" * row.synthetic,
            _format_published(row.published) + _format_spread(row.published_sd, _format_published),
            _format_tenths(row.ours) + _format_spread(row.sd, _format_tenths),
            _format_signed(row.ours - row.published),
            str(row.seeds or MISSING),
            row.verdict,
        ]
        for row in verdicts.itertuples()
    ]
    notes = [
        f"Source: {', '.join(verdicts['source'].unique())}.",
        *(f"Counted by the claim: {text}." for text in verdicts["by_claim"].unique() if text),
    ]
    return _add_findings(Table.from_rows(name, headings, rows, notes, headings[2:6]), verdicts)


def _build_claim_table(verdicts: DataFrame) -> Table:
    headings = ["Claim", "Data set", "Test", "Published", "Ours", "Pairs", "Verdict"]
    rows = []
    for row in verdicts.itertuples():
        format_number = _format_factor if row.kind == "ratio" else _format_signed
        if not (row.kind == "ratio" or QUANTITIES[row.quantity].is_percent):
            format_number = _format_digits
        interval = (
            ""
            if math.isnan(row.low)
            else f" ({format_number(row.low)} to {format_number(row.high)})"
        )
        dataset_label = row.dataset + " (synthetic)" * row.synthetic
        test = row.test + "x" * (row.kind == "ratio")
        cells = [
            format_number(row.published),
            format_number(row.ours) + interval,
            str(row.seeds or MISSING),
        ]
        rows.append([row.row, dataset_label, test, *cells, row.verdict])
    note = (
        f"The first side minus the second, paired by seed, with its {1 - FALSE_ALARM_RATE:.0%} "
        "interval. For a cost, marked x, the first side over the second."
    )
    return _add_findings(Table.from_rows("Claims", headings, rows, [note], headings[3:6]), verdicts)


def _add_findings(table: Table, verdicts: DataFrame) -> Table:
    """Numbers each finding, and marks the rows that it is about."""
    numbers = {text: n for n, text in enumerate(filter(None, verdicts["finding"].unique()), 1)}
    *columns, last = table.columns
    cells = [
        replace(cell, remark=f"note {numbers[text]}" if text else "")
        for cell, text in zip(last.cells, verdicts["finding"], strict=True)
    ]
    notes = [*table.notes, *(f"Note {number}: {text}" for text, number in numbers.items())]
    return Table(table.title, [*columns, replace(last, cells=cells)], notes)


def _build_view_table(view: View, configurations: list[Configuration]) -> Table:
    rows = label_view_rows(configurations, view)
    skipped = ", ".join(dict.fromkeys(config.dataset for _, config in rows if config.skip_reason))
    # A table with nothing else to show keeps its rows.
    rows = [(label, config) for label, config in rows if not config.skip_reason] or rows
    order = [config.dataset for _, config in rows]
    settings = [view.x] if any(view.x in config.fields for _, config in rows) else []
    numbers = [*settings, *(QUANTITIES[name].heading for name in view.quantities), "Seeds"]
    lines = [
        [
            config.dataset_label,
            label,
            *(format_value(config.fields.get(name, MISSING)) for name in settings),
            *(_format_mean(config, name) for name in view.quantities),
            _format_seeds(config),
        ]
        for label, config in sorted(rows, key=lambda row: order.index(row[1].dataset))
    ]
    notes = [view.note, "Mean ± standard deviation over seeds.", skipped and f"Not run: {skipped}."]
    headings = ["Data set", "Row", *numbers]
    return Table.from_rows(view.title, headings, lines, [*filter(None, notes)], numbers)


def _format_seeds(config: Configuration) -> str:
    finished = len(config.get_values("test_score"))
    if config.failure:
        return f"{finished} of {len(config.records)}, {config.failure}"
    return NOT_RUN if config.skip_reason else str(finished)


def _format_mean(config: Configuration, name: str) -> str:
    if not (values := list(config.get_values(name).values())):
        return MISSING
    mean, sd = fmean(values), stdev(values) if len(values) > 1 else math.nan
    decimals = 1 if QUANTITIES[name].is_percent else _count_decimals(mean)
    return f"{mean:.{decimals}f}" + _format_spread(sd, lambda value: f"{value:.{decimals}f}")


def _count_decimals(value: float) -> int:
    """Enough for three significant digits, and at most four."""
    return sum(abs(value) < limit for limit in (0.1, 1, 10, 100))


def _format_spread(sd: float | None, format_number: Callable[[float], str]) -> str:
    return "" if sd is None or math.isnan(sd) else f" ± {format_number(sd)}"


def _format_published(value: float) -> str:
    return f"{value:.2f}".removesuffix("0")


def _format_tenths(value: float) -> str:
    return MISSING if math.isnan(value) else f"{value:.1f}"


def _format_signed(value: float) -> str:
    return MISSING if math.isnan(value) else f"{round(value, 1) + 0:+.1f}"


def _format_digits(value: float) -> str:
    return MISSING if math.isnan(value) else f"{value:+.{_count_decimals(value)}f}"


def _format_factor(value: float) -> str:
    return MISSING if math.isnan(value) else f"{value:.{min(_count_decimals(value), 2)}f}x"
