"""A batch's logits and gradient at fixed weights, and the batches on which they are compared."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor

from harness.audit.config import iterate_epoch
from harness.errors import PluginError
from harness.plugin.block import Batch
from harness.plugin.method import DEFAULT_BATCH_SIZE, Method, get_hook
from harness.plugin.rng import Rng
from harness.training.inference import ExactInference
from harness.training.step import Step
from harness.training.trainer import Trainer

# A learned sampler's parameters have no exact gradient, and no reference weights.
SAMPLER_PREFIX = "sampler."
_NUM_PROBE_BATCHES = 4
_MAX_EMPTY_EPOCHS = 1000


class StepResult(NamedTuple):
    step: Step
    logits: Tensor
    # Of all trained parameters, flattened.
    gradient: Tensor


def compute_loss(trainer: Trainer, step: Step) -> tuple[Tensor, Tensor]:
    """Return the logits and the loss, without dropout and without writing history."""
    model, loader = trainer.model, trainer.loader
    if missing := sorted(step.histories.keys() - loader.histories.keys()):
        nodes = trainer.method.graph.nodes
        inference = ExactInference(model, trainer.method.exact, trainer.features, nodes)
        loader.histories |= inference.compute_activations(missing)
    logits, _ = model(loader.fetch_inputs(step))
    losses = trainer.task.compute_losses(logits, step.targets, loader.features.transfer)
    return logits, losses.mean() if step.loss_weights is None else losses @ step.loss_weights


def compute_gradient(trainer: Trainer, batch: Batch) -> StepResult:
    """The model's weights, buffers and history are left unchanged."""
    buffers = [(buffer, buffer.clone()) for buffer in trainer.model.buffers()]
    step = trainer.loader.load_step(batch)
    logits, loss = compute_loss(trainer, step)
    named = trainer.model.named_parameters()
    parameters = [x for name, x in named if x.requires_grad and not name.startswith(SAMPLER_PREFIX)]
    parts = torch.autograd.grad(loss, parameters, materialize_grads=True)
    for buffer, saved in buffers:
        buffer.copy_(saved)
    return StepResult(step, logits.detach(), torch.cat([x.to_dense().flatten() for x in parts]))


def create_exact_batch(
    method: Method, targets: Tensor, loss_weights: Tensor | None = None
) -> Batch:
    blocks = method.expand(targets, lambda rows, hop: method.exact.rows(rows)).blocks
    return Batch(targets, blocks, loss_weights)


def iterate_targets(method: Method, size: int, purpose: str) -> Iterator[Tensor]:
    """Yield independent uniform subsets of the training nodes, the same for every method."""
    rng = Rng(method.seed, f"audit/{purpose}", method.graph.device)
    while True:
        yield method.train[rng.permutation(len(method.train))[:size]]


class BatchSource:
    """A method's batches for the shared targets if it accepts them, and else its own epochs."""

    def __init__(self, method: Method) -> None:
        self._method, num_train = method, len(method.train)
        size = getattr(method, "batch_size", None)
        size = size if isinstance(size, int | float) else DEFAULT_BATCH_SIZE
        # The mean over an epoch, whose last batch may be smaller.
        self.batch_size = round(num_train / ceil(num_train / size))
        # An exact method has no sampling to compare, so its own choice of targets says more.
        prefers_epochs = get_hook(method, "batches") and method.claim == "exact"
        self._has_sample_batch = bool(get_hook(method, "sample_batch") and not prefers_epochs)
        self.shares_targets = self._has_sample_batch or self._probe_batches_hook()

    def __iter__(self) -> Iterator[Batch]:
        if self.shares_targets:
            return (batch for _, batch in self._iterate_shared_batches())
        return self._iterate_own_batches()

    def _probe_batches_hook(self) -> bool:
        """Return whether `batches(targets)` begins with one unweighted batch of those targets."""
        # `batches` may assume that it gets all training nodes, so an error here is no fault.
        with suppress(Exception):
            return all(
                batch.loss_weights is None
                and sorted(torch.as_tensor(batch.targets).tolist()) == sorted(targets.tolist())
                for targets, batch in islice(self._iterate_shared_batches(), _NUM_PROBE_BATCHES)
            )
        return False

    def _iterate_shared_batches(self) -> Iterator[tuple[Tensor, Batch]]:
        method, rng = self._method, self._create_rng()
        for targets in iterate_targets(method, self.batch_size, "targets"):
            if self._has_sample_batch:
                yield targets, method.sample_batch(targets.clone(), rng)
            else:
                yield targets, next(iter(method.batches(targets.clone(), rng)))

    def _iterate_own_batches(self) -> Iterator[Batch]:
        rng, num_empty_epochs = self._create_rng(), 0
        while num_empty_epochs < _MAX_EMPTY_EPOCHS:
            num_empty_epochs += 1
            for batch in iterate_epoch(self._method, rng):
                if len(batch.targets):
                    num_empty_epochs = 0
                    yield batch
        raise PluginError(f"batches() gave no target in {_MAX_EMPTY_EPOCHS:,} epochs")

    def _create_rng(self) -> Rng:
        return Rng(self._method.seed, "audit/variance", self._method.graph.device)
