"""Builds the tables: one per section, an overview of all scores, and methods by layers."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from operator import attrgetter

from harness.errors import create_unknown_name_error
from harness.report.cells import Cell, Column, Table
from harness.report.columns import COLUMNS, MISSING, format_mean, format_score, format_seeds
from harness.report.notes import list_overview_notes, list_score_notes, list_section_notes
from harness.report.paired import compute_mean, compute_sd
from harness.report.rows import Row, format_budget, split_numbers
from harness.report.summary import Section, group_by, pool_sections, sort_rows
from harness.report.titles import get_shared_conditions, get_short_titles, get_titles

CONSTANT_LABEL = "constant predictor"


def build_tables(sections: list[Section], columns: Sequence[str] = ()) -> list[Table]:
    pooled = pool_sections(sections)
    layer_tables = map(build_layer_table, pooled, get_short_titles(pooled))
    return [
        *filter(None, [build_overview_table(sections), *layer_tables]),
        *build_section_tables(sections, columns),
    ]


def build_section_tables(sections: list[Section], columns: Sequence[str] = ()) -> list[Table]:
    """One table per section. `columns` are keys of COLUMNS; empty selects the defaults."""
    for name in columns:
        if name not in COLUMNS:
            raise create_unknown_name_error("column", name, COLUMNS)
    titled = zip(sections, get_titles(sections), get_short_titles(sections), strict=True)
    return [
        replace(_build_section_table(section, title, columns), name=f"{short_title} runs")
        for section, title, short_title in titled
    ]


def build_overview_table(sections: list[Section]) -> Table | None:
    """All test scores, if there are several data sets or several machines."""
    pooled = pool_sections(sections)
    if len({each.identity.dataset for each in sections}) == 1 and len(pooled) == len(sections):
        return None
    rows = sort_rows(row for section in pooled for row in section.rows)
    rows = list({row.overview_label: row for row in rows}.values())
    labels = [row.overview_label for row in rows]
    constants = [_format_constant(section, "test_score") for section in pooled]
    has_constant = any(cell.text != MISSING for cell in constants)
    names = [*labels, *[CONSTANT_LABEL] * has_constant]
    columns = [Column("Method", list(map(Cell, names)), numeric=False)]
    for section, heading, constant in zip(pooled, get_short_titles(pooled), constants, strict=True):
        scores = _format_scores(section.rows, attrgetter("overview_label"))
        cells = [scores.get(label, Cell(MISSING)) for label in labels]
        columns.append(Column(heading, cells + [constant] * has_constant))
    title = ": ".join(filter(None, ["Test score", ", ".join(get_shared_conditions(pooled))]))
    notes = list_overview_notes(sections, pooled)
    return Table(title, columns, notes, "scores", _find_group_starts(rows), labels)


def build_layer_table(section: Section, title: str) -> Table | None:
    """Test scores with a column per layer, of the methods that ran with several layers."""

    def get_name(row: Row) -> str:
        budget = f", {format_budget(row.budget)} a step" * bool(row.budget)
        return row.short_label + budget + f", {row.world_size} ranks" * (row.world_size > 1)

    groups = group_by(section.rows, get_name)
    groups = {name: rows for name, rows in groups.items() if len({r.layer for r in rows}) > 1}
    if len(groups) < 2:
        return None
    rows = [row for group in groups.values() for row in group]
    columns = [Column("Method", list(map(Cell, groups)), numeric=False)]
    by_layer = group_by(rows, attrgetter("layer"))
    for layer in sorted(by_layer, key=split_numbers):
        scores = _format_scores(by_layer[layer], get_name)
        columns.append(Column(layer or MISSING, [scores.get(n, Cell(MISSING)) for n in groups]))
    notes = ["Mean ± standard deviation over seeds.", *list_score_notes(rows)]
    return Table(f"{title}: test score by method and layer", columns, notes, f"{title} layers")


def _build_section_table(section: Section, title: str, names: Sequence[str]) -> Table:
    rows = section.rows
    names = names or [name for name, spec in COLUMNS.items() if spec.is_default(section)]
    has_constant = bool(section.get_constant_scores("test_score"))
    labels = [*_get_row_names(rows, names), *[CONSTANT_LABEL] * has_constant]
    columns = [Column("Method", list(map(Cell, labels)), numeric=False)]
    for name in names:
        spec = COLUMNS[name]
        cells = [spec.build_cell(row, section) for row in rows]
        if spec.select_best:
            cells = _mark_best(cells, rows, spec.select_best)
        if has_constant:
            cells.append(_format_constant(section, name) if "_score" in name else Cell(MISSING))
        columns.append(Column(spec.heading, cells, spec.numeric, spec.description))
    return Table(
        title,
        columns,
        list_section_notes(section, names),
        group_starts=_find_group_starts(rows),
        row_labels=[row.overview_label for row in rows],
    )


def _find_group_starts(rows: list[Row]) -> set[int]:
    """Where the resources change, and where the constant predictor follows the rows."""
    changes = {i for i in range(1, len(rows)) if rows[i].resources != rows[i - 1].resources}
    return changes | {len(rows)}


def _get_row_names(rows: list[Row], columns: Sequence[str]) -> list[str]:
    """The short label where the other columns identify the row, and otherwise the full label."""
    shown = [name for name in ("layer", "budget", "world_size") if name in columns]
    get_key = attrgetter("short_label", *shown)
    counts = Counter(map(get_key, rows))
    return [row.short_label if counts[get_key(row)] == 1 else row.label for row in rows]


def _format_constant(section: Section, score: str) -> Cell:
    scores = section.get_constant_scores(score)
    sd = compute_sd(scores if len(set(scores)) > 1 else [])
    return format_mean(compute_mean(scores), sd)


def _format_scores[K: Hashable](rows: list[Row], get_key: Callable[[Row], K]) -> dict[K, Cell]:
    cells = [
        replace(format_score(row), remark=format_seeds(row).remark if row.results else "")
        for row in rows
    ]
    return dict(zip(map(get_key, rows), _mark_best(cells, rows, max), strict=True))


def _mark_best(cells: list[Cell], rows: list[Row], select_best: Callable[..., Cell]) -> list[Cell]:
    """Makes the best cell of each group bold, and the cells that display the same number."""

    def get_number(cell: Cell) -> str:
        return cell.text.partition(" ")[0]

    eligible = [
        index
        for index, cell in enumerate(cells)
        if not (math.isnan(cell.value) or cell.tier or rows[index].beats_constant is False)
    ]
    marked = list(cells)
    for indices in group_by(eligible, lambda index: rows[index].resources).values():
        best = select_best((cells[index] for index in indices), key=attrgetter("value"))
        for index in indices:
            marked[index] = replace(cells[index], bold=get_number(cells[index]) == get_number(best))
    return marked
