"""Plugins with one fault each, and the correct ones that they were planted in."""

import os
import sys
import time
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import scipy.sparse
import torch

from harness import (
    Batch,
    Block,
    Distribution,
    GCNLayer,
    Method,
    Operator,
    register,
    setting,
)
from methods.graphsaint import GraphSAINT


def plugin(name):
    return lambda kind: register(name)(dataclass(kind))


@plugin("neighbours")
class Neighbours(Method):
    width: int = setting(25, "Entries drawn a row", low=1)
    batch_size: int = 512

    claim = "unbiased"

    def draw(self, rows, rng):
        return self.exact.sample(rows, self.width, rng)

    def batches(self, targets, rng):
        for nodes in rng.minibatches(targets, self.batch_size):
            yield self.expand(nodes, lambda rows, hop: self.draw(rows, rng))


@plugin("no-factor")
class NoFactor(Neighbours):
    def draw(self, rows, rng):
        block = super().draw(rows, rng)
        factor = self.exact.lengths[rows] / block.lengths
        return block.with_values(block.values / block.per_entry(factor))


@plugin("too-high")
class TooHigh(Neighbours):
    scale = 1.02

    def draw(self, rows, rng):
        block = super().draw(rows, rng)
        return block.with_values(self.scale * block.values)


@plugin("too-low")
class TooLow(TooHigh):
    scale = 0.98


@plugin("never-last")
class NeverLast(Neighbours):
    """Under the mean operator every row keeps its sum, so only single entries show the fault."""

    paper_layer = "sage"

    def prepare(self, graph):
        whole = self.exact.rows()
        last = torch.arange(len(whole.values)) + 1 == whole.per_entry(whole.lengths.cumsum(0))
        kept = whole.where(~last | whole.per_entry(whole.lengths <= self.width))
        self.drawn_from = Operator.from_blocks([kept.row_normalised()])

    def draw(self, rows, rng):
        return self.drawn_from.sample(rows, self.width, rng)


@plugin("skewed-row")
class SkewedRow(Neighbours):
    """Two entries of one row are off by 20% in opposite directions, so that its sum is right."""

    paper_layer = "sage"

    def draw(self, rows, rng):
        block = super().draw(rows, rng)
        signs = (block.columns == 4).float() - (block.columns == 5).float()
        is_skewed = block.per_entry(rows == 3) & (self.graph.num_nodes == 12)
        return block.with_values(block.values * (1 + 0.2 * signs * is_skewed))


@plugin("reversed")
class Reversed(Neighbours):
    paper_layer = "sage"

    def prepare(self, graph):
        self.drawn_from = Operator(self.exact.to_scipy().T)

    def draw(self, rows, rng):
        return self.drawn_from.sample(rows, self.width, rng)


@plugin("reversed-draw")
class ReversedDraw(Neighbours):
    """Each edge of a correct sample points the other way. The operator itself is symmetric."""

    def batches(self, targets, rng):
        def draw(rows, hop):
            drawn = self.exact.sample(rows, self.width, rng).weights.to_scipy().tocoo()
            ends = drawn.col, rows.numpy()[drawn.row]
            turned = scipy.sparse.csr_array((drawn.data, ends), shape=(drawn.shape[1],) * 2)
            return Block(rows, turned[rows.numpy()])

        yield self.expand(targets, draw)


@plugin("invented-edge")
class InventedEdge(Neighbours):
    paper_layer = "sage"

    def draw(self, rows, rng):
        loops = Block.diagonal(rows, self.graph.num_nodes)
        return super().draw(rows, rng) + loops.with_values(1e-6 * loops.values)


@plugin("layers")
class Layers(Neighbours):
    width: int = 400

    def prepare(self, graph):
        self.q = Distribution(self.exact.column_norms())

    def draw(self, rows, rng):
        nodes, times = rng.choice(self.q, self.width).unique(return_counts=True)
        return self.exact.restrict(rows, nodes, times / (self.width * self.q.probabilities[nodes]))


@plugin("no-importance")
class NoImportance(Layers):
    def draw(self, rows, rng):
        nodes, times = rng.choice(self.q, self.width).unique(return_counts=True)
        return self.exact.restrict(rows, nodes, times * self.graph.num_nodes / self.width)


@plugin("no-replacement")
class NoReplacement(Layers):
    def draw(self, rows, rng):
        nodes = rng.subset(self.q.probabilities, self.width)
        return self.exact.restrict(rows, nodes, 1 / (len(nodes) * self.q.probabilities[nodes]))


