"""The search for one method's settings on one data set, and running searches side by side."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import takewhile
from pathlib import Path
from statistics import fmean
from time import monotonic

from harness.errors import UsageError
from harness.records import Record
from harness.sweep.executor import Executor
from harness.sweep.grid import GridPoint
from harness.sweep.job import RunSpec
from harness.sweep.progress import ProgressDisplay
from harness.sweep.tuning.space import SearchSpace, propose_values
from harness.sweep.tuning.trials import (
    FIRST_TRIAL_SEED,
    Budget,
    Trial,
    Values,
    read_journal,
    select_finalists,
    select_winner,
    write_journal,
)


class Search:
    """Call `get_next_specs` and `add_results` in turn. The first trial is the defaults."""

    def __init__(self, point: GridPoint, spec: RunSpec, budget: Budget, seed: int) -> None:
        """`point` has one data set and one method, and `spec` is any of its runs."""
        self.point, self.spec, self.budget, self._seed = point, spec, budget, seed
        fixed = point.choices[0].fixed_settings
        trial_spec = replace(spec, validation_only=True)
        self._space = SearchSpace(trial_spec, point.protocol, fixed, budget.search_model)
        self.trials: list[Trial] = []
        # What is running: the values of a new trial, or a finalist.
        self._pending: Values | Trial = {}

    @property
    def name(self) -> str:
        """Identifies what is tuned, whatever the code, the data's content and the budget."""
        ignored = dict.fromkeys(("hardware", "data_digest", "source_digest"))
        fixed = sorted(self.point.choices[0].fixed_settings)
        return f"{self.spec.identity.method[:64]}-{_hash(self._get_identity() | ignored, fixed)}"

    @property
    def counted_trials(self) -> Sequence[Trial]:
        return self.budget.truncate_trials(self.trials)

    @property
    def is_confirming(self) -> bool:
        return isinstance(self._pending, Trial)

    @property
    def winner_index(self) -> int:
        return select_winner(self.counted_trials, self.budget.confirm_seeds)

    def load_journal(self, directory: Path, conditions: object, retry: bool) -> None:
        """Resumes from the trials with the same code, data, space and `conditions`."""
        identity = self._get_identity() | {"seed": self._seed, "hardware": None}
        key = _hash(identity, self._space.declared, self.budget.repeats, conditions)
        self._journal = directory / f"{self.spec.identity.method[:64]}-{key}.json"
        self.trials = read_journal(self._journal)
        if retry:  # The later trials were chosen in view of the failure, so they go too.
            self.trials = list(takewhile(lambda trial: trial.status == "ok", self.trials))
            for trial in self.trials:
                if None in trial.confirm_scores:
                    trial.confirm_scores = []

    def get_next_specs(self) -> list[RunSpec]:
        """The runs of the next trial or confirmation, or none if the search is finished."""
        if self.spec.unsupported_reason:
            self.trials = [Trial({}, "n/a", None, 0, self.spec.unsupported_reason)]
            return []
        return self._propose_trial() or self._confirm_finalist()

    def add_results(self, records: Sequence[Record], seconds: float) -> None:
        records = sorted(records, key=lambda record: record.identity.seed)
        scores = [record.result.valid_score if record.result else None for record in records]
        if isinstance(self._pending, Trial):
            self._pending.confirm_scores = scores
        else:
            values = self._pending or self._space.get_effective_values(records[0])
            outcome = next((record for record in records if record.result is None), records[0])
            score = fmean(score or 0 for score in scores) if outcome.result else None
            self.trials.append(Trial(values, outcome.status, score, seconds, outcome.message))
        write_journal(self._journal, self.trials)

    def get_trial_values(self, index: int) -> Values:
        """The values that trial `index` ran with."""
        return self._space.fit_to_depth(self.trials[index].values)

    def get_confirmed_score(self, index: int) -> float | None:
        scores = self.trials[index].confirm_scores[: self.budget.confirm_seeds]
        is_finalist = index in select_finalists(self.counted_trials)
        is_confirmed = is_finalist and scores and None not in scores
        return fmean(score or 0 for score in scores) if is_confirmed else None

    def _get_identity(self) -> dict[str, object]:
        """Without the default task, which the names in earlier winners' files do not cover."""
        values = asdict(self.spec.identity).items()
        return {name: value for name, value in values if (name, value) != ("task", "node")}

    def format_summary(self) -> str:
        identity, trials, index = self.spec.identity, self.counted_trials, self.winner_index
        layer = f", layer {self.spec.protocol.layer}" * bool(self.spec.protocol.layer)
        title = (
            f"{identity.dataset}{' (synthetic)' * self.spec.synthetic}, {identity.method}{layer}"
        )
        if trials[index].valid_score is None:
            return f"{title}: no trial of {len(trials)} finished, so it keeps its defaults"
        winner, defaults = (
            self.get_confirmed_score(i) or trials[i].valid_score for i in (index, 0)
        )
        baseline = trials[0].status if defaults is None else f"{defaults:.1f}"
        return (
            f"{title}: trial {index + 1} of {len(trials)} wins with validation {winner:.1f} "
            f"(defaults: {baseline})"
        )

    def _propose_trial(self) -> list[RunSpec]:
        while not self.budget.is_exhausted(self.trials):
            values: Values | None = {}
            if self.trials:
                candidates = self._space.list_candidates(self.trials[0].values)
                values = propose_values(candidates, self.trials, self._seed)
            if values is None:
                break
            try:
                self._pending = values
                return self._create_specs(values, FIRST_TRIAL_SEED, self.budget.repeats)
            except UsageError as error:
                self.trials.append(Trial(values, "failed", None, 0, str(error)))
                write_journal(self._journal, self.trials)
        return []

    def _confirm_finalist(self) -> list[RunSpec]:
        finalists, seed_count = select_finalists(self.counted_trials), self.budget.confirm_seeds
        for index in finalists if len(finalists) > 1 else ():
            if len((trial := self.trials[index]).confirm_scores) < seed_count:
                self._pending = trial
                first_seed = FIRST_TRIAL_SEED + self.budget.repeats
                return self._create_specs(trial.values if index else {}, first_seed, seed_count)
        return []

    def _create_specs(self, values: Values, first_seed: int, count: int) -> list[RunSpec]:
        spec, seeds = self._space.apply_values(values), range(first_seed, first_seed + count)
        return [replace(spec, identity=replace(spec.identity, seed=seed)) for seed in seeds]


