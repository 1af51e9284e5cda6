"""The training loop."""

from collections.abc import Callable
from dataclasses import dataclass

from harness.training.memory import RunMeter
from harness.training.stopping import StoppingRule
from harness.training.trainer import Trainer
from harness.training.validation import Validator

# Takes the estimated fraction of the run that is done.
type ProgressCallback = Callable[[float], None]


@dataclass(frozen=True)
class Fit:
    validator: Validator
    valid_score: float
    converged: bool


def fit_model(
    trainer: Trainer,
    meter: RunMeter | None = None,
    report_progress: ProgressCallback = lambda fraction: None,
) -> Fit:
    """Train until the stopping rule holds, and leave the selected weights in the model."""
    meter = meter or RunMeter()
    validator, stopping = Validator(trainer, meter), StoppingRule(trainer.recipe)
    trainer.enable_cuda_graphs()

    def after_step() -> None:
        validator.save_checkpoint_if_due()
        report_progress(stopping.estimate_fraction_done(trainer))

    while not stopping.should_stop(trainer):
        trainer.train_epoch(after_step)
        if validation := validator.validate_if_due(stopping.has_reached_limit(trainer)):
            stopping.update(validation)
    meter.end_training()
    trainer.loader.clear_cache()
    valid_score = validator.finish()
    trainer.clock.charge("evaluate")
    return Fit(validator, valid_score, stopping.has_converged)
