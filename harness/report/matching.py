"""Finds the row that each row is compared with: its exact baseline, or the user's baseline."""

from collections.abc import Callable, Hashable, Iterable, Sequence

from harness.records.labels import BUDGET_OPTIONS
from harness.report.rows import Row

# The protocol options that change the model's predictions for the same training batches.
MODEL_OPTIONS = (
    *("layers", "hidden", "norm", "bias", "scaling"),
    *("residual", "linear_head", "activation", "correct_and_smooth"),
)


def match_exact_rows(rows: list[Row]) -> dict[str, Row | None]:
    """By label, the reference row with the same layer and model options."""

    def get_keys(row: Row) -> list[Hashable]:
        protocol = row.representative.protocol
        model = (row.layer, *(repr(protocol.get(name)) for name in MODEL_OPTIONS))
        return [(model, "protocol", _get_request(row)), (model, "tuning", row.tuning), model]

    references = (row for row in rows if "reference" in row.representative.roles)
    return _match_rows(rows, references, get_keys)


def match_baseline_rows(rows: list[Row], baseline: str) -> dict[str, Row | None]:
    """By label, the most similar row of `baseline`, which is a method or a row's label."""
    candidates = [row for row in rows if row.method == baseline]
    candidates = candidates or [row for row in rows if row.label == baseline]

    def get_keys(row: Row) -> list[tuple[Hashable, ...]]:
        settings = repr(sorted(row.representative.identity.settings.items()))
        traits = (row.layer, _get_request(row), settings)
        return [(row.budget, *traits[:count]) for count in (3, 2, 1, 0)]

    matches = _match_rows(rows, candidates, get_keys)
    # A baseline without a budget, such as full-batch training, serves every budget.
    unbudgeted = [row for row in candidates if not row.budget]
    fallbacks = _match_rows(rows, unbudgeted, lambda row: [key[1:] for key in get_keys(row)])
    matches = {label: match or fallbacks[label] for label, match in matches.items()}
    # The baseline's own variants are compared with its variant that has the fewest overrides.
    return matches | _match_rows(candidates, candidates, lambda row: get_keys(row)[1:])


def _get_request(row: Row) -> str:
    protocol = row.representative.identity.protocol
    names = sorted(protocol.keys() - {"layer", *BUDGET_OPTIONS})
    return repr([(name, protocol[name]) for name in names])


def _match_rows(
    rows: list[Row], candidates: Iterable[Row], get_keys: Callable[[Row], Sequence[Hashable]]
) -> dict[str, Row | None]:
    """Each row's match is the candidate that shares its earliest key, with the fewest overrides."""
    index: dict[Hashable, Row] = {}
    for candidate in sorted(candidates, key=lambda row: row.override_count):
        if candidate.is_scored:
            for key in get_keys(candidate):
                index.setdefault(key, candidate)
    return {row.label: next((index[k] for k in get_keys(row) if k in index), None) for row in rows}
