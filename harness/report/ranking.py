"""Ranks rows by validation score, and compares each with the best one."""

from dataclasses import dataclass

from harness.report.cells import Cell, Column, Table
from harness.report.columns import MISSING, format_difference, format_number
from harness.report.paired import (
    MIN_SEED_COUNT,
    ROUNDING_TOLERANCE,
    Estimate,
    estimate_difference,
)
from harness.report.rows import Row
from harness.report.summary import TARGET_MARGIN, Section


@dataclass(frozen=True)
class Ranking:
    leader: Row
    # The scored rows, leader first, then by descending validation score.
    rows: list[Row]

    def compare(self, row: Row, score: str, other: Row | None = None) -> Estimate:
        """`row`'s score minus that of `other`, which is by default the leader.

        The leader is the best of many rows, partly by chance, so intervals are widened for their
        number.
        """
        values = row.get_values(score), (other or self.leader).get_values(score)
        return estimate_difference(*values, max(1, len(self.rows) - 1))

    def explain_exclusions(self) -> dict[str, str]:
        """By label, why a row may not be recommended for its cost. Empty for a candidate."""
        return {row.label: self._explain_exclusion(row) for row in self.rows}

    def _explain_exclusion(self, row: Row) -> str:
        deficit = -self.compare(row, "valid_score").mean
        if row.beats_constant is False:
            return "is no better than the constant predictor"
        if deficit > TARGET_MARGIN + ROUNDING_TOLERANCE:
            return f"is {deficit:.1f} points behind on validation"
        return "did not finish every seed" * bool(row.failures and row is not self.leader)


def rank_rows(section: Section) -> Ranking | None:
    """None if no run finished. If possible, the leader beats the constant and has no failure."""
    rows = [row for row in section.rows if row.is_scored]
    if not rows:
        return None
    rows.sort(key=lambda row: -row.get_mean("valid_score"))
    leader = min(rows, key=lambda row: (row.beats_constant is False, bool(row.failures)))
    return Ranking(leader, [leader, *(row for row in rows if row is not leader)])


def build_differences_table(ranking: Ranking, graph_title: str) -> Table:
    """Each row's paired differences from the user's baseline, or else from the leader."""
    rows = ranking.rows
    baselines = dict.fromkeys(row.baseline.label for row in rows if row.baseline)
    references = [row.baseline if baselines else ranking.leader for row in rows]
    columns = [Column("Method", [Cell(row.label) for row in rows], numeric=False)]
    if len(baselines) > 1:
        cells = [Cell(each.label if each else MISSING) for each in references]
        columns.append(Column("Baseline", cells, numeric=False))
    for heading, score in (("Validation", "valid_score"), ("Test", "test_score")):
        differences = [
            ranking.compare(row, score, other) if other and other.label != row.label else None
            for row, other in zip(rows, references, strict=True)
        ]
        cells = [format_difference(each, 2) if each else Cell(MISSING) for each in differences]
        columns += [
            Column(heading, [format_number(row.get_mean(score), 1) for row in rows]),
            Column(f"{heading} difference", cells),
            Column(f"On {heading.lower()}", list(map(_format_verdict, differences)), numeric=False),
        ]
    reference = f"{ranking.leader.label}, which leads on validation"
    if baselines:
        reference = "the baseline" + f", {next(iter(baselines))}" * (len(baselines) == 1)
    note = (
        "A difference is the mean over the seeds that both rows ran, with a 95% interval that is "
        f"widened for the number of rows. An interval needs {MIN_SEED_COUNT} such seeds."
    )
    labels = [row.overview_label for row in rows]
    title = f"{graph_title}: differences from {reference}"
    return Table(title, columns, [note], f"{graph_title} differences", row_labels=labels)


def _format_verdict(difference: Estimate | None) -> Cell:
    if difference is None:
        return Cell(MISSING)
    if difference.is_significant:
        return Cell("ahead" if difference.mean > 0 else "behind")
    return Cell("within noise" if difference.has_interval else "too few seeds")
