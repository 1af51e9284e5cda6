"""Calibrating a sampler to a given mean work per step.

Pilot runs draw batches and count their work as the trainer does. They train nothing and read no
label. They use the run's own seed, so a short run repeats their batches exactly.
"""

import math
from copy import copy
from dataclasses import fields, replace
from statistics import fmean, stdev
from typing import Any, NamedTuple, cast, get_args

from harness.errors import PluginError, UnsupportedError, UsageError
from harness.nn.binding import configure_method
from harness.plugin.method import Method
from harness.plugin.rng import Rng
from harness.plugin.settings import get_setting_types
from harness.records.labels import BUDGET_OPTIONS
from harness.tasks.task import Task
from harness.training.defaults import ResolvedProtocol
from harness.training.trainer import Trainer

BUDGET_TOLERANCE = 0.03
# The search aims at this relative error, and a pilot at this standard error. The rest of
# BUDGET_TOLERANCE is left for the noise of the run's own mean.
_TARGET_ERROR = 0.005
_MIN_PILOT_EPOCHS, _MAX_PILOT_STEPS = 10, 256
_MAX_PILOTS, _MAX_ITERATIONS = 30, 60
# Work has saturated if this many doublings of the size do not change it.
_SATURATION_DOUBLINGS = 3


class _Pilot(NamedTuple):
    value: Any
    work: float
    standard_error: float


def get_size_setting(method: Method | type[Method]) -> str | None:
    """Return the name of the setting that controls the method's work, if it declares one."""
    kind: Any = method if isinstance(method, type) else type(method)
    names = [entry.name for entry in fields(kind)]
    if "size_setting" in names or not isinstance(kind.size_setting, str):
        return None  # A plugin may use that name for a setting or a function of its own.
    if kind.size_setting not in names:
        raise PluginError(f"size_setting={kind.size_setting!r} is not one of the settings {names}")
    return kind.size_setting


def ignores_budget(method: Method) -> bool:
    """Return whether the method runs unchanged under a budget, as the baselines do."""
    return not {"baseline", "reference"}.isdisjoint(method.roles)


def calibrate_method(task: Task, method: Method, recipe: ResolvedProtocol, seed: int) -> Method:
    """Return the configured method, with its size setting chosen to meet the recipe's budget."""
    options = [option for option in BUDGET_OPTIONS if getattr(recipe, option)]
    if not options or ignores_budget(method):
        return method
    if len(options) > 1:
        raise UnsupportedError("one setting cannot meet both nodes_per_step and edges_per_step")
    if (name := get_size_setting(method)) is None:
        raise UnsupportedError("it declares no size_setting, so no budget can be applied to it")
    # Whatever is cached on a graph, or by its identity, must not shorten the run's preparation.
    view = task.train_view._replace(graph=copy(task.train_view.graph))
    pilot_task = replace(cast(Any, task), train_view=view)
    search = _SizeSearch(pilot_task, method, recipe, seed, name, options[0])
    value = search.find_value()
    from harness.kernels.cpu.arrays import clear_lookup_tables  # Its import loads the kernels.

    clear_lookup_tables()  # Otherwise the run's memory peak would omit them.
    return search.configure(value)


