"""The test of the real forward pass, for faults that leave the blocks as they should be.

The network runs as in training, but each layer's input is replaced by a fixed one, since the claim
is about one layer. That input's sign flips from batch to batch and the history is that of the other
sign, so any history is as stale as can be, even one that a layer keeps for itself.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.audit.trial import Key, Statistics, Trial, scatter_sum
from harness.data.feature_store import FeatureStore
from harness.kernels import Aggregation
from harness.plugin.block import Batch
from harness.plugin.features import densify
from harness.plugin.hop import Hop
from harness.training.step import Step
from harness.training.trainer import Trainer

# As a share of the layer's largest exact output.
ROUNDING = 1e-3


class _RecordingHop:
    """A hop that reports the result of each aggregation."""

    def __init__(self, hop: Hop, report: Callable[[str, Tensor], None]) -> None:
        self._hop, self._report = hop, report

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._hop, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            result = member(*args, **kwargs)
            self._report(name, densify(result).clone())
            return result

        return call if name in ("aggregate", "sampled", "maximum") else member


class Probe:
    """Feeds one layer fixed inputs, and compares what it computes with the exact result.

    That is the layer's output if it is affine in its input. Otherwise it is the aggregate that the
    layer asks its hop for, since no unbiasedness passes through a nonlinearity.
    """

    def __init__(self, trainer: Trainer, index: int) -> None:
        self.layer, self._index = trainer.model.layers[index], index
        self._exact_block = trainer.method.exact.rows()
        generator = torch.Generator().manual_seed(index)
        a, b = torch.randn(2, len(self._exact_block.rows), self.layer.in_width, generator=generator)
        a, b = a.to(trainer.task.device), b.to(trainer.task.device)
        self.input = a.abs() if index else densify(trainer.inputs.matrix)
        self._affine, self.sign = True, 1
        self._aggregate: Tensor | None = None
        self._hop_call: tuple[str, torch.Size] | None = None
        ends = self._compute_exact(a) + self._compute_exact(b)
        middle = 2 * self._compute_exact((a + b) / 2)
        self._affine = bool((ends - middle).abs().max() <= ROUNDING * ends.abs().max())
        self.exact = {sign: self._compute_exact(sign * self.input) for sign in (-1, 0, 1)}
        self._exact_hop_call = self._hop_call
        # The claim "unbiased" is about the blocks. It says nothing of an aggregation that is
        # nonlinear in their weights, such as attention, or of a nonlinear layer's output.
        is_visible = self._affine or self._aggregate is not None
        is_covered = is_visible and trainer.model.traits[index].is_linear
        self.testable = is_covered or trainer.method.claim != "unbiased"
        # The features never change, and a nonlinear aggregate's two biases could cancel.
        self.flips = self._affine and index > 0
        # The rows of the input that do not come from history.
        self.num_fresh_rows = 0
        self.outputs: list[tuple[int, Tensor, Tensor]] = []

    def replace_input(self, layer: Any, arguments: tuple[Any, Hop]) -> tuple[Any, Hop]:
        h, hop = arguments
        if self._index == 0:
            return h, self._wrap_hop(hop)
        fixed = (h[0] if isinstance(h, tuple) else h).clone()
        fixed[: self.num_fresh_rows] = self.sign * self.input[hop.sources[: self.num_fresh_rows]]
        inputs = tuple(fixed.clone() for _ in h) if isinstance(h, tuple) else fixed
        return inputs, self._wrap_hop(hop)

    def record_output(self, layer: Any, arguments: tuple[Any, Hop], output: Any) -> None:
        rows, result = arguments[1].rows, self._select_result(output)
        if self._hop_call != self._exact_hop_call:
            # In training it aggregates something else, which has no exact value to compare with.
            self.testable, result = False, self.exact[self.sign][rows]
        self.outputs.append((self.sign, rows, result.clone()))

    def take_errors(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """For each row seen: its node, its error along the exact signal, that signal's mass, and
        its largest error as a share of the largest exact result."""
        signs, rows, results = zip(*self.outputs, strict=True)
        self.outputs = []
        nodes, positive = torch.cat(rows), np.repeat(np.array(signs) > 0, list(map(len, rows)))
        exact = torch.stack([self.exact[-1], self.exact[1]])[positive.astype(int), nodes]
        error, signal = torch.cat(results) - exact, exact - self.exact[0][nodes]
        largest = error.abs().amax(1).nan_to_num(torch.inf) / self.exact[1].abs().max().clamp(1e-9)
        along, mass = (error * signal).sum(1), signal.square().sum(1)
        return nodes.cpu().numpy(), along.cpu().numpy(), mass.cpu().numpy(), largest.cpu().numpy()

    def _compute_exact(self, h: Tensor) -> Tensor:
        nodes = self._exact_block.rows
        hop = Hop(nodes, nodes, Aggregation(self._exact_block.weights))
        return self._select_result(self.layer(h.clone(), self._wrap_hop(hop)))

    def _wrap_hop(self, hop: Hop) -> Any:
        self._aggregate = self._hop_call = None
        if self.layer.reads_initial:
            hop = replace(hop, initial=self.input[hop.rows])
        return hop if self._affine else _RecordingHop(hop, self._record_aggregate)

    def _record_aggregate(self, name: str, result: Tensor) -> None:
        self._aggregate, self._hop_call = result, (name, result.shape[1:])

    def _select_result(self, output: Any) -> Tensor:
        if self._aggregate is not None:
            return self._aggregate
        return output[0] if isinstance(output, tuple) else output


class ForwardTrial(Trial):
    """Tests each layer's result, pooled over its rows."""

    @torch.no_grad()
    def __init__(self, trainer: Trainer, location: str, alpha: float) -> None:
        super().__init__(trainer, location, alpha)
        trainer.model.eval()
        self._probes = {layer: Probe(trainer, layer - 1) for layer in self.layers}
        # Only the layers themselves: a dropout module inside one is not sampling.
        for layer in trainer.model.layers:
            layer.training = True
        self._errors = {layer: np.zeros(trainer.method.graph.num_nodes) for layer in self.layers}
        self.keeps_history = False

    def draw_statistics(self, draws: int) -> Statistics:
        draw_indices = []
        with self._attach_probes():
            for draw, batch in self.iterate_batches(draws):
                self._forward(batch, stale=True)
                draw_indices.append(draw)
        statistics: Statistics = {}
        for layer, probe in self._probes.items() if draw_indices else ():
            row_draws = np.repeat(draw_indices, [len(rows) for _, rows, _ in probe.outputs])
            nodes, along, mass, largest = probe.take_errors()
            if probe.testable:
                if finding := _describe_deviation(layer, nodes, largest):
                    self.deviations.setdefault(layer, finding)
                np.add.at(self._errors[layer], nodes, along)
                pooled = np.zeros_like(row_draws)
                statistics["output", layer] = (
                    scatter_sum(row_draws, pooled, along, (draws, 1)),
                    scatter_sum(row_draws, pooled, mass, (draws, 1)),
                )
        return statistics

    def find_fresh_history_error(self, draws: int) -> str | None:
        """A layer that reads history is exact, draw by draw, when that history is up to date."""
        with self._attach_probes():
            for _, batch in self.iterate_batches(draws):
                step = self._forward(batch, stale=False)
                for layer, probe in self._probes.items():
                    nodes, _, _, largest = probe.take_errors()
                    reads = layer - 1 in step.histories
                    if reads and (finding := _describe_deviation(layer, nodes, largest)):
                        return self.add_location(finding)
        return None

    def describe_bias(self, key: Key, column: int) -> str:
        layer, bias = key[1], self.tests[key].bias[column]
        node = (np.sign(bias) * self._errors[layer]).argmax()
        return f"layer {layer}: the forward pass is off by {bias:+.1%}, most of all in row {node},"

    @contextmanager
    def _attach_probes(self) -> Iterator[None]:
        with torch.no_grad(), ExitStack() as hooks:
            for probe in self._probes.values():
                hooks.enter_context(probe.layer.register_forward_pre_hook(probe.replace_input))
                hooks.enter_context(probe.layer.register_forward_hook(probe.record_output))
            self.trainer.model.detect_fusion()
            self.trainer.loader.clear_cache()  # It may hold a step for the fused layers.
            yield

    def _forward(self, batch: Batch, stale: bool) -> Step:
        loader = self.trainer.loader
        step = loader.load_step(batch)
        for block, (layer, probe) in zip(batch.blocks, reversed(self._probes.items()), strict=True):
            hop = step.hops[layer - 1]
            if layer != self.layers[-1] and len(hop.rows) < len(block.rows):
                # Pruning a row can depend on its own draw, which the claim does not cover.
                probe.testable = False
            probe.sign = -probe.sign if probe.flips else 1
            probe.num_fresh_rows = len(step.hops[layer - 2].rows)
            if layer - 1 in step.histories:
                self.keeps_history = True
                history = (-probe.sign if stale else probe.sign) * probe.input
                loader.histories[layer - 1] = FeatureStore(history, loader.features.transfer)
        self.trainer.model(loader.fetch_inputs(step))
        return step


def _describe_deviation(layer: int, nodes: np.ndarray, largest: np.ndarray) -> str | None:
    if not (largest > ROUNDING).any():
        return None
    worst = largest.argmax()
    return (
        f"layer {layer}: the forward pass missed row {nodes[worst]} "
        f"by {largest[worst]:.1%} of the largest exact value"
    )
