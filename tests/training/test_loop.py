from itertools import pairwise

import pytest
import torch

from harness import Batch, Features
from harness.tasks import node
from harness.tasks.node import NodeTask
from harness.training import trainer as trainer_module
from harness.training import validation
from harness.training.evaluation import Evaluator
from harness.training.loop import fit_model
from harness.training.trainer import DivergedError
from tests.graphs import ring
from tests.trainers import (
    METHODS,
    NOISY,
    VARIANTS,
    create_dataset,
    create_trainer,
    fit_curve,
    flatten_weights,
    infer_logits,
    plugin,
    train_epoch,
)


def fit_with_scores(monkeypatch, score_of_step, spec="gcn", **protocol):
    """Fits under scripted validation scores. Returns the fit, and the weights after each step."""
    trainer = create_trainer(spec, **protocol)
    weights = [flatten_weights(trainer)]

    def score(*args):
        current = flatten_weights(trainer)
        return 100 + score_of_step([torch.equal(current, x) for x in weights].index(True))

    monkeypatch.setattr(NodeTask, "score_validation", score)
    fit = fit_model(trainer, None, lambda fraction: weights.append(flatten_weights(trainer)))
    return fit, trainer, weights


@pytest.mark.parametrize(("checkpoint", "expected_step"), [("best", 2), ("last", 5)])
def test_the_first_best_validation_or_the_last_decides_the_weights(
    monkeypatch, checkpoint, expected_step
):
    scores = [None, 1, 3, 2, 3, 0]
    options = {"epochs": 5, "norm": "batch", "checkpoint": checkpoint}
    fit, trainer, weights = fit_with_scores(monkeypatch, scores.__getitem__, **options)
    assert fit.validator.get_curve().epoch == [1, 2, 3, 4, 5]
    assert fit.valid_score == 100 + scores[expected_step]
    assert torch.equal(flatten_weights(trainer), weights[expected_step])


def test_patience_counts_validations_since_the_last_gain(monkeypatch):
    scores = [None, 1, 0, 2, 2, 1, 9]
    fit, trainer, _ = fit_with_scores(monkeypatch, scores.__getitem__, epochs=6, patience=2)
    assert (trainer.epochs, fit.converged) == (5, True)


@pytest.mark.parametrize(("last_gain", "expected_steps"), [(10, 110), (240, 360)])
def test_by_default_a_run_ends_when_it_has_converged(monkeypatch, last_gain, expected_steps):
    # Later gains are too small to count.
    fit, trainer, _ = fit_with_scores(
        monkeypatch, lambda n: min(n, last_gain) + n / 1e4, epochs=None
    )
    assert (trainer.steps, fit.converged) == (expected_steps, True)


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        ({"epochs": 20}, (20, False)),
        ({"epochs": 130}, (130, True)),
        ({"max_steps": 20}, (20, False)),
    ],
)
def test_a_run_that_a_limit_stops_early_has_not_converged(monkeypatch, limit, expected):
    options = {"epochs": None} | limit
    fit, trainer, _ = fit_with_scores(monkeypatch, lambda step: min(step, 10), **options)
    assert (trainer.steps, fit.converged) == expected


def test_a_falling_loss_keeps_a_run_going_while_it_scores_like_a_constant(monkeypatch):
    trainer = create_trainer("gcn", epochs=None)
    monkeypatch.setattr(NodeTask, "score_validation", lambda *args: 0)
    losses = (max(0.98**n, 0.98**150) for n in range(1, 999))
    monkeypatch.setattr(NodeTask, "compute_validation_loss", lambda *args: next(losses))
    assert fit_model(trainer).validator.selected.progress.steps == 150


def fit_with_losses(monkeypatch, losses, **protocol):
    """Fits under scripted validation losses, while the score rises at every step."""
    remaining = iter(losses)
    monkeypatch.setattr(NodeTask, "compute_validation_loss", lambda *args: next(remaining))
    return fit_with_scores(monkeypatch, float, validate_every=1, **protocol)


@pytest.mark.parametrize(("checkpoint", "expected_step"), [("best", 3), ("last", 5)])
def test_the_loss_stops_a_run_and_selects_its_weights(monkeypatch, checkpoint, expected_step):
    options = {"epochs": 9, "patience": 2, "stop_on": "loss", "checkpoint": checkpoint}
    fit, trainer, weights = fit_with_losses(monkeypatch, [3, 4, 1, 1, 2, 0], **options)
    assert (trainer.epochs, fit.converged, fit.valid_score) == (5, True, 100 + expected_step)
    assert torch.equal(flatten_weights(trainer), weights[expected_step])


def test_without_patience_a_run_converges_on_the_loss(monkeypatch):
    losses = (0.9 ** min(step, 10) for step in range(1, 999))
    _, trainer, _ = fit_with_losses(monkeypatch, losses, epochs=None, stop_on="loss")
    assert trainer.steps == 110


