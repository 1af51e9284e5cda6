"""What the audit's statistical tests have in common."""

from collections.abc import Iterator
from itertools import islice
from typing import Literal

import numpy as np

from harness.audit.config import iterate_epoch
from harness.audit.sequential import SequentialTest
from harness.plugin.block import Batch
from harness.plugin.rng import Rng
from harness.training.trainer import Trainer

Kind = Literal["entry", "row", "block", "output", "segment", "batch", "loss"]
# A kind of statistic, and a layer numbered from 1 at the input. The loss has layer 0.
Key = tuple[Kind, int]
# Each statistic's deviations and masses, with one row per draw.
Statistics = dict[Key, tuple[np.ndarray, np.ndarray]]


class Trial:
    """Independent draws from one prepared method on one graph, and the tests on them.

    The batches of an epoch depend on each other, so a draw is a sum over one epoch's batches.
    """

    round_size = 250
    # None stands for the whole epoch.
    batches_per_draw: int | None = 8
    max_tests_per_layer = 3

    def __init__(self, trainer: Trainer, location: str, alpha: float) -> None:
        self.trainer, self.location, self._alpha = trainer, location, alpha
        self.layers = [n for n, layer in enumerate(trainer.model.layers, 1) if layer.aggregates]
        self.draws = 0
        self.tests: dict[Key, SequentialTest] = {}
        # By layer, the first draw that differed from the exact value.
        self.deviations: dict[int, str] = {}
        # A weight outside the operator's support, which no unbiased estimator can draw.
        self.support_violation: str | None = None
        self._rng = Rng(trainer.method.seed, f"audit/{type(self).__name__}", trainer.task.device)

    def draw_statistics(self, draws: int) -> Statistics:
        """Draw without testing. This still records deviations and support violations."""
        raise NotImplementedError

    def describe_bias(self, key: Key, column: int) -> str:
        raise NotImplementedError

    def run_round(self) -> None:
        statistics = self.draw_statistics(self.round_size)
        self.draws += self.round_size
        # A statistic that a round omits is no longer tested.
        self.tests = {key: self.tests[key] for key in statistics if key in self.tests}
        for key, (deviations, masses) in statistics.items():
            if key in self.tests:
                self.tests[key].add(deviations, masses)
            else:
                alpha = self._alpha / (self.max_tests_per_layer * max(len(self.layers), 1))
                self.tests[key] = SequentialTest(deviations, masses, alpha)

    def get_detectable_bias(self, key: Key) -> float:
        """Return the bias that is ruled out. A layer that never sampled here is no evidence."""
        is_tested = key in self.tests and key[1] in self.deviations
        return self.tests[key].detectable_bias if is_tested else np.inf

    def find_bias(self) -> str | None:
        """Describe the narrowest statistic that is shown to be biased, if any."""
        if self.support_violation:
            return self.add_location(self.support_violation)
        for key in sorted(self.tests, key=lambda key: key[0] not in ("entry", "batch")):
            evidence = self.tests[key].evidence
            if evidence.max(initial=0) > 1:
                finding = self.describe_bias(key, int(evidence.argmax()))
                return self.add_location(f"{finding} in {self.draws:,} draws")
        return None

    def add_location(self, finding: str) -> str:
        return f"{finding}, on {self.location}"

    def iterate_batches(self, draws: int) -> Iterator[tuple[int, Batch]]:
        for draw in range(draws):
            batches = iterate_epoch(self.trainer.method, self._rng)
            for batch in islice(batches, self.batches_per_draw):
                yield draw, batch


def scatter_sum(
    rows: np.ndarray, columns: np.ndarray, values: np.ndarray, shape: tuple[int, int]
) -> np.ndarray:
    """Return a dense matrix in which each value is added at its row and column."""
    flat = np.bincount(rows * shape[1] + columns, values, minlength=shape[0] * shape[1])
    return flat.reshape(shape)
