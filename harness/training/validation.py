"""When validation runs, and the learning curve and best weights that it gives.

Validation interrupts no epoch. The weights are instead copied at geometrically spaced steps, and
those checkpoints are validated after training. The schedule counts multiply-adds and reads no
clock, so that a seed always selects the same weights.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from harness.data.disk import is_disk_enabled
from harness.errors import PluginError
from harness.records import Curve
from harness.records.record import CONVERGENCE_TOLERANCE
from harness.training.cost import VALIDATION_OVERHEAD
from harness.training.evaluation import Evaluator
from harness.training.memory import RunMeter, copy_to_disk
from harness.training.sizes import parse_size
from harness.training.trainer import Trainer

# The ratio of steps between consecutive checkpoints. It bounds the error of a time to target.
CHECKPOINT_RATIO = 1.15
# An epoch is validated once training has cost this many validations since the last one.
_TRAINING_PER_VALIDATION = 2
# An expensive validation also waits until the steps have grown by this factor.
_MIN_STEP_RATIO = 1.03
# With `patience`, a validation of up to this many multiply-adds runs after every epoch.
CHEAP_VALIDATION = 2 * 10**9
# All validations together may cost this fraction of training.
_MAX_VALIDATION_FRACTION = 0.7
# The first aggregation is cached, and checkpoints are kept, only up to these sizes.
_MAX_CACHED_ELEMENTS, _MAX_CHECKPOINT_BYTES = 2**29, 2**25

type Weights = dict[str, Tensor]


class Progress(NamedTuple):
    """How far training had come."""

    steps: int
    epoch: int
    seconds: float
    loss: float


@dataclass(frozen=True)
class Validation:
    progress: Progress
    score: float
    # Computed if `selects_on_loss`, or while the score is no better than a constant's, where the
    # score would hide that a model learns.
    loss: float = 0.0
    selects_on_loss: bool = False

    @property
    def rank(self) -> tuple[float, float, int]:
        """Higher is better. Of equal validations, the first is the best."""
        first, second = (-self.loss, 0) if self.selects_on_loss else (self.score, -self.loss)
        return first, second, -self.progress.steps


class Validator:
    # The best validation so far, and after `finish` the one whose weights the model has.
    _best: Validation
    selected: Validation

    def __init__(self, trainer: Trainer, meter: RunMeter) -> None:
        self.trainer, self._meter, task = trainer, meter, trainer.task
        self.validations: list[Validation] = []
        self._checkpoints: dict[Progress, Weights] = {}
        self._last_steps = self._last_cost = self._validated_steps = 0
        # On disk the cache and the checkpoints take no memory, so a limit changes no score.
        limit = None if is_disk_enabled() else trainer.recipe.memory_limit
        with meter.exclude_evaluation(retains_memory=True):
            self.evaluator, self.sample = Evaluator(trainer), task.sample_validation()
            self.constant_score = task.score_constant(self.sample)
            features = self.evaluator.features
            is_small = features.num_rows * features.width <= _MAX_CACHED_ELEMENTS
            caches_input = is_small and not limit
            self._inference = self.evaluator.create_inference(self.sample.nodes, caches_input)
            self._best_weights = self._copy_weights()
        self.cost = VALIDATION_OVERHEAD + self._inference.estimate_cost()
        self._checkpoint_bytes = sum(x.nbytes for x in self._best_weights.values())
        max_bytes = _MAX_CHECKPOINT_BYTES
        if limit and task.device.type == "cpu":  # Checkpoints must not make a run exceed it.
            max_bytes = min(max_bytes, parse_size(limit) // 1000)
        self._saves_checkpoints = (
            self._checkpoint_bytes <= max_bytes and not trainer.recipe.validate_every
        )
        trainer.clock.charge("evaluate")

    def save_checkpoint_if_due(self) -> None:
        """Call it after each step."""
        trainer = self.trainer
        is_due = trainer.steps > self._last_steps * CHECKPOINT_RATIO
        if is_due and self._saves_checkpoints:
            trainer.synchronise()
            self._last_steps = trainer.steps
            if is_disk_enabled():
                weights = copy_to_disk(trainer.model.state_dict())
            else:
                self._meter.exclude_bytes(self._checkpoint_bytes)
                weights = self._copy_weights("cpu")
            self._checkpoints[self._get_progress(trainer.epochs + 1)] = weights

    def validate_if_due(self, is_last_epoch: bool) -> Validation | None:
        """Call it after each epoch."""
        trainer = self.trainer
        if trainer.steps == 0 and is_last_epoch:
            raise PluginError("no batch contained a training node")
        if not (is_last_epoch or self._is_due()) or trainer.steps == self._validated_steps:
            return None
        self._validated_steps, self._last_cost = trainer.steps, trainer.cost
        with self._meter.exclude_evaluation(retains_memory=not self.validations):
            validation = self._validate(self._get_progress(trainer.epochs))
        trainer.clock.charge("evaluate")
        return validation

    def finish(self) -> float:
        """Validate checkpoints, load the selected weights, and return the full validation score."""
        trainer, task, model = self.trainer, self.trainer.task, self.trainer.model
        uses_last = trainer.recipe.checkpoint == "last"
        last_weights = self._copy_weights() if uses_last else {}
        self.selected = self.validations[-1]
        while (progress := self._select_checkpoint()) is not None:
            model.load_state_dict(self._checkpoints.pop(progress))
            self._validate(progress)
        model.load_state_dict(last_weights if uses_last else self._best_weights)
        self.selected, inference = self.selected if uses_last else self._best, self._inference
        del self._inference, self._checkpoints
        if self.sample is task.valid and not task.tunes_threshold:
            return self.selected.score
        if self.sample is not task.valid:
            inference = self.evaluator.create_inference(task.valid.nodes)
        logits = self.evaluator.compute_logits(inference)
        if (offset := task.fit_logit_offset(logits, task.valid)) is not None:
            model.logit_offset = offset.to(task.device)
        return task.score_validation(logits, task.valid)

    def get_curve(self) -> Curve:
        validations = sorted(self.validations, key=lambda validation: validation.progress)
        steps, epochs, seconds, losses = zip(*(x.progress for x in validations), strict=True)
        scores = [validation.score for validation in validations]
        return Curve(list(epochs), list(steps), list(seconds), list(losses), scores)

    def _is_due(self) -> bool:
        trainer, recipe = self.trainer, self.trainer.recipe
        if recipe.validate_every:
            return trainer.epochs % recipe.validate_every == 0
        is_affordable = trainer.cost - self._last_cost >= _TRAINING_PER_VALIDATION * self.cost
        if self.cost <= CHEAP_VALIDATION:
            return is_affordable or recipe.patience is not None
        return is_affordable and trainer.steps >= _MIN_STEP_RATIO * self._validated_steps

    def _validate(self, progress: Progress) -> Validation:
        task, logits = self.trainer.task, self.evaluator.compute_logits(self._inference)
        score = task.score_validation(logits, self.sample)
        selects_on_loss = self.trainer.recipe.stop_on != "score"
        needs_loss = selects_on_loss or score <= self.constant_score
        loss = task.compute_validation_loss(logits, self.sample) if needs_loss else 0.0
        validation = Validation(progress, score, loss, selects_on_loss)
        if not self.validations or validation.rank > self._best.rank:
            self._best = validation
            for name, tensor in self.trainer.model.state_dict().items():
                self._best_weights[name].copy_(tensor)
        self.validations.append(validation)
        return validation

    def _select_checkpoint(self) -> Progress | None:
        """Return the checkpoint that best refines the curve before its maximum, within the budget.

        It bisects a gap between validations. The gap in which the run converges is always refined,
        and then those in which the score rises most.
        """
        points = sorted((x.progress.steps, x.score) for x in self.validations)
        level, gaps, running_best = self._best.score - CONVERGENCE_TOLERANCE, [], float("-inf")
        for (start, score), (stop, next_score) in pairwise([(0, running_best), *points]):
            running_best = max(running_best, score)
            inside = [progress for progress in self._checkpoints if start < progress.steps < stop]
            if inside and stop <= self._best.progress.steps:
                rise = next_score - max(running_best, self.constant_score)
                gaps.append((running_best < level <= next_score, rise, inside[len(inside) // 2]))
        if not gaps:
            return None
        is_required, _, progress = max(gaps)
        total_cost = (len(self.validations) + 1) * self.cost
        is_affordable = total_cost <= _MAX_VALIDATION_FRACTION * self.trainer.cost
        return progress if is_required or is_affordable else None

    def _get_progress(self, epoch: int) -> Progress:
        trainer = self.trainer
        seconds, loss = trainer.clock.get_training_seconds(), trainer.get_epoch_loss()
        return Progress(trainer.steps, epoch, round(seconds, 5), float(f"{loss:.5g}"))

    def _copy_weights(self, device: str | None = None) -> Weights:
        weights = self.trainer.model.state_dict()
        return {name: x.to(device or x.device, copy=True) for name, x in weights.items()}