@plugin("control-variate")
class ControlVariate(Neighbours):
    kind = GCNLayer

    def network(self, widths):
        return [self.kind(*shape) for shape in pairwise(widths)]

    def draw(self, rows, rng):
        return super().draw(rows, rng).with_history()


class Remembers(GCNLayer):
    """A control variate whose history the harness knows nothing of."""

    def __init__(self, in_width, out_width, operator, early):
        super().__init__(in_width, out_width)
        self.operator, self.early = operator, early
        self.past = torch.zeros(operator.num_nodes, in_width)

    def forward(self, h, hop):
        if not self.training:
            return super().forward(h, hop)
        if self.early:
            self.past[hop.sources] = h.detach()
        known = self.operator.rows(hop.rows).weights.to_scipy() @ self.past.numpy()
        total = hop.sampled(h - self.past[hop.sources]) + torch.from_numpy(known)
        self.past[hop.sources] = h.detach()
        return self.linear(total)


@plugin("own-history")
class OwnHistory(Neighbours):
    early = False

    def network(self, widths):
        return [GCNLayer(*widths[:2]), Remembers(*widths[1:], self.exact, self.early)]


@plugin("early-own-history")
class EarlyOwnHistory(OwnHistory):
    early = True


class SquashesRemembers(Remembers):
    def forward(self, h, hop):
        return super().forward(h, hop).tanh()


@plugin("nonlinear-own-history")
class NonlinearOwnHistory(Neighbours):
    def network(self, widths):
        return [GCNLayer(*widths[:2]), SquashesRemembers(*widths[1:], self.exact, False)]


class Opaque(GCNLayer):
    """Nonlinear, with an aggregation of its own that the audit cannot see."""

    def forward(self, h, hop):
        rows, sources, weights = hop.entries()
        messages = weights[:, None] * h[sources]
        total = h.new_zeros(len(hop.rows), h.shape[1]).index_add(0, rows, messages)
        return self.linear(total).tanh()


@plugin("opaque")
class OpaqueLayers(Neighbours):
    def network(self, widths):
        return [Opaque(*shape) for shape in pairwise(widths)]


@plugin("noisy-history")
class NoisyHistory(Neighbours):
    """Unbiased, but its stale part is a draw of its own, so fresh history leaves it noisy."""

    def draw(self, rows, rng):
        block, other = super().draw(rows, rng), super().draw(rows, rng)
        return Block(
            rows,
            block.weights,
            self.exact.rows(rows).weights.plus(other.with_values(-other.values).weights),
        )


@plugin("not-exact")
class NotExact(Neighbours):
    claim = "exact"


@plugin("built-in-width")
class BuiltInWidth(Method):
    """A stranger's plugin in plain SciPy, with no setting to cut."""

    claim = "unbiased"
    width, scale = 10, 1.0

    def prepare(self, graph):
        self.matrix = self.exact.to_scipy()

    def batches(self, targets, rng):
        generator = rng.numpy()

        def draw(rows, hop):
            block = self.matrix[rows.numpy()]
            lengths = np.diff(block.indptr)
            chance = np.repeat(np.minimum(self.width / np.maximum(lengths, 1), 1), lengths)
            scale = np.where(chance < 1, self.scale / chance, 1)
            block.data = block.data * scale * (generator.random(block.nnz) < chance)
            return Block(rows, block)

        yield self.expand(targets, draw)


@plugin("built-in-width-halved")
class BuiltInWidthHalved(BuiltInWidth):
    scale = 0.5


@plugin("skips-a-target")
class SkipsATarget(Neighbours):
    def batches(self, targets, rng):
        return super().batches(targets[targets != 4], rng)


@plugin("unseeded")
class Unseeded(Neighbours):
    def batches(self, targets, rng):
        return super().batches(targets[np.random.default_rng().permutation(len(targets))], rng)


@plugin("writes-features")
class WritesFeatures(Neighbours):
    def inputs(self, graph, x):
        x.matrix *= 2
        return x


@plugin("writes-operator")
class WritesOperator(Neighbours):
    def draw(self, rows, rng):
        self.exact.matrix.left.mul_(0.999)
        return super().draw(rows, rng)


@plugin("one-block")
class OneBlock(Neighbours):
    def batches(self, targets, rng):
        yield Batch(targets, [self.draw(targets, rng)])


@plugin("infinite-weight")
class InfiniteWeight(Neighbours):
    def draw(self, rows, rng):
        block = super().draw(rows, rng)
        return block.with_values(block.values / block.per_entry(self.graph.degrees[rows]))