def test_the_mean_loss_stops_a_run_at_a_rise_but_not_at_one_outlier(monkeypatch):
    # At epoch 5 the loss 7.5 exceeds the window's mean, 7. The mean of the last two does not.
    losses = [9, 8, 7, 6, 7.5, 5, 5, 7, 0]
    _, trainer, _ = fit_with_losses(monkeypatch, losses, epochs=9, patience=3, stop_on="mean-loss")
    assert trainer.epochs == 8


def test_the_step_limit_ends_with_its_epoch():
    trainer, fractions = create_trainer("mlp:batch_size=5", epochs=9, max_steps=6), []
    fit_model(trainer, None, fractions.append)
    assert (trainer.epochs, trainer.steps) == (2, 8)
    assert fractions == sorted(fractions)


@pytest.mark.parametrize("epochs", [1, 3, 9])
@pytest.mark.parametrize("validation_cost", [10**7, 10**9])
@pytest.mark.parametrize("converged_step", [7, 61])
def test_the_step_of_convergence_is_resolved_inside_an_epoch(
    monkeypatch, epochs, validation_cost, converged_step
):
    monkeypatch.setattr(validation, "VALIDATION_OVERHEAD", validation_cost)
    dataset = create_dataset(*ring(102))
    fit, *_ = fit_with_scores(
        monkeypatch,
        lambda step: 2 * min(step, converged_step) + step / 1e4,
        "mlp:batch_size=1",
        dataset=dataset,
        epochs=epochs,
    )
    curve = fit.validator.get_curve()
    level = 100 + 2 * converged_step
    first = next(n for n, x in zip(curve.steps, curve.valid_score, strict=True) if x >= level)
    assert converged_step <= first <= 1.25 * converged_step
    assert curve.seconds == sorted(curve.seconds)


def test_validation_costs_less_than_training_and_always_runs_at_the_end(monkeypatch):
    monkeypatch.setattr(validation, "VALIDATION_OVERHEAD", 0)
    monkeypatch.setattr(trainer_module, "STEP_OVERHEAD", 0)
    trainer = create_trainer("mlp", create_dataset(*ring(122), train=[0, 1]), epochs=190)
    validator = fit_model(trainer).validator
    epochs = validator.get_curve().epoch
    # An epoch costs 3 passes over 2 rows, and a validation 1 pass over 60.
    assert {*range(20, 190, 20), 190} <= set(epochs)
    assert len(epochs) * validator.cost <= trainer.cost


def test_validate_every_sets_the_schedule():
    curve = fit_curve(create_trainer("gcn", epochs=7, validate_every=3))
    assert curve.epoch == [3, 6, 7]


def test_a_large_validation_set_is_sampled_alike_for_all_runs_and_scored_whole(monkeypatch):
    monkeypatch.setattr(node, "VALIDATION_SAMPLE_SIZE", 4)
    trainers = create_trainer("gcn", seed=1), create_trainer("mlp", seed=2)
    fits = list(map(fit_model, trainers))
    first, second = (fit.validator.sample.nodes for fit in fits)
    assert len(first) == 4 and torch.equal(first, second)
    for trainer, fit in zip(trainers, fits, strict=True):
        assert fit.valid_score == Evaluator(trainer).score(trainer.task.valid)


@pytest.mark.parametrize("spec", VARIANTS)
def test_a_seed_repeats_its_run_and_another_does_not(spec):
    trainers = [create_trainer(spec, seed=seed, **NOISY) for seed in (3, 3, 4)]
    a, b, c = map(fit_curve, trainers)
    assert (a.steps, a.loss, a.valid_score) == (b.steps, b.loss, b.valid_score)
    assert torch.equal(flatten_weights(trainers[0]), flatten_weights(trainers[1]))
    assert a.loss != c.loss
    assert all(first < second for first, second in pairwise(a.steps))


@pytest.mark.parametrize("spec", METHODS)
def test_a_runaway_learning_rate_is_reported_as_divergence(spec):
    with pytest.raises(DivergedError, match="not finite"):
        fit_model(create_trainer(spec, lr=3e38, epochs=9))


def test_logits_that_are_not_finite_get_no_score():
    def inputs(self, graph, x):
        x = x.to_numpy()
        x[39] = float("nan")  # It is isolated, so training never reads it.
        return Features(x)

    trainer = create_trainer(plugin(inputs=inputs))
    evaluator = fit_model(trainer).validator.evaluator
    assert infer_logits(trainer, torch.tensor([39])).isnan().all()
    with pytest.raises(DivergedError, match="logits"):
        evaluator.score(trainer.task.valid._replace(nodes=torch.arange(30, 40)))


def test_a_plugin_that_overwrites_its_targets_affects_no_later_epoch():
    def batches(self, targets, rng):
        yield Batch(targets.clone(), [self.exact.rows()] * 2)
        targets.zero_()

    actual, expected = create_trainer(plugin(batches)), create_trainer("gcn")
    for _ in range(2):
        assert train_epoch(actual) == pytest.approx(train_epoch(expected))
