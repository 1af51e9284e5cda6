"""Scoring a trainer's model on the whole graph, by exact or by sampled inference."""

import math
from copy import copy
from typing import Any

import torch
from torch import Tensor

from harness.data.feature_store import FeatureStore
from harness.nn.binding import build_layers, compute_inputs, configure_method, get_binding
from harness.plugin.method import Method
from harness.plugin.settings import get_settings
from harness.tasks.node import NodeTask
from harness.training.inference import ExactInference
from harness.training.sampled_inference import (
    SampledInference,
    prepare_sampler,
    uses_sampled_inference,
)
from harness.training.trainer import DivergedError, Trainer

type Inference = ExactInference | SampledInference


class Evaluator:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer, task = trainer, trainer.task
        self.operator, self.features = trainer.method.exact, trainer.features
        if task.full_view is not task.train_view:
            # A copy, so that what its hooks keep of the whole graph cannot reach training.
            method = copy(trainer.method)
            inputs = compute_inputs(method, *task.full_view)
            self.features = FeatureStore(inputs.matrix, trainer.features.transfer)
            self.operator = method.operator_on(task.full_view.graph)
        is_sampled = uses_sampled_inference(trainer.method, trainer.recipe.inference)
        self._sampler = _create_sampler(trainer) if is_sampled else None

    def create_inference(self, nodes: Tensor, caches_input: bool = False) -> Inference:
        model = self.trainer.model

        def create(targets: Tensor) -> Inference:
            if self._sampler is not None:
                return SampledInference(model, self._sampler, self.features, targets)
            return ExactInference(model, self.operator, self.features, targets, caches_input)

        return self.trainer.share_inference(create, nodes)

    def compute_logits(self, inference: Inference) -> Tensor:
        logits = inference.compute_logits()
        if not math.isfinite(logits.sum()):
            raise DivergedError(f"the logits were not finite after epoch {self.trainer.epochs}")
        return logits

    def score(self, part: Any) -> float:
        logits = self.compute_logits(self.create_inference(part.nodes))
        return self.trainer.task.score(logits, part)


def _create_sampler(trainer: Trainer) -> Method:
    """Prepare the method again on the whole graph, so that no state passes to or from training."""
    task, recipe = trainer.task, trainer.recipe
    method = configure_method(trainer.unprepared_method, recipe)
    train = task.get_training_labels() if isinstance(task, NodeTask) else task.train
    widths, seed = (recipe.hidden, task.output_width), trainer.method.seed
    with torch.random.fork_rng(devices=[]):
        build_layers(method, *task.full_view, train.nodes, widths, seed)
        if (sampler := get_binding(method).sampler) and trainer.model.sampler:
            # The tensors are shared, so this module follows training.
            sampler.load_state_dict(trainer.model.sampler.state_dict(), assign=True)
        prepare_sampler(method, get_settings(trainer.method))
    return method
