"""A table row: the runs of one configuration, and their statistics over seeds."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from harness.records import Record, Result
from harness.records.frame import get_measurement
from harness.records.labels import BUDGET_OPTIONS
from harness.report.paired import (
    ROUNDING_TOLERANCE,
    Estimate,
    compute_mean,
    compute_sd,
    estimate_difference,
)

# The requested work per step, as (option, value) pairs. Empty without a budget.
type Budget = tuple[tuple[str, float], ...]

_NUMBER = re.compile(r"((?:(?<==)-)?[0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?)")


@dataclass(frozen=True, eq=False)
class Row:
    """One configuration of one method. A statistic for which no seed has a value is NaN."""

    records: list[Record]
    # Unique within a section.
    label: str
    # The same for this configuration on all data sets.
    overview_label: str
    # Without the layer, the budget and the ranks, for tables that have columns for them.
    short_label: str
    # The same model trained exactly, and the row of the method that the user chose as baseline.
    exact: "Row | None" = None
    baseline: "Row | None" = None

    @cached_property
    def results(self) -> dict[int, Result]:
        """The finished runs, by seed."""
        finished = (run for run in self.records if run.status == "ok")
        return {run.identity.seed: run.result for run in finished if run.result}

    @cached_property
    def timed_results(self) -> dict[int, Result]:
        """The runs without CPU contention, or all runs if each had it."""
        undelayed = {seed: each for seed, each in self.results.items() if not each.cpu_contention}
        return undelayed or self.results

    @cached_property
    def representative(self) -> Record:
        """A finished run if there is one, since only those record all resolved settings."""
        return min(self.records, key=lambda run: run.status != "ok")

    @property
    def method(self) -> str:
        return self.representative.identity.method

    @property
    def layer(self) -> str:
        run = self.representative
        return run.layer or run.identity.protocol.get("layer") or ""

    @cached_property
    def budget(self) -> Budget:
        protocol = self.representative.identity.protocol
        return tuple((name, protocol[name]) for name in BUDGET_OPTIONS if protocol.get(name))

    @property
    def world_size(self) -> int:
        return self.representative.identity.protocol.get("world_size", 1)

    @property
    def resources(self) -> tuple[Budget, int]:
        """A table's rows compete only with those that have the same budget and ranks."""
        return self.budget, self.world_size

    @property
    def override_count(self) -> int:
        identity = self.representative.identity
        return len(identity.settings) + len(identity.protocol)

    @cached_property
    def tuning(self) -> str:
        return max(run.tuning for run in self.records)

    @cached_property
    def failures(self) -> Counter[str]:
        statuses = sorted(run.status for run in self.records)
        return Counter(status for status in statuses if status not in ("ok", "n/a"))

    @cached_property
    def is_scored(self) -> bool:
        return bool(self.get_values("valid_score") and self.get_values("test_score"))

    @cached_property
    def unconverged_count(self) -> int:
        return sum(result.converged is False for result in self.results.values())

    @cached_property
    def contention_count(self) -> int:
        return sum(bool(result.cpu_contention) for result in self.results.values())

    @property
    def is_delayed(self) -> bool:
        """Whether every finished run had CPU contention, so that the times cannot be ranked."""
        return 0 < self.contention_count == len(self.results)

    @cached_property
    def beats_constant(self) -> bool | None:
        """Whether the validation score is above the constant predictor's, by more than noise.

        None if the records have no constant predictor.
        """
        constant = self.get_values("constant_valid_score")
        if not (constant and self.is_scored):
            return None
        gain = estimate_difference(self.get_values("valid_score"), constant)
        return gain.mean > ROUNDING_TOLERANCE and not gain.is_within_noise

    @cached_property
    def sort_key(self) -> tuple[object, ...]:
        """By resources, then baselines first, then by method, layer and settings."""
        is_baseline = "baseline" in self.representative.roles
        layer, label = split_numbers(self.layer), split_numbers(self.label)
        return self.resources, not is_baseline, self.method, layer, label

    def get_values(self, measurement: str) -> dict[int, float]:
        """The finite values by seed. Times, whose names end in `_s`, come from `timed_results`."""
        results = self.timed_results if measurement.endswith("_s") else self.results
        values = ((seed, get_measurement(each, measurement)) for seed, each in results.items())
        return {seed: value for seed, value in values if value is not None and math.isfinite(value)}

    def get_mean(self, measurement: str) -> float:
        return compute_mean(self.get_values(measurement).values())

    def get_sd(self, measurement: str) -> float:
        return compute_sd(self.get_values(measurement).values())

    def get_max(self, measurement: str) -> float:
        return max(self.get_values(measurement).values(), default=math.nan)

    def get_protocol_values(self, name: str) -> list[str]:
        """The values of a protocol option in the finished runs, or else in the others."""
        runs = [run for run in self.records if run.status == self.representative.status]
        return sorted({str(run.protocol[name]) for run in runs if name in run.protocol})

    def get_times_to(self, target: float) -> dict[int, float]:
        """The time of each timed seed that reached the validation score `target`."""
        times = ((seed, _find_time_to(each, target)) for seed, each in self.timed_results.items())
        return {seed: seconds for seed, seconds in times if seconds is not None}

    def count_misses(self, target: float) -> int:
        return sum(_find_time_to(result, target) is None for result in self.results.values())

    def compare_with(self, other: "Row | None", score: str = "test_score") -> Estimate:
        """This row's score minus `other`'s. NaN if `other` is None or this row."""
        if other is None or other.label == self.label:
            return Estimate(math.nan, math.nan)
        return estimate_difference(self.get_values(score), other.get_values(score))


def split_numbers(text: str) -> list[str | float]:
    """A sort key under which the numbers in `text` compare as numbers."""
    return [float(part) if index % 2 else part for index, part in enumerate(_NUMBER.split(text))]


def format_budget(budget: Budget) -> str:
    return ", ".join(f"{value:,.0f} {name.removesuffix('_per_step')}" for name, value in budget)


def _find_time_to(result: Result, target: float) -> float | None:
    points = zip(result.curve.seconds, result.curve.valid_score, strict=True)
    threshold = target - ROUNDING_TOLERANCE
    return next((seconds for seconds, score in points if score >= threshold), None)
