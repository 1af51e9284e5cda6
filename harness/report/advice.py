"""Recommends a row for accuracy, for speed and for memory.

Every choice is made on validation scores. Test scores are only reported.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from operator import attrgetter

from harness.report.columns import (
    format_difference,
    format_mean,
    format_mebibytes,
    format_seconds,
)
from harness.report.notes import describe_missing_fields, describe_tuning, format_list
from harness.report.paired import MIN_SEED_COUNT, Estimate, compute_mean, estimate_difference
from harness.report.ranking import Ranking, rank_rows
from harness.report.rows import Row, format_budget
from harness.report.summary import TARGET_MARGIN, Section, group_by, pool_sections
from harness.report.titles import get_short_titles, get_titles
from harness.report.verdicts import Audit

_RECOMMENDED_SEED_COUNT = 10
_NEAR_LEADER = f"within {TARGET_MARGIN:g} point of the leader"


@dataclass(frozen=True)
class Choice:
    goal: str
    # None if no row qualifies.
    row: Row | None
    sentences: list[str]
    # Set only if the graph was run on several machines.
    hardware: str = ""
    # What is wrong with the chosen row itself.
    warning: str = ""

    @property
    def reason(self) -> str:
        return _join_sentences([self.warning, *self.sentences])


@dataclass(frozen=True)
class Advice:
    """The recommendations for one scope and one work budget."""

    title: str
    short_title: str
    pooled: Section
    ranking: Ranking | None
    choices: list[Choice]
    cautions: list[str]


def build_advice(sections: list[Section], audit: Audit) -> list[Advice]:
    pooled = pool_sections(sections)
    version_counts = Counter(section.task for section in pooled)
    machines = group_by(
        (group for section in sections for group in section.split_by_budget()), _get_group_key
    )
    advice = []
    titled = zip(pooled, get_titles(pooled), get_short_titles(pooled), strict=True)
    for section, title, short_title in titled:
        for group in section.split_by_budget():
            budget, suffix = group.rows[0].budget, ""
            if section.rows[-1].budget:
                suffix = f", {format_budget(budget)} a step" if budget else ", no work budget"
            ranking, own_machines = rank_rows(group), machines[_get_group_key(group)]
            choices = [
                replace(choice, warning=_warn_about(choice.row, audit)) if choice.row else choice
                for choice in _make_choices(ranking, own_machines)
            ]
            cautions = audit.list_failures(group.rows) + _list_cautions(group, own_machines)
            if version_counts[section.task] > 1:
                cautions.append("Runs from other versions of the software are ranked separately.")
            advice.append(
                Advice(title + suffix, short_title + suffix, group, ranking, choices, cautions)
            )
    return advice


def _get_group_key(section: Section) -> tuple[object, ...]:
    return section.scope, section.rows[0].budget


def _warn_about(row: Row, audit: Audit) -> str:
    unconverged = "A limit stopped it before it converged." * bool(row.unconverged_count)
    return _join_sentences([*audit.list_failures([row]), unconverged])


def _make_choices(ranking: Ranking | None, machines: list[Section]) -> list[Choice]:
    if ranking is None:
        return [Choice("accuracy", None, ["No run finished."])]
    if ranking.leader.beats_constant is False:
        leader = ranking.leader
        reason = (
            "No row is better than the constant predictor, which scores "
            f"{leader.get_mean('constant_valid_score'):.1f} on validation. The best row, "
            f"{leader.label}, scores {leader.get_mean('valid_score'):.1f}."
        )
        return [Choice("accuracy", None, [reason])]
    choices = [_choose_for_accuracy(ranking)]
    for section in machines:
        platform = ", ".join(filter(None, [str(section.identity.hardware), section.platform[0]]))
        hardware = platform * (len(machines) > 1)
        choices += [replace(each, hardware=hardware) for each in _choose_for_cost(section, ranking)]
    return choices


def _choose_for_accuracy(ranking: Ranking) -> Choice:
    leader, *others = ranking.rows
    position = "Leads on validation" if others else "The only row that finished"
    if others and others[0].get_mean("valid_score") > leader.get_mean("valid_score"):
        condition = "finished every seed" if others[0].failures else "beat the constant predictor"
        position += f" among the rows that {condition}"
    on_valid = {r.label: ranking.compare(r, "valid_score") for r in others if not r.failures}
    on_test = {row.label: ranking.compare(row, "test_score") for row in others}
    sentences = [
        f"{position}, with {leader.get_mean('valid_score'):.1f}. On test, {_format_test(leader)}.",
        _describe_noise(on_valid, "score"),
        format_list(
            "Ahead of it on test, which plays no part in the choice",
            (
                f"{label} ({format_difference(difference, 2)})"
                for label, difference in on_test.items()
                if difference.is_significant and difference.mean > 0
            ),
        ),
    ]
    return Choice("accuracy", leader, sentences)


def _choose_for_cost(section: Section, ranking: Ranking) -> list[Choice]:
    exclusions = ranking.explain_exclusions()
    rows = [row for row in section.rows if row.results and row.label in exclusions]
    # A row may have failed on this machine alone, for example by running out of memory.
    if not all(row.failures for row in rows):
        for row in filter(attrgetter("failures"), rows):
            exclusions[row.label] = exclusions[row.label] or "did not finish every seed"
    if all(exclusions[row.label] for row in rows):
        reason = f"No row {_NEAR_LEADER} finished on this machine."
        return [Choice("speed and memory", None, [reason])]
    goals = {"memory": "host"}
    if any(row.get_values("peak_device_mib") for row in rows):
        goals = {"device memory": "device", "host memory": "host"}
    return [
        _choose_for_speed(section.target, rows, exclusions, ranking),
        *(
            _choose_for_memory(goal, section.get_memory_measurement(at), rows, exclusions, ranking)
            for goal, at in goals.items()
        ),
    ]


def _choose_for_speed(
    target: float, rows: list[Row], exclusions: dict[str, str], ranking: Ranking
) -> Choice:
    delayed = [row.label for row in rows if row.is_delayed and not exclusions[row.label]]
    delay_note = format_list("Not ranked, because other processes delayed every seed", delayed)
    rows = [row for row in rows if not row.is_delayed]
    times = {row: row.get_times_to(target) for row in rows if not row.count_misses(target)}
    reaches_target = any(not exclusions[row.label] for row in times)
    if not reaches_target:
        times = {row: row.get_values("time_to_convergence_s") for row in rows}
    means = {row: compute_mean(values.values()) for row, values in times.items() if values}
    candidates = [row for row in means if not exclusions[row.label]]
    if not candidates:
        reason = delay_note and f"{delay_note} run --retry repeats them."
        return Choice("speed", None, [reason or f"No row {_NEAR_LEADER} has a time."])
    best = min(candidates, key=means.__getitem__)
    seconds = format_seconds(means[best])
    summary = (
        f"Reaches {target:.1f} on validation in {seconds} s, the quickest of the rows "
        f"{_NEAR_LEADER} that reach it on every seed."
        if reaches_target
        else f"Converges in {seconds} s, the quickest of the rows {_NEAR_LEADER}. "
        f"None of them reaches {target:.1f} on every seed."
    )
    # Noise in a time is multiplicative, so logarithms are compared.
    logarithms = {
        row: {seed: math.log(max(value, 1e-9)) for seed, value in times[row].items()}
        for row in candidates
    }
    sentences = [
        summary,
        _describe_noise(_compare_costs(logarithms, best), "time"),
        _describe_score_loss(best, ranking),
        _describe_cheapest(means, best, exclusions, lambda value: f"{format_seconds(value)} s"),
        delay_note,
    ]
    return Choice("speed", best, sentences)


def _choose_for_memory(
    goal: str, measurement: str, rows: list[Row], exclusions: dict[str, str], ranking: Ranking
) -> Choice:
    def format_peak(value: float) -> str:
        return f"{format_mebibytes(value)} MiB"

    peaks = {row: row.get_max(measurement) for row in rows if row.get_values(measurement)}
    candidates = {row: row.get_values(measurement) for row in peaks if not exclusions[row.label]}
    if not candidates:
        return Choice(goal, None, [f"It was measured for no row {_NEAR_LEADER}."])
    best = min(candidates, key=peaks.__getitem__)
    phase = "Training" if measurement.startswith("train") else "The whole run"
    sentences = [
        f"{phase} peaks at {format_peak(peaks[best])}, the lowest of the rows {_NEAR_LEADER}.",
        _describe_noise(_compare_costs(candidates, best), "peak"),
        _describe_score_loss(best, ranking),
        _describe_cheapest(peaks, best, exclusions, format_peak),
    ]
    return Choice(goal, best, sentences)


def _compare_costs(costs: dict[Row, dict[int, float]], best: Row) -> dict[str, Estimate]:
    return {
        row.label: estimate_difference(values, costs[best], len(costs) - 1)
        for row, values in costs.items()
        if row is not best
    }


def _describe_noise(differences: dict[str, Estimate], quantity: str) -> str:
    if not differences:
        return ""
    if not any(each.has_interval for each in differences.values()):
        return "There are too few seeds to tell its lead from noise."
    tied = [label for label, each in differences.items() if each.is_within_noise]
    untested = [label for label, each in differences.items() if not each.has_interval]
    sentences = [
        format_list(f"Within noise of its {quantity}", tied),
        format_list("Too few seeds to tell", untested),
    ]
    return _join_sentences(sentences) or "Its lead is more than noise."


def _describe_score_loss(row: Row, ranking: Ranking) -> str:
    pooled = next(each for each in ranking.rows if each.label == row.label)
    if pooled is ranking.leader:
        return ""
    return f"On test, {_format_test(pooled)} against the leader's {_format_test(ranking.leader)}."


def _describe_cheapest(
    costs: dict[Row, float],
    best: Row,
    exclusions: dict[str, str],
    format_cost: Callable[[float], str],
) -> str:
    """Names the cheapest row of all, if it was excluded."""
    cheapest = min(costs, key=costs.__getitem__)
    if costs[cheapest] >= costs[best]:
        return ""
    cost = format_cost(costs[cheapest])
    return f"{cheapest.label} needs only {cost}, but {exclusions[cheapest.label]}."


def _list_cautions(pooled: Section, machines: list[Section]) -> list[str]:
    finished = [row for row in pooled.rows if row.results]
    seed_count = min((len(row.results) for row in finished), default=_RECOMMENDED_SEED_COUNT)
    failed = dict.fromkeys(row.label for each in machines for row in each.rows if row.failures)
    is_shared = any(each.identity.hardware.shared for each in machines)
    seeds = f"Rows have as few as {seed_count} finished seed{'s' * (seed_count > 1)}"
    unconverged = [row.label for row in finished if row.unconverged_count]
    cautions = [
        "The graph is synthetic, so its scores say nothing about real data." * pooled.is_synthetic,
        f"{seeds}, and a test needs {MIN_SEED_COUNT}." * (seed_count < MIN_SEED_COUNT),
        f"{seeds}, so only large differences can show."
        * (MIN_SEED_COUNT <= seed_count < _RECOMMENDED_SEED_COUNT),
        format_list("Some runs did not finish", failed),
        format_list("A limit stopped these before they converged", unconverged),
        f"The rows differ in {', '.join(pooled.mixed_options)} too." * bool(pooled.mixed_options),
        describe_tuning(pooled) * pooled.has_unequal_tuning,
        "No row was tuned." * (not any(row.tuning for row in pooled.rows)),
        "The rows use different layers, which can matter more than sampling."
        * (len({row.layer for row in finished}) > 1),
        "Scores are pooled over unlike machines. Time and memory are not." * (len(machines) > 1),
        "Other runs shared the machine, which makes times longer and less steady." * is_shared,
        describe_missing_fields(pooled),
    ]
    return list(filter(None, cautions))


def _format_test(row: Row) -> str:
    return format_mean(row.get_mean("test_score"), row.get_sd("test_score")).text


def _join_sentences(sentences: Iterable[str]) -> str:
    return " ".join(filter(None, sentences))
