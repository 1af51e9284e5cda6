"""When training ends."""

from statistics import fmean

from harness.training.defaults import ResolvedProtocol
from harness.training.trainer import Trainer
from harness.training.validation import Validation

# A validation is a gain if it beats the last gain by more than this many points.
MIN_GAIN = 0.1
# A run has converged when it has had no gain for all of: this many steps, this many epochs, and
# this fraction of the steps that led to its last gain.
MIN_STALLED_STEPS, MIN_STALLED_EPOCHS, MIN_STALLED_FRACTION = 100, 3, 0.5
# A falling validation loss counts as a gain under stop_on="loss", and otherwise while the score is
# no better than a constant's.
_MIN_RELATIVE_LOSS_GAIN = 0.01
_MAX_EPOCHS_WITHOUT_STEP = 200
# The validations that stop_on="mean-loss" averages, unless `patience` is set.
DEFAULT_LOSS_WINDOW = 10


class StoppingRule:
    """Early stopping, by `patience` if that is set, within the limits on epochs and steps."""

    def __init__(self, recipe: ResolvedProtocol) -> None:
        self.recipe, self.has_converged = recipe, False
        self._last_gain: Validation | None = None
        self._num_stalled_validations = 0
        self._losses: list[float] = []

    def update(self, validation: Validation) -> None:
        if self._is_gain(validation):
            self._last_gain, self._num_stalled_validations = validation, 0
        else:
            self._num_stalled_validations += 1
        if self.recipe.stop_on == "mean-loss":
            self._losses.append(validation.loss)
            self.has_converged = self._exceeds_mean_loss()
        elif self.recipe.patience:
            self.has_converged = self._num_stalled_validations >= self.recipe.patience
        else:
            assert self._last_gain is not None
            now, gain = validation.progress, self._last_gain.progress
            self.has_converged = (
                now.steps >= self._get_convergence_steps()
                and now.epoch - gain.epoch >= MIN_STALLED_EPOCHS
            )

    def should_stop(self, trainer: Trainer) -> bool:
        # `epochs` alone asks for exactly that many.
        stops_early = self.recipe.patience or not self.recipe.epochs
        return self.has_reached_limit(trainer) or bool(stops_early and self.has_converged)

    def has_reached_limit(self, trainer: Trainer) -> bool:
        is_stuck = trainer.steps == 0 and trainer.epochs >= _MAX_EPOCHS_WITHOUT_STEP
        return is_stuck or self._get_limit_fraction(trainer) >= 1

    def estimate_fraction_done(self, trainer: Trainer) -> float:
        by_limit = self._get_limit_fraction(trainer)
        if self.recipe.epochs or self._last_gain is None:
            return min(by_limit, 1)
        return min(max(by_limit, trainer.steps / self._get_convergence_steps()), 1)

    def _get_limit_fraction(self, trainer: Trainer) -> float:
        limits = (trainer.epochs, self.recipe.epochs), (trainer.steps, self.recipe.max_steps)
        return max((count / limit for count, limit in limits if limit), default=0)

    def _get_convergence_steps(self) -> float:
        steps = self._last_gain.progress.steps if self._last_gain else 0
        return steps + max(MIN_STALLED_STEPS, MIN_STALLED_FRACTION * steps)

    def _exceeds_mean_loss(self) -> bool:
        """Whether the mean of the last two losses exceeds that of the window before the last."""
        losses, window = self._losses, self.recipe.patience or DEFAULT_LOSS_WINDOW
        return len(losses) > window + 1 and fmean(losses[-2:]) > fmean(losses[-window - 1 : -1])

    def _is_gain(self, validation: Validation) -> bool:
        if (last := self._last_gain) is None:
            return True
        if self.recipe.patience:
            return validation.rank > last.rank
        if validation.loss < (1 - _MIN_RELATIVE_LOSS_GAIN) * last.loss:
            return True
        return not validation.selects_on_loss and validation.score > last.score + MIN_GAIN
