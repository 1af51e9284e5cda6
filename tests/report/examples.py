"""Test records: names that resemble markup, and rows of several seeds."""

from harness.records import Curve
from harness.report import format_table
from harness.report.summary import summarise_records
from tests.records.examples import make_record

MARKUP_NAMES = [
    "a_b & c|d",
    "<script>alert(1)</script>",
    "=SUM(A1)",
    "_x_ *y* `z` ~~w~~",
    "[link](page) &amp;",
    "*50% #1 $2$ {x} ^ \\input\\",
]
# What each seed adds to the score of every method, in twentieths of a point.
SEED_OFFSETS = (-6, 3, 0, 5, -2, 4, -4, 1, -3, 2)
CURRENT_FIELDS = {
    "results_version": 1,
    "measurement_version": 1,
    "versions": {"gnn-harness": "0.3.0", "torch": "2.15.0+cpu"},
    "train_host_mib": 50.0,
    "converged": True,
    "cpu_contention": False,
    "constant_valid_score": 30.0,
    "constant_test_score": 31.0,
}


def make_run(method="gcn", seed=0, **changes):
    """Like `make_record`, with the fields of format 3 filled in."""
    return make_record(method, seed, **CURRENT_FIELDS | changes)


def make_runs(method, valid, test=None, *, seconds=1.0, seeds=10, jitter=0.0, **changes):
    """Runs whose validation score reaches about `valid` after `seconds`."""
    return [
        make_run(
            method,
            seed,
            valid=(valid + offset,),
            test_score=(valid if test is None else test) + offset,
            curve=Curve([1, 2], [1, 2], [seconds / 2, seconds], [1, 1], [10, valid + offset]),
            compute_s=seconds,
            **changes,
        )
        for seed in range(seeds)
        for offset in [jitter * (-1) ** seed + SEED_OFFSETS[seed] / 20]
    ]


def make_budget_runs(method, scores):
    """`scores` maps each value of `nodes_per_step` to the method's score."""
    return [
        run
        for budget, score in scores.items()
        for run in make_runs(
            method,
            score,
            seeds=4,
            seconds=budget / 100,
            protocol={"nodes_per_step": budget},
            nodes_per_step=float(budget),
        )
    ]


def make_sections(*rows):
    return summarise_records([run for row in rows for run in row])


def parse_rows(records, **options):
    """Each Markdown table as a list of rows, and each row as its cells by heading."""
    tables = []
    for block in format_table(records, **options).split("\n\n"):
        if block.startswith("|"):
            headings, _, *rows = (
                [cell.strip() for cell in line.split("|")[1:-1]] for line in block.splitlines()
            )
            tables.append([dict(zip(headings, row, strict=True)) for row in rows])
    return tables


def parse_tables(records, **options):
    """Like `parse_rows`, with the rows by their first cell."""
    return [{row.pop("Method"): row for row in rows} for rows in parse_rows(records, **options)]
