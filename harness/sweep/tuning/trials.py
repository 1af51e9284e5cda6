"""A search's trials: their budget, their journal file, and the choice of the winner."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import msgspec

from harness.errors import UsageError
from harness.records.atomic import write_output

DEFAULT_TRIALS = 20
DEFAULT_CONFIRM_SEEDS = 5
# How many trials besides the defaults are confirmed.
FINALIST_COUNT = 3
MAX_SEEDS = 1000
# Trials take their seeds from here on, and the winners are scored on those below.
FIRST_TRIAL_SEED = 1_000_000

# By "protocol.NAME" or "settings.NAME", each as an experiment file would give it.
type Values = dict[str, Any]


@dataclass
class Trial:
    values: Values
    status: str
    valid_score: float | None
    seconds: float
    message: str = ""
    # A finalist's validation scores on further seeds. None is a run that did not finish.
    confirm_scores: list[float | None] = field(default_factory=list)


@dataclass(frozen=True)
class Budget:
    """For one method on one data set. A trial is `repeats` runs."""

    trials: int | None
    seconds: float | None
    repeats: int
    confirm_seeds: int
    search_model: bool = False

    def __post_init__(self) -> None:
        if self.trials is not None and self.seconds is not None:
            raise UsageError("give a budget in trials or in seconds, not both")
        if self.trials is not None and not (isinstance(self.trials, int) and self.trials >= 1):
            raise UsageError(f"trials={self.trials} is impossible; give a whole number from 1")
        for name, least in ("repeats", 1), ("confirm_seeds", 0):
            if not (isinstance(count := getattr(self, name), int) and least <= count <= MAX_SEEDS):
                raise UsageError(f"{name}={count} is impossible; give {least} to {MAX_SEEDS}")
        if self.seconds is not None and not 0 < self.seconds < math.inf:
            raise UsageError(f"seconds={self.seconds} is impossible; give a number above 0")

    def __str__(self) -> str:
        amount = self.seconds or self.trials or DEFAULT_TRIALS
        text = f"{amount:g} {'second' if self.seconds else 'trial'}{'s' * (amount != 1)}"
        text += f", {self.repeats} seeds a trial" * (self.repeats > 1)
        return text + ", model searched" * self.search_model

    def is_exhausted(self, trials: Sequence[Trial]) -> bool:
        if self.seconds:
            return sum(trial.seconds for trial in trials) >= self.seconds
        return len(trials) >= (self.trials or DEFAULT_TRIALS)

    def truncate_trials(self, trials: Sequence[Trial]) -> Sequence[Trial]:
        """The trials that count. One that ends over the budget does not, unless it is the first."""
        if self.seconds:
            totals = accumulate(trial.seconds for trial in trials)
            return trials[: max(1, sum(total <= self.seconds for total in totals))]
        return trials[: self.trials or DEFAULT_TRIALS]


def select_finalists(trials: Sequence[Trial]) -> list[int]:
    """The indices of the defaults (trial 0) and of the best other trials, if they finished."""
    scores = {i: t.valid_score for i, t in enumerate(trials) if t.valid_score is not None}
    ranked = sorted(scores.keys() - {0}, key=lambda index: (-scores[index], index))
    return [0] * (0 in scores) + ranked[:FINALIST_COUNT]


def select_winner(trials: Sequence[Trial], seed_count: int) -> int:
    """The winner's index. The search's own scores are biased by selection, so new seeds decide.

    The defaults win unless a finalist's mean gain over them exceeds its standard error.
    """
    finalists = select_finalists(trials)
    confirmed = {}
    for index in finalists:
        scores = [score for score in trials[index].confirm_scores[:seed_count] if score is not None]
        if len(scores) == seed_count > 0:
            confirmed[index] = scores
    if not confirmed:
        return max(finalists, key=lambda index: trials[index].valid_score or 0, default=0)
    best = max(confirmed, key=lambda index: fmean(confirmed[index]))
    if 0 not in confirmed or seed_count == 1:
        return best
    gains = [new - old for new, old in zip(confirmed[best], confirmed[0], strict=True)]
    return best if fmean(gains) > stdev(gains) / math.sqrt(seed_count) else 0


def read_journal(path: Path) -> list[Trial]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=list[Trial])
    except FileNotFoundError:
        return []
    except (OSError, ValueError, RecursionError):
        logging.getLogger("harness").warning(f"{path} is damaged, so its search starts again")
        return []


def write_journal(path: Path, trials: list[Trial]) -> None:
    write_output(path, msgspec.json.format(msgspec.json.encode(trials), indent=1))
