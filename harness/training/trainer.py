"""A method and a model prepared on a task, and their training steps. It sees no held-out label."""

import math
from collections.abc import Callable, Iterator
from copy import copy
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from harness.data.deferred_checks import defer_checks, flush_checks
from harness.data.device_transfer import create_transfer
from harness.data.feature_store import FeatureStore, ReadCounter
from harness.errors import PluginError
from harness.kernels.dense import set_bfloat16
from harness.nn.binding import build_layers, get_binding
from harness.nn.model import Model
from harness.plugin.block import Batch
from harness.plugin.features import densify
from harness.plugin.hop import Hop
from harness.plugin.method import Claim, Method, get_hook
from harness.plugin.rng import Rng
from harness.tasks.task import Task
from harness.training.clock import start_clock
from harness.training.cost import PASSES_PER_STEP, STEP_OVERHEAD, estimate_forward_cost
from harness.training.defaults import ResolvedProtocol
from harness.training.inference import ExactInference
from harness.training.loader import Loader
from harness.training.optimiser import Adam
from harness.training.replay import CudaGraphRunner, StepRunner
from harness.training.step import Step, Work


class DivergedError(ArithmeticError):
    """The loss or the logits stopped being finite."""


class Trainer:
    def __init__(self, task: Task, method: Method, recipe: ResolvedProtocol, seed: int) -> None:
        """`method` must be freshly configured."""
        self.method, self.unprepared_method, self.recipe = method, copy(method), recipe
        graph, x = task.train_view
        self.clock = start_clock(task.device)
        torch.manual_seed(seed)
        set_bfloat16(recipe.precision == "bfloat16")
        widths = recipe.hidden, task.output_width
        self.inputs, layers = build_layers(method, graph, x, task.train.nodes, widths, seed)
        method.prepare(graph)
        rates, sampler = (recipe.input_dropout, recipe.dropout), get_binding(method).sampler
        self.model = Model(
            layers, task.device, recipe.norm, recipe.activation, recipe.residual, rates, sampler
        )
        self.task = task.bind_model(self.model, recipe.dropout, seed)
        self.features = FeatureStore(self.inputs.matrix, create_transfer(graph.device, task.device))
        self.loader = Loader(method, self.model, self.features)
        self.runner = StepRunner(self._run_step, self.loader, Rng(seed, "dropout", task.device))
        self._optimiser, self._batch_rng = (
            Adam(self.model, recipe),
            Rng(seed, "batches", graph.device),
        )
        self._observes = get_hook(method, "observe") is not None
        self._has_penalty = get_hook(method, "compute_penalty") is not None
        self._loss_sum = torch.zeros((), device=task.device)
        self.work, self.reads = Work(), ReadCounter()
        # `cost` is the multiply-adds of all steps so far.
        self.epochs = self.steps = self.cost = self._epoch_first_step = 0
        self.clock.charge("prepare")

    @property
    def claim(self) -> Claim:
        """The method's claim. An unbiased block gives a nonlinear layer no unbiased result."""
        is_linear = all(traits.is_linear for traits in self.model.traits)
        return "biased" if self.method.claim == "unbiased" and not is_linear else self.method.claim

    def enable_cuda_graphs(self) -> None:
        """Replay steps from now on where that is possible. Hooks on the model do not see them."""
        x = self.features.matrix
        # A graph keeps its memory during validation, which could exceed a memory limit.
        is_allowed = self.task.has_nodewise_loss and not (
            self._observes or self._has_penalty or self.recipe.memory_limit
        )
        if is_allowed and isinstance(x, Tensor) and not x.is_cpu and self.model.ignores_extra_rows:
            self.runner = CudaGraphRunner(self._run_step, self.loader, self.runner.dropout_rng)

    def draw_batches(self, rng: Rng, sampler: Method | None = None) -> Iterator[Batch]:
        """Yield the batches of one epoch that are trained on. `sampler` replaces the method."""
        batches = iter(self.task.draw_batches(sampler or self.method, rng))
        # A subgraph has no fixed number of targets, so none is incomplete.
        has_size = get_hook(self.method, "sample_batch") or hasattr(self.method, "batch_size")
        return _drop_incomplete_batch(batches) if self.recipe.drop_last and has_size else batches

    def train_epoch(self, after_step: Callable[[], None] = lambda: None) -> None:
        self._loss_sum.zero_()
        self._epoch_first_step = self.steps
        with defer_checks():
            for batch in self._draw_batches():
                has_targets, cost, work = self._train_batch(batch)
                self.steps += has_targets
                self.cost += cost
                self.work += work
                after_step()
                self.clock.charge("bookkeeping")
        self.clock.charge("sample")
        self.synchronise()
        if self.steps > self._epoch_first_step + 1:
            self.loader.clear_cache()  # Only a full batch is repeated.
        self.get_epoch_loss()
        self.epochs, self.work = self.epochs + 1, self.work.to_host()

    def share_inference(self, create: Callable[[Tensor], Any], nodes: Tensor) -> Any:
        """Return the inference for `nodes`. Several ranks divide them, and one process has all."""
        return create(nodes)

    def synchronise(self) -> None:
        """Finish the running step, so that the model can be read."""
        self.runner.synchronise()
        self.clock.charge("compute")

    def get_epoch_loss(self) -> float:
        """Return the mean loss of the steps of the current or last epoch."""
        loss = float(self._loss_sum) / max(self.steps - self._epoch_first_step, 1)
        if not math.isfinite(loss):
            raise DivergedError(f"the loss was not finite in epoch {self.epochs + 1}")
        return loss

    def _draw_batches(self) -> Iterator[Batch]:
        return self.draw_batches(self._batch_rng)

    def _train_batch(self, batch: Batch) -> tuple[bool, int, Work]:
        """Return whether the batch had targets, its multiply-adds, and its work."""
        step = self.loader.load_step(batch)
        flush_checks()
        self.clock.charge("sample")
        if missing := sorted(step.histories.keys() - self.loader.histories.keys()):
            self._fill_history(missing)
        cost = estimate_forward_cost(self.model, self.features, step.sizes)
        with self.reads:
            self._compute_step(step, cost)
        self.clock.charge("compute")
        return len(step.targets) > 0, STEP_OVERHEAD + PASSES_PER_STEP * cost, step.work

    def _compute_step(self, step: Step, cost: int) -> None:
        if len(step.targets) or step.histories:
            self.runner.run(step, cost)

    def _fill_history(self, layer_indices: list[int]) -> None:
        """Initialise these layers' history from one exact pass over all nodes."""
        self.runner.synchronise()
        nodes = self.method.graph.nodes
        inference = ExactInference(self.model, self.method.exact, self.features, nodes)
        self.loader.histories |= inference.compute_activations(layer_indices)
        self.clock.charge("prepare")

    def _run_step(self, step: Step, dropout_rng: Rng) -> dict[int, Tensor]:
        if len(step.targets) == 0:  # The batch only refreshes history.
            with torch.no_grad():
                return self.model(self.loader.fetch_inputs(step), dropout_rng)[1]
        outputs, transfer = list[Tensor](), self.features.transfer
        on_output = partial(self._copy_output, outputs) if self._observes else None
        penalties = list[Tensor]()
        on_input = partial(self._add_penalty, penalties) if self._has_penalty else None
        logits, activations = self.model(
            self.loader.fetch_inputs(step), dropout_rng, on_output, on_input
        )
        losses = self.task.compute_losses(logits, step.targets, transfer, step.batch)
        weights = step.loss_weights
        loss = losses.mean() if weights is None else losses @ transfer.send(weights)
        if self._observes:
            self.clock.charge("compute")
            self._copy_output(outputs, losses)
            nodes = [hop.rows.clone() for hop in step.hops]
            self._observe(step.batch, outputs.pop(), list(zip(nodes, outputs, strict=True)))
            self.clock.charge("sample")
        self._minimise_loss(sum(penalties, loss))
        return activations

    def _add_penalty(self, penalties: list[Tensor], index: int, h: Any, hop: Hop) -> None:
        if [layer.aggregates for layer in self.model.layers[index:]].count(True) == 1 and hop.block:
            h = densify(h[0] if isinstance(h, tuple) else h).detach().clone()
            penalty = self.method.compute_penalty(h, hop)
            if not isinstance(penalty, Tensor) or penalty.ndim:
                raise PluginError("compute_penalty() must return a scalar tensor")
            penalties.append(penalty)

    def _minimise_loss(self, loss: Tensor) -> None:
        loss.backward()
        self._optimiser.step()
        self._loss_sum += loss.detach()

    def _observe(self, batch: Batch, losses: Tensor, outputs: list[tuple[Tensor, Tensor]]) -> None:
        self.method.observe(batch, losses, outputs)

    def _copy_output(self, copies: list[Tensor], output: Any) -> None:
        output = output[0] if isinstance(output, tuple) else output
        copies.append(output.detach().to(self.method.graph.device, copy=True))


def _drop_incomplete_batch(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Omit the last batch if it alone is smaller than the first."""
    full_size = None
    for batch in batches:
        # The size of a batch of links is its number of pairs.
        size = len(getattr(batch, "pairs", batch.targets)) if isinstance(batch, Batch) else 0
        full_size = size if full_size is None else full_size
        if size >= full_size:
            yield batch
        elif (following := next(batches, None)) is not None:
            yield from chain([batch, following], batches)
