"""One method of each family, written for speed in plain, eager torch.

Each keeps all its data on the GPU and samples there. It multiplies on the cheaper side of each
aggregation, computes the last layer for the targets alone, and uses the fused optimiser.
"""

from collections.abc import Iterator
from itertools import pairwise
from math import ceil
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.gpu.sparse import Matrix, Product, build_gcn_operator, build_mean_operator
from harness.tasks.node import NodeTask
from harness.training.defaults import ResolvedProtocol


class Baseline(nn.Module):
    """The constructor is the preparation. `method` holds the settings that the harness is given."""

    def __init__(self, task: NodeTask, recipe: ResolvedProtocol, method: Any) -> None:
        super().__init__()
        assert task.full_view is task.train_view and isinstance(task.train_view.x.matrix, Tensor)
        self.graph, self.x, self.targets = (
            task.train_view.graph,
            task.train_view.x.matrix,
            task.train.nodes,
        )
        self.labels = self.targets.new_full((len(self.x),), -1)
        self.labels[self.targets] = task.train.labels
        self.recipe, self.method = recipe, method
        self.widths = [self.x.shape[1], *[recipe.hidden] * (recipe.layers - 1), task.output_width]
        self.operator = self.build_operator(self.graph.indptr, self.graph.indices)
        self.adjacency = self.operator.to_sparse_csr()
        self.linears = self.build_layers(last_bias=False)
        self.prepare()
        self.optimiser = torch.optim.Adam(
            self.parameters(), recipe.lr, weight_decay=recipe.weight_decay, fused=True
        )

    build_operator = staticmethod(build_gcn_operator)

    def prepare(self) -> None:
        pass

    def iterate_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each step's logits and targets."""
        raise NotImplementedError

    def train_epoch(self) -> None:
        for logits, targets in self.iterate_batches():
            functional.cross_entropy(logits, self.labels[targets]).backward()
            self.optimiser.step()
            self.optimiser.zero_grad()

    def compute_exact_logits(self) -> Tensor:
        h = self.x
        for index, linear in enumerate(self.linears):
            h = linear(self.adjacency @ (h.relu() if index else h))
        return h

    def build_layers(self, last_bias: bool, bias: bool = True) -> nn.ModuleList:
        *hidden, last = pairwise(self.widths)
        linears = [nn.Linear(*shape, bias) for shape in hidden] + [nn.Linear(*last, last_bias)]
        for linear in linears:
            nn.init.xavier_uniform_(linear.weight)
            if linear.bias is not None:
                nn.init.zeros_(linear.bias)
        return nn.ModuleList(linears).to(self.x.device)

    def split_targets(self) -> tuple[Tensor, ...]:
        order = torch.randperm(len(self.targets), device=self.x.device)
        return self.targets[order].split(self.method.batch_size)

    def activate(self, h: Tensor) -> Tensor:
        return functional.dropout(h.relu_(), self.recipe.dropout)

    def draw_uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, device=self.x.device)


class FullBatch(Baseline):
    """GCN."""

    def prepare(self) -> None:
        self.last = self.operator.select_rows(self.targets).to_sparse_csr()
        self.last_transposed = self.last.t().to_sparse_csr()

    def iterate_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        h = self.x
        for linear in self.linears[:-1]:
            h = self.activate(linear(Product.apply(self.adjacency, self.adjacency, h)))
        yield Product.apply(self.last, self.last_transposed, self.linears[-1](h)), self.targets


class Neighbour(Baseline):
    """GraphSAGE, drawing with replacement, so that each hop is a full table."""

    build_operator = staticmethod(build_mean_operator)

    def prepare(self) -> None:
        self.linears, self.root_linears = (
            self.build_layers(last_bias=True),
            self.build_layers(False, bias=False),
        )
        self.degrees = self.graph.indptr.diff()

    def sample_neighbours(self, rows: Tensor, fanout: int) -> Tensor:
        degrees = self.degrees[rows, None]
        entries = (
            self.graph.indptr[rows, None] + (self.draw_uniform(len(rows), fanout) * degrees).long()
        )
        drawn = self.graph.indices[entries.clamp_(max=self.graph.num_entries - 1)]
        return drawn.where(degrees > 0, rows[:, None])

    def iterate_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        *inner, outermost = self.method.fanouts
        for targets in self.split_targets():
            rows, hops = targets, []
            for fanout in inner:
                used = torch.cat([rows, self.sample_neighbours(rows, fanout).flatten()])
                count, (rows, local) = len(rows), used.unique(return_inverse=True)
                hops.append((local[:count], local[count:].view(count, fanout)))
            # The features are averaged in place, with no relabelling and no copy.
            aggregated = functional.embedding_bag(
                self.sample_neighbours(rows, outermost), self.x, mode="mean"
            )
            h = self.linears[0](aggregated).addmm_(self.x[rows], self.root_linears[0].weight.T)
            for index, (root, table) in enumerate(reversed(hops), 1):
                h = self.activate(h)
                aggregated = h.index_select(0, table.flatten()).view(*table.shape, -1).mean(1)
                h = self.linears[index](aggregated).addmm_(
                    h.index_select(0, root), self.root_linears[index].weight.T
                )
            yield h, targets

    def compute_exact_logits(self) -> Tensor:
        h = self.x
        for index, (linear, root) in enumerate(zip(self.linears, self.root_linears, strict=True)):
            h = h.relu() if index else h
            h = linear(self.adjacency @ h) + root(h)
        return h