class _SizeSearch:
    """Searches for a factor on the setting's initial value, so a tuple keeps its proportions."""

    def __init__(
        self,
        task: Task,
        method: Method,
        recipe: ResolvedProtocol,
        seed: int,
        name: str,
        option: str,
    ) -> None:
        self.task, self.method, self.recipe, self.seed, self.name = task, method, recipe, seed, name
        self.budget: int = getattr(recipe, option)
        self.unit = option.removesuffix("_per_step")
        kind: Any = type(method)
        self.limits = next(entry.metadata for entry in fields(kind) if entry.name == name)
        self.is_fractional = getattr(kind, "accepts_fractional_size", False) or _contains_float(
            get_setting_types(kind)[name]
        )
        # `prepare` fills in a default that depends on the graph.
        prepared = Trainer(task, configure_method(method, recipe), recipe, seed).method
        initial = getattr(prepared, name)
        self.is_tuple = isinstance(initial, tuple | list)
        self.initial = tuple(initial) if self.is_tuple else (initial,)
        if not all(hasattr(size, "__float__") and size > 0 for size in self.initial):
            raise UnsupportedError(f"its size_setting must be positive, and {name} is {initial!r}")
        self.pilots: dict[Any, _Pilot] = {}

    def configure(self, value: Any) -> Method:
        resized: Any = copy(self.method)
        setattr(resized, self.name, value)
        try:
            return configure_method(resized, self.recipe)
        except UsageError as error:
            raise UnsupportedError(f"calibration needs {self._format(value)}: {error}") from error

    def find_value(self) -> Any:
        error = self._compute_error(0)
        if abs(error) > _TARGET_ERROR:
            # Work falls as a setting such as the number of parts grows. One probe tells.
            probe = -1 if error > 0 and self._get_value(-1) != self._get_value(0) else 1
            direction = -1 if (self._compute_error(probe) - error) * probe < -0.1 else 1
            step = -direction if error > 0 else direction
            if bracket := self._find_bracket(step):
                self._refine_bracket(*bracket)
            elif error < 0:
                self._find_bracket(-step)  # The message gives both ends of the range.
        best = min(self.pilots.values(), key=lambda pilot: abs(pilot.work - self.budget))
        if abs(best.work - self.budget) + 2 * best.standard_error > BUDGET_TOLERANCE * self.budget:
            raise UnsupportedError(self._describe_failure())
        return best.value

    def _find_bracket(self, step: int) -> tuple[float, float] | None:
        """Double (`step` 1) or halve (-1) the size until the work passes the budget, if it does."""
        errors = [self._compute_error(0)]
        for exponent in range(step, step * _MAX_PILOTS, step):
            if self._get_value(exponent) == self._get_value(exponent - step):
                return None
            errors.append(self._compute_error(exponent))
            if errors[-1] * errors[0] <= 0:
                return exponent - step, exponent
            recent = errors[-1 - _SATURATION_DOUBLINGS :]
            is_flat = len(recent) > _SATURATION_DOUBLINGS and (
                abs(recent[-1] - recent[0]) < _TARGET_ERROR
            )
            if step > 0 and is_flat:
                return None
        return None

    def _refine_bracket(self, first: float, second: float) -> None:
        """Regula falsi on a log-log scale, where work is nearly linear in size."""
        for _ in range(_MAX_ITERATIONS):
            errors = self._compute_error(first), self._compute_error(second)
            if min(map(abs, errors)) <= _TARGET_ERROR or len(self.pilots) >= _MAX_PILOTS:
                return
            fraction = min(max(errors[0] / (errors[0] - errors[1]), 0.1), 0.9)
            middle = first + fraction * (second - first)
            if self._compute_error(middle) * errors[0] > 0:
                first = middle
            else:
                second = middle

    def _compute_error(self, exponent: float) -> float:
        """Return log(work / budget) at 2 ** exponent times the initial size."""
        value = self._get_value(exponent)
        if value not in self.pilots:
            self.pilots[value] = self._run_pilot(value)
        return math.log(max(self.pilots[value].work, 1e-9) / self.budget)

    def _get_value(self, exponent: float) -> Any:
        low, below = self.limits.get("low"), self.limits.get("below") or math.inf
        sizes = [float(size) * 2**exponent for size in self.initial]
        if self.is_fractional:
            sizes = [float(f"{min(max(size, low or 0), 0.9999 * below):.4g}") for size in sizes]
        else:
            sizes = [round(min(max(size, low or 1), below - 1)) for size in sizes]
        return tuple(sizes) if self.is_tuple else sizes[0]

    def _run_pilot(self, value: Any) -> _Pilot:
        """Count whole epochs, since an epoch's last batch may be smaller than the others."""
        trainer = Trainer(self.task, self.configure(value), self.recipe, self.seed)
        rng = Rng(self.seed, "batches", trainer.method.graph.device)
        totals, step_counts = list[int](), list[int]()
        while True:
            total = step_count = 0
            for batch in trainer.draw_batches(rng):
                step = trainer.loader.load_step(batch)
                total += int(getattr(step.work, self.unit))
                step_count += len(step.targets) > 0
            totals.append(total)
            step_counts.append(step_count)
            epoch_count, total_steps = len(totals), max(sum(step_counts), 1)
            work = sum(totals) / total_steps
            if epoch_count == self.recipe.epochs:  # These are all of the run's batches.
                return _Pilot(value, work, 0)
            residuals = [x - work * count for x, count in zip(totals, step_counts, strict=True)]
            spread = stdev(residuals) / max(fmean(step_counts), 1) if epoch_count > 1 else 0
            error = spread / math.sqrt(epoch_count)
            is_precise = epoch_count >= _MIN_PILOT_EPOCHS and error <= _TARGET_ERROR * work
            if is_precise or max(total_steps, epoch_count) >= _MAX_PILOT_STEPS:
                return _Pilot(value, work, min(error, _TARGET_ERROR * work))

    def _describe_failure(self) -> str:
        def describe(pilot: _Pilot) -> str:
            return f"{pilot.work:,.0f} at {self._format(pilot.value)}"

        pilots = sorted(self.pilots.values(), key=lambda pilot: pilot.work)
        smaller = [pilot for pilot in pilots if pilot.work < self.budget]
        larger = pilots[len(smaller) :]
        subject = f"{self.budget:,} {self.unit} a step"
        if smaller and larger:
            hint = "" if self.is_fractional else f"; {self.name} takes only whole numbers"
            return (
                f"{subject} cannot be met within {BUDGET_TOLERANCE:.0%}: the nearest are "
                f"{describe(smaller[-1])} and {describe(larger[0])}{hint}"
            )
        end = describe(smaller[-1]) if smaller else f"at least {describe(larger[-1])}"
        has_batch_size = self.name != "batch_size" and hasattr(self.method, "batch_size")
        hint = "; batch_size moves that range" * has_batch_size
        return f"{subject} is outside its range, from {describe(pilots[0])} to {end}{hint}"

    def _format(self, value: Any) -> str:
        sizes = value if self.is_tuple else [value]
        return f"{self.name}={'/'.join(f'{size:g}' for size in sizes)}"


def _contains_float(kind: Any) -> bool:
    return kind is float or any(map(_contains_float, get_args(kind)))
