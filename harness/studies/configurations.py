"""A study's configurations with their runs, and how its tables choose among them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from harness.arguments import as_list
from harness.errors import UsageError, create_unknown_name_error
from harness.records import Record
from harness.records.labels import format_value
from harness.studies.quantities import QUANTITIES
from harness.studies.study import Claim, Score, Selector, Study, View


@dataclass(eq=False)
class Configuration:
    """One method with one choice of settings on one graph."""

    # `runs`, `dataset`, `method`, the method's settings and the protocol.
    fields: dict[str, Any]
    # Why it was not run, if it was not.
    skip_reason: str = ""
    synthetic: bool = False
    # Whether its graph is synthetic and not the published one, so that it fills no published cell.
    is_substitute: bool = False
    # Whether its training was cut short.
    quick: bool = False
    records: list[Record] = field(default_factory=list)
    # By record key, and then by quantity.
    measurements: dict[str, dict[str, float]] = field(default_factory=dict)

    @property
    def dataset(self) -> str:
        return self.fields["dataset"]

    @property
    def dataset_label(self) -> str:
        return self.dataset + " (synthetic)" * self.synthetic

    @property
    def failure(self) -> str:
        """The status of its first unfinished run, or an empty string."""
        return next((record.status for record in self.records if record.result is None), "")

    def get_values(self, quantity: str) -> dict[int, float]:
        """Return `quantity` by seed, for the runs that finished."""
        read, by_seed = QUANTITIES[quantity].read, {}
        for record in self.records:
            run, measured = record.identity, self.measurements.get(record.identity.key, {})
            if record.result and (read or quantity in measured):
                by_seed[run.seed] = read(record.result) if read else measured[quantity]
        return by_seed

    def matches(self, selector: Selector) -> bool:
        return all(
            key in self.fields
            and format_value(self.fields[key]) in map(format_value, as_list(expected))
            for key, expected in selector.items()
        )


def select_configurations(
    configurations: Iterable[Configuration], selector: Selector
) -> list[Configuration]:
    if selected := [config for config in configurations if config.matches(selector)]:
        return selected
    raise UsageError(f"no runs match {selector}")


def select_score_row(
    configurations: list[Configuration], score: Score, dataset: str
) -> Configuration:
    selector = score.select | {"dataset": dataset}
    if len(selected := select_configurations(configurations, selector)) > 1:
        raise UsageError(f"a published figure needs one row, and several match {selector}")
    return selected[0]


def select_claim_sides(
    configurations: list[Configuration], claim: Claim
) -> dict[str, tuple[list[Configuration], list[Configuration]]]:
    """Return, by data set, the configurations of `claim.a` and of `claim.b`."""
    a, b = (
        select_configurations(configurations, claim.a),
        select_configurations(configurations, claim.b),
    )
    shared = [config.dataset for config in a if config.dataset in {other.dataset for other in b}]
    for name in (*claim.published, *claim.findings):
        if name not in shared:
            error = create_unknown_name_error("data set", name, set(shared))
            raise UsageError(f"the claim {claim.text!r}: {error}")
    if not shared or {*a} & {*b}:
        raise UsageError(f"the claim {claim.text!r} needs two distinct sides on one data set")
    return {
        name: (
            select_configurations(a, {"dataset": name}),
            select_configurations(b, {"dataset": name}),
        )
        for name in shared
    }


def average_by_seed(side: list[Configuration], quantity: str) -> dict[int, float]:
    """The mean over the configurations, for each seed that all of them finished."""
    values = [config.get_values(quantity) for config in side]
    seeds = [seed for seed in values[0] if all(seed in by_seed for by_seed in values)]
    return {seed: fmean(by_seed[seed] for by_seed in values) for seed in seeds}


def label_view_rows(
    configurations: list[Configuration], view: View
) -> list[tuple[str, Configuration]]:
    """A view's rows. Their order is that of its `runs`, and then that of the file."""
    selected = select_configurations(configurations, view.select)
    order = as_list(view.select.get("runs", []))
    selected.sort(key=lambda config: order.index(config.fields["runs"]) if order else 0)
    rows = []
    for config in selected:
        field_texts = {name: format_value(value) for name, value in config.fields.items()}
        try:
            rows.append((view.label.format_map(field_texts), config))
        except (KeyError, ValueError, AttributeError, IndexError):
            raise UsageError(f"the view {view.name!r} cannot fill in {view.label!r}") from None
        is_setting = view.x not in ("", "homophily", *QUANTITIES) and not view.is_curve
        if (
            is_setting
            and not field_texts.get(view.x, "").replace(".", "").replace("e-", "").isdigit()
        ):
            raise UsageError(f"the view {view.name!r} needs a number for {view.x} in every run")
    cells = Counter(
        (label, config.dataset, format_value(config.fields.get(view.x))) for label, config in rows
    )
    (label, *_), count = cells.most_common(1)[0]
    if count > 1:
        raise UsageError(f"the view {view.name!r} gives several runs the label {label!r}")
    return rows


def list_required_quantities(
    study: Study, configurations: list[Configuration]
) -> Iterator[tuple[Configuration, str]]:
    """Each quantity that the study reads of a configuration. Raises on a wrong selector."""
    for score in study.scores:
        claims = [
            select_claim_sides(configurations, claim)
            for claim in study.claims
            if claim.text == score.claim
        ]
        for dataset in score.published:
            yield select_score_row(configurations, score, dataset), score.quantity
            if any(dataset not in compared for compared in claims):
                raise UsageError(f"the claim {score.claim!r} has no runs on {dataset}")
    for claim in study.claims:
        for a, b in select_claim_sides(configurations, claim).values():
            yield from ((config, claim.quantity) for config in a + b)
    for view in study.views:
        for _, config in label_view_rows(configurations, view):
            yield from ((config, quantity) for quantity in view.quantities)
