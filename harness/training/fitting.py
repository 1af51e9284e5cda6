"""Fitting a method to a task: by training a network, without one, and with post-processing."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor

from harness.plugin.method import Claim, Method, trains_network
from harness.records import Curve
from harness.tasks.node import NodeTask
from harness.tasks.task import Task
from harness.training.clock import Clock, start_clock
from harness.training.correct_and_smooth import ALPHAS_KEY, fit_correct_and_smooth
from harness.training.defaults import ResolvedProtocol
from harness.training.loop import ProgressCallback, fit_model
from harness.training.memory import RunMeter
from harness.training.predictor import prepare_predictor
from harness.training.trainer import Trainer


@dataclass(frozen=True)
class FittedMethod:
    """What a run knows before it reads the test data.

    Attributes:
        score: Maps held-out data to its score.
        compute_logits: Maps node ids to their outputs. Only the node task may call it.
        selected_index: The point of `curve` whose weights are in use.
        trainer: None if the method trains no network.
    """

    method: Method
    claim: Claim
    clock: Clock
    score: Callable[[Any], float]
    compute_logits: Callable[[Tensor], Tensor]
    valid_score: float
    curve: Curve
    selected_index: int = 0
    converged: bool = True
    weights: dict[str, Tensor] = field(default_factory=dict)
    trainer: Trainer | None = None


def fit_method(
    task: Task,
    method: Method,
    recipe: ResolvedProtocol,
    seed: int,
    meter: RunMeter | None = None,
    report_progress: ProgressCallback = lambda fraction: None,
    create_trainer: Callable[..., Trainer] = Trainer,
) -> FittedMethod:
    """`method` must be freshly configured."""
    meter = meter or RunMeter()
    if trains_network(method):
        fitted = _fit_network(create_trainer(task, method, recipe, seed), meter, report_progress)
    else:
        fitted = _fit_predictor(task, method, seed, meter)
    if isinstance(task, NodeTask) and (recipe.correct_and_smooth or not fitted.trainer):
        return _tabulate_logits(task, fitted, recipe.correct_and_smooth, meter)
    return fitted


def _fit_network(trainer: Trainer, meter: RunMeter, on_progress: ProgressCallback) -> FittedMethod:
    fit = fit_model(trainer, meter, on_progress)
    evaluator, curve = fit.validator.evaluator, fit.validator.get_curve()

    def compute_logits(nodes: Tensor) -> Tensor:
        trainer.model.logit_offset = None  # The threshold is fitted again after post-processing.
        return evaluator.compute_logits(evaluator.create_inference(nodes))

    return FittedMethod(
        method=trainer.method,
        claim=trainer.claim,
        clock=trainer.clock,
        score=evaluator.score,
        compute_logits=compute_logits,
        valid_score=fit.valid_score,
        curve=curve,
        selected_index=curve.steps.index(fit.validator.selected.progress.steps),
        converged=fit.converged,
        weights=trainer.model.state_dict(),
        trainer=trainer,
    )


def _fit_predictor(task: Task, method: Method, seed: int, meter: RunMeter) -> FittedMethod:
    """The curve has one point. For nodes, `_tabulate_logits` gives the scores."""
    clock, is_node_task = start_clock(task.device), isinstance(task, NodeTask)
    train = task.get_training_labels() if isinstance(task, NodeTask) else task.train
    predict = prepare_predictor(method, task.full_view.graph, train, seed)
    clock.charge("prepare")
    meter.end_training()
    score, valid_score, sample_score = partial(task.score_predictor, predict), math.nan, math.nan
    if not is_node_task:
        valid_score, sample = score(task.valid), task.sample_validation()
        sample_score = valid_score if sample is task.valid else score(sample)
        clock.charge("evaluate")
    curve = Curve([0], [0], [round(clock.seconds["prepare"], 5)], [math.nan], [sample_score])
    return FittedMethod(method, method.claim, clock, score, predict, valid_score, curve)


def _tabulate_logits(
    task: NodeTask, fitted: FittedMethod, post_processes: bool, meter: RunMeter
) -> FittedMethod:
    """Compute the logits of all nodes at once. That is the method's work, not evaluation."""
    graph, clock = task.full_view.graph, fitted.clock
    start = clock.seconds["prepare"]
    logits = fitted.compute_logits(graph.nodes.clone()).to(graph.device)
    weights, valid = dict(fitted.weights), task.valid
    if post_processes:
        logits, weights[ALPHAS_KEY] = fit_correct_and_smooth(
            logits,
            graph,
            task.get_training_labels(),
            lambda x: task.score_validation(x[valid.nodes], valid),
        )
    clock.charge("prepare")
    meter.end_training()
    if (offset := task.fit_logit_offset(logits[task.valid.nodes], task.valid)) is not None:
        logits, weights["logit_offset"] = logits + offset, offset
    score = partial(task.score_predictor, logits.__getitem__)
    # Wherever training had stopped, this work would have followed.
    seconds = [round(x + clock.seconds["prepare"] - start, 5) for x in fitted.curve.seconds]
    scores = list(fitted.curve.valid_score)
    scores[fitted.selected_index], valid_score = score(task.sample_validation()), score(task.valid)
    clock.charge("evaluate")
    curve = replace(fitted.curve, seconds=seconds, valid_score=scores)
    return replace(fitted, score=score, valid_score=valid_score, curve=curve, weights=weights)
