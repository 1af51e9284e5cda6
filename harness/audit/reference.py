"""The weights at which variance is measured. They come from exact training, not from a sampler."""

from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor

from harness.audit.config import MethodConfig
from harness.audit.gradients import (
    SAMPLER_PREFIX,
    compute_loss,
    create_exact_batch,
    iterate_targets,
)
from harness.plugin.method import DEFAULT_BATCH_SIZE, Method, get_hook
from harness.training.optimiser import Adam
from harness.training.trainer import Trainer

type Weights = dict[str, Tensor]

# The reference model of a method whose model or operator is not its layer's standard one.
OWN_MODEL = "own"


@dataclass
class _ExactMethod(Method):
    name = "reference"
    claim = "exact"


class _EndOfTrajectoryError(Exception):
    """Stops `train_epoch` before the end of its epoch."""


def train_reference(
    config: MethodConfig, trainer: Trainer, num_steps: int
) -> tuple[str, list[Weights]]:
    """Return the reference model's name, and its weights before training and after each step.

    They are in the layout of `trainer.model`, and depend on the method only for OWN_MODEL.
    """
    layer = config.protocol.layer or trainer.method.layer
    own_weights = deepcopy(trainer.model.state_dict())
    exact_config = replace(config, method=_ExactMethod())
    exact_config = replace(exact_config, protocol=replace(config.protocol, layer=layer))
    # A plugin's layer may need the settings in `paper_layer`, or the method's own operator.
    reference = None
    with suppress(Exception):
        reference = exact_config.create_trainer(trainer.task)
    if reference and _is_same_model(reference, trainer):
        trajectory = _train_exactly(reference, num_steps)
        return layer, [_convert_weights(weights, own_weights) for weights in trajectory]
    trainer.model.load_state_dict(own_weights)
    return OWN_MODEL, _train_exactly(trainer, num_steps)


def follow_trajectory(trainer: Trainer, trajectory: Sequence[Weights]) -> None:
    """Move the model to the last weights of `trajectory`.

    A method with history, `observe` or a learned sampler takes one step of its own at each of the
    earlier weights, so that its state is as stale as in training.
    """
    remaining = iter(trajectory[:-1])

    def load_next_weights() -> None:
        if (weights := next(remaining, None)) is None:
            raise _EndOfTrajectoryError
        load_weights(trainer, weights)

    if trainer.loader.histories or trainer.model.sampler or get_hook(trainer.method, "observe"):
        with suppress(_EndOfTrajectoryError):
            load_next_weights()
            for _ in trajectory:
                trainer.train_epoch(load_next_weights)
    load_weights(trainer, trajectory[-1])


def load_weights(trainer: Trainer, weights: Weights) -> None:
    """A learned sampler keeps its own weights."""
    current = trainer.model.state_dict().items()
    trainer.model.load_state_dict(
        weights | {k: x for k, x in current if k.startswith(SAMPLER_PREFIX)}
    )


def _train_exactly(trainer: Trainer, num_steps: int) -> list[Weights]:
    optimiser, method = Adam(trainer.model, trainer.recipe), trainer.method
    trajectory = [deepcopy(trainer.model.state_dict())]
    for targets in islice(iterate_targets(method, DEFAULT_BATCH_SIZE, "reference"), num_steps):
        step = trainer.loader.load_step(create_exact_batch(method, targets))
        compute_loss(trainer, step)[1].backward()
        optimiser.step()
        trajectory.append({name: x.clone() for name, x in trainer.model.state_dict().items()})
    return trajectory


@torch.no_grad()
def _is_same_model(reference: Trainer, trainer: Trainer) -> bool:
    """Return whether the two models give equal exact logits under the reference's weights."""
    try:
        weights = _convert_weights(reference.model.state_dict(), trainer.model.state_dict())
        load_weights(trainer, weights)
    except (KeyError, RuntimeError):  # The parameters' names or shapes differ.
        return False
    targets = next(iterate_targets(trainer.method, DEFAULT_BATCH_SIZE, "reference"))
    expected, actual = (
        compute_loss(each, each.loader.load_step(create_exact_batch(each.method, targets)))[0]
        for each in (reference, trainer)
    )
    return bool((actual - expected).abs().max() <= 1e-3 * expected.abs().max())


def _convert_weights(weights: Weights, layout: Weights) -> Weights:
    """A precomputed SAGE layer has one matrix for the own and the aggregated features."""
    converted = dict(weights)
    for name in weights.keys() - layout.keys():
        merged_name = name.replace(".own.", ".linear.")
        converted[merged_name] = torch.cat([converted.pop(name), converted[merged_name]])
    return converted