@plugin("endless")
class Endless(Neighbours):
    def batches(self, targets, rng):
        while True:
            yield from super().batches(targets, rng)


@plugin("needs-an-edge")
class NeedsAnEdge(Neighbours):
    def prepare(self, graph):
        self.sparsity = graph.num_nodes / graph.num_entries


@plugin("exits")
class Exits(Neighbours):
    def prepare(self, graph):
        sys.exit("no luck")


@plugin("dies")
class Dies(Neighbours):
    def prepare(self, graph):
        os._exit(3)


@plugin("hangs")
class Hangs(Neighbours):
    def prepare(self, graph):
        time.sleep(600)


@plugin("odd-claim")
class OddClaim(Neighbours):
    claim = "fair"


@plugin("odd-audit-settings")
class OddAuditSettings(NotExact):
    audit_settings = ({"widht": 2},)


@plugin("first-neighbours")
class FirstNeighbours(Neighbours):
    """Draws from a row's first entries only. Under the mean operator each row keeps its sum."""

    paper_layer = "sage"
    max_entries = 128

    def prepare(self, graph):
        exact = self.exact.rows()
        starts = exact.per_entry(exact.lengths.cumsum(0) - exact.lengths)
        kept = exact.where(torch.arange(len(starts)) - starts < self.max_entries)
        self.drawn_from = Operator.from_blocks([kept.row_normalised()])

    def draw(self, rows, rng):
        return self.drawn_from.sample(rows, self.width, rng)


@plugin("first-4096-neighbours")
class First4096Neighbours(FirstNeighbours):
    max_entries = 4096


@plugin("drops-large-ids")
class DropsLargeIds(Neighbours):
    def draw(self, rows, rng):
        block = super().draw(rows, rng)
        return block.where(block.columns < 2**16)


@plugin("wraps-large-ids")
class WrapsLargeIds(Neighbours):
    def draw(self, rows, rng):
        weights = super().draw(rows, rng).weights.to_scipy()
        weights.indices = weights.indices % 2**16
        return Block(rows, weights)


@plugin("wrong-ninth-batch")
class WrongNinthBatch(Neighbours):
    def batches(self, targets, rng):
        for index, batch in enumerate(super().batches(targets, rng)):
            scale = 1.5 if index == 8 else 1
            yield Batch(batch.targets, [x.with_values(scale * x.values) for x in batch.blocks])


@plugin("targets-by-degree")
class TargetsByDegree(Neighbours):
    is_reweighted = False

    def batches(self, targets, rng):
        q = Distribution(self.graph.degrees[targets] + 1.0)
        for _ in range(0, len(targets), self.batch_size):
            drawn, counts = rng.choice(q, self.batch_size).unique(return_counts=True)
            weights = counts / (self.batch_size * len(targets) * q.probabilities[drawn])
            blocks = self.expand(targets[drawn], lambda rows, hop: self.draw(rows, rng)).blocks
            yield Batch(targets[drawn], blocks, weights if self.is_reweighted else None)


@plugin("reweighted-targets-by-degree")
class ReweightedTargetsByDegree(TargetsByDegree):
    is_reweighted = True


@plugin("unweighted-saint")
class UnweightedSAINT(GraphSAINT):
    """Its blocks are normalised, but its loss is not."""

    def batches(self, targets, rng):
        for batch in super().batches(targets, rng):
            yield Batch(batch.targets, batch.blocks)


class ScalesInTraining(GCNLayer):
    def forward(self, h, hop):
        return super().forward(h, hop) * (1.1 if self.training else 1)


class CentresRows(GCNLayer):
    """Its output depends on which rows are computed together."""

    def forward(self, h, hop):
        output = super().forward(h, hop)
        return output - output.mean(0)


class UsesDropout(GCNLayer):
    def __init__(self, in_width, out_width):
        super().__init__(in_width, out_width)
        self.norm, self.dropout = torch.nn.BatchNorm1d(out_width), torch.nn.Dropout()

    def forward(self, h, hop):
        return self.dropout(self.norm(super().forward(h, hop)))


class UsesFunctionalDropout(GCNLayer):
    def forward(self, h, hop):
        return torch.nn.functional.dropout(super().forward(h, hop), training=self.training)


@plugin("scales-in-training")
class CustomLayers(Neighbours):
    layer_class = ScalesInTraining

    def network(self, widths):
        return [self.layer_class(*shape) for shape in pairwise(widths)]