def run_searches(searches: Sequence[Search], executor: Executor, progress: bool) -> None:
    """No search has two trials at once, so the number of workers changes no proposal."""
    active = list(searches)
    while batches := {search: specs for search in active if (specs := search.get_next_specs())}:
        active = list(batches)
        counts = [len(search.trials) for search in active if not search.is_confirming]
        with ProgressDisplay(sum(map(len, batches.values())), progress) as display:
            if counts:
                display.print_line(f"Trial {min(counts) + 1} (budget: {active[0].budget})")
            else:
                display.print_line("Confirming a finalist on further seeds")
            _run_round(batches, executor, display)


def _run_round(
    batches: dict[Search, list[RunSpec]], executor: Executor, display: ProgressDisplay
) -> None:
    owners = {id(spec): search for search, specs in batches.items() for spec in specs}
    start_times: dict[int, float] = {}
    records: defaultdict[Search, list[Record]] = defaultdict(list)
    seconds: defaultdict[Search, float] = defaultdict(float)

    def on_progress(spec: RunSpec, fraction: float) -> None:
        start_times.setdefault(id(spec), monotonic())
        display.update_run(spec, fraction)

    specs = [spec for batch in batches.values() for spec in batch]
    for spec, (record, _) in executor.run(specs, on_progress):
        search = owners[id(spec)]
        records[search].append(record)
        elapsed_s = monotonic() - start_times[id(spec)]  # For a run that has no clock of its own.
        seconds[search] += record.result.total_s if record.result else elapsed_s
        if len(records[search]) == len(batches[search]):
            search.add_results(records[search], seconds[search])
        display.finish_run(spec, record)


def _hash(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