class LayerWise(Baseline):
    """Two-layer FastGCN with importance sampling, and the first aggregation precomputed."""

    def prepare(self) -> None:
        self.aggregated_x = self.adjacency @ self.x
        # The operator is symmetric, so its rows' norms are its columns'.
        squares = self.operator._replace(values=self.operator.values**2).to_sparse_csr()
        norms = (squares @ self.x.new_ones(len(self.x), 1)).flatten()
        self.q = norms / norms.sum()
        self.cumulative = self.q.double().cumsum(0)[:-1]

    def iterate_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        num_samples, (first, second) = self.method.samples, self.linears
        for targets in self.split_targets():
            drawn = torch.searchsorted(self.cumulative, self.draw_uniform(num_samples).double())
            nodes, counts = drawn.unique(return_counts=True)
            block = self.operator.select_rows(targets).select_columns(nodes)
            h = second(self.activate(first(self.aggregated_x[nodes])))
            yield block.multiply(h * (counts / (num_samples * self.q[nodes]))[:, None]), targets


class Historical(Baseline):
    """Two-layer VR-GCN: two distinct draws a row correct the aggregate of the history."""

    def prepare(self) -> None:
        assert self.method.neighbours == 2
        self.aggregated_x, self.lengths = self.adjacency @ self.x, self.operator.indptr.diff()
        with torch.no_grad():
            self.history = self.linears[0](self.aggregated_x).relu_()

    def iterate_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        (first, second), operator = self.linears, self.operator
        for targets in self.split_targets():
            lengths, uniforms = self.lengths[targets, None], self.draw_uniform(2, len(targets), 1)
            one = (uniforms[0] * lengths).long()
            offsets = torch.cat([one, one + 1 + (uniforms[1] * (lengths - 1)).long()], 1)
            entries = operator.indptr[targets, None] + offsets % lengths
            nodes, local = operator.columns[entries].unique(return_inverse=True)
            h = first(
                functional.dropout(self.aggregated_x[nodes], self.recipe.input_dropout)
            ).relu()
            change = (h - self.history[nodes]).index_select(0, local.flatten())
            weights = operator.values[entries] * (lengths / 2)
            z = (change.view(len(targets), 2, -1) * weights[..., None]).sum(1)
            z = z + operator.select_rows(targets).to_sparse_csr() @ self.history
            self.history[nodes] = h.detach()
            yield second(functional.dropout(z, self.recipe.dropout)), targets


class Subgraph(Baseline):
    """GraphSAINT's random walks, with the whole graph's weights and no normalisation."""

    def sample_walk_nodes(self) -> Tensor:
        graph = self.graph
        visited = [torch.randint(len(self.x), (self.method.budget,), device=self.x.device)]
        for _ in range(self.method.walk_length):
            nodes = visited[-1]
            degrees = graph.degrees[nodes]
            entries = graph.indptr[nodes] + (self.draw_uniform(len(nodes)) * degrees).long()
            reached = graph.indices[entries.clamp_(max=graph.num_entries - 1)]
            visited.append(reached.where(degrees > 0, nodes))
        return torch.cat(visited).unique()

    def iterate_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        for _ in range(ceil(len(self.x) / (self.method.budget * (self.method.walk_length + 1)))):
            nodes = self.sample_walk_nodes()
            subgraph: Matrix = self.operator.select_rows(nodes).select_columns(nodes)
            matrix, h = subgraph.to_sparse_csr(), self.x[nodes]
            for linear in self.linears[:-1]:
                h = self.activate(linear(Product.apply(matrix, matrix, h)))
            train_index = (self.labels[nodes] >= 0).nonzero().squeeze(1)
            logits = Product.apply(matrix, matrix, self.linears[-1](h))
            yield logits.index_select(0, train_index), nodes[train_index]


class Precomputed(Baseline):
    """SGC."""

    def prepare(self) -> None:
        for _ in range(self.method.k):
            self.x = self.adjacency @ self.x
        self.widths = [self.widths[0], self.widths[-1]]
        self.linears = self.build_layers(last_bias=True)

    def iterate_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        for targets in self.split_targets():
            yield self.linears[0](self.x[targets]), targets

    def compute_exact_logits(self) -> Tensor:
        return self.linears[0](self.x)
