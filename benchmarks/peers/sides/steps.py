"""The peers' training steps, one class a method."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, softplus

from benchmarks.peers.rows import FEW_BATCHES
from benchmarks.peers.sides.library import Library, Pattern, minibatches, to_pattern
from benchmarks.peers.sides.model import Model
from benchmarks.peers.sides.request import Request, get_derived_path, save_atomically


class Workload:
    """What `load` builds counts as the loaded graph, and what `prepare` builds as the run's."""

    loops = True
    precomputed = False

    def __init__(self, library: Library, request: Request) -> None:
        self.library, self.request, self.row = library, request, request.row
        # GAT attends to a node itself. Its loop is sampled like any edge, as in DGL's examples.
        has_loops = self.loops or self.row.layer == "gat"
        self.graph = load_graph(request).with_loops() if has_loops else load_graph(request)
        self.labels = torch.from_numpy(request.array("labels"))
        self.train = self.nodes("train", self.row.split)
        self.x = self.features()
        self.load()

    def nodes(self, part: str, split: int) -> Tensor:
        return torch.from_numpy(self.request.array(f"{part}_{split:d}"))

    def features(self) -> Tensor:
        return torch.from_numpy(self.request.array("features"))

    def new_model(self) -> Model:
        return Model(self.row, self.x.shape[1], int(self.labels.max()) + 1)

    def load(self) -> None:
        pass

    def prepare(self, model: Model) -> None:
        pass

    def losses(self, model: Model) -> Iterator[Tensor]:
        """One epoch."""
        raise NotImplementedError

    def loss(self, logits: Tensor, nodes: Tensor) -> Tensor:
        return cross_entropy(logits, self.labels.index_select(0, nodes))


class GraphSAGE(Workload):
    loops = False

    def load(self) -> None:
        self.epoch = self.library.neighbour_sampler(self.graph, self.train, self.row)

    def losses(self, model: Model) -> Iterator[Tensor]:
        for inputs, targets, means in self.epoch():
            yield self.loss(model(self.x.index_select(0, inputs), means), targets)


class LinkGraphSAGE(Workload):
    loops = False

    def load(self) -> None:
        self.batches = self.library.create_edge_sampler(self.graph, self.row)

    def new_model(self) -> Model:
        return Model(self.row, self.x.shape[1], self.row.hidden)

    def losses(self, model: Model) -> Iterator[Tensor]:
        for inputs, pairs, means in islice(self.batches, FEW_BATCHES):
            embeddings = model(self.x.index_select(0, inputs), means)
            src, dst = embeddings.index_select(0, pairs.T.flatten()).chunk(2)
            positives, negatives = (src * dst).sum(1).chunk(2)
            yield softplus(torch.cat([-positives, negatives])).mean()


class FullBatch(Workload):
    precomputed = True

    def load(self) -> None:
        self.operator = self.library.normalised(self.graph)

    def prepare(self, model: Model) -> None:
        self.raw, self.x = self.x, self.operator.apply(self.x)

    def losses(self, model: Model) -> Iterator[Tensor]:
        logits = model(self.x, [None, *[self.operator] * (self.row.layers - 1)])
        yield self.loss(logits.index_select(0, self.train), self.train)


class _FirstLayerPrecomputed(Workload):
    precomputed = True

    def load(self) -> None:
        self.matrix, self.scale = self.graph.to_scipy(), self.graph.lengths.float().rsqrt()
        self.file = get_derived_path(self.request.directory, "propagated")
        if not self.file.exists():
            save_atomically(self.file, self.library.normalised(self.graph).apply(self.x).numpy())

    def prepare(self, model: Model) -> None:
        # The raw features stay, as they do in the product, so that the peak counts the new ones.
        self.raw, self.x = self.x, torch.from_numpy(np.load(self.file))


class FastGCN(_FirstLayerPrecomputed):
    def load(self) -> None:
        super().load()
        squares = self.scale**2
        norms = self.library.block(self.graph, squares, squares).apply(torch.ones(len(squares), 1))
        self.q = norms.flatten().double() / norms.double().sum()
        self.cumulative = self.q.cumsum(0)

    def losses(self, model: Model) -> Iterator[Tensor]:
        t = self.row.samples
        for targets in minibatches(self.train, self.row.batch_size):
            drawn = torch.searchsorted(self.cumulative[:-1], torch.rand(t, dtype=torch.float64))
            nodes, times = drawn.unique(return_counts=True)
            pattern = to_pattern(self.matrix[targets.numpy()][:, nodes.numpy()])
            right = (self.scale[nodes] * times / (t * self.q[nodes])).float()
            block = self.library.block(pattern, self.scale[targets], right)
            yield self.loss(model(self.x.index_select(0, nodes), [None, block]), targets)


class VRGCN(_FirstLayerPrecomputed):
    """History is kept with its column scale, so that its sum needs no weights."""

    @torch.no_grad()
    def prepare(self, model: Model) -> None:
        super().prepare(model)
        self.history = model.layers[0](self.x).relu_().mul_(self.scale[:, None])
        self.rng = np.random.default_rng(0)

    def losses(self, model: Model) -> Iterator[Tensor]:
        first, last = model.layers
        for targets in minibatches(self.train, self.row.batch_size):
            whole, left = to_pattern(self.matrix[targets.numpy()]), self.scale[targets]
            drawn = draw_entries(whole, self.row.neighbours, self.rng)
            distinct, positions = np.unique(drawn.indices, return_inverse=True)
            nodes = torch.from_numpy(distinct).long()
            local = Pattern(drawn.indptr, positions.astype(np.int32), len(nodes))
            sampled = self.library.block(local, left * whole.lengths / drawn.lengths)
            h = first(self.x.index_select(0, nodes)).relu_() * self.scale[nodes, None]
            z = sampled.apply(h - self.history.index_select(0, nodes))
            z = z + self.library.block(whole, left).apply(self.history)
            self.history.index_copy_(0, nodes, h.detach())
            yield self.loss(model.dropout(z) @ last.weight, targets)


class ClusterGCN(Workload):
    def load(self) -> None:
        part = self.get_parts()
        self.clusters = part.argsort(stable=True).split(part.bincount().tolist())
        self.induced = self.library.subgraph_sampler(self.graph)
        self.known = torch.full_like(self.labels, -100)  # which cross_entropy ignores
        self.known[self.train] = self.labels[self.train]

    def get_parts(self) -> Tensor:
        return torch.from_numpy(np.load(get_derived_path(self.request.directory, "parts")))

    def losses(self, model: Model) -> Iterator[Tensor]:
        for chosen in minibatches(torch.arange(len(self.clusters)), self.row.q):
            nodes = torch.cat([self.clusters[index] for index in chosen.tolist()])
            logits = model(self.x.index_select(0, nodes), [self.induced(nodes)] * self.row.layers)
            yield cross_entropy(logits, self.known[nodes])


STEPS = {
    "graphsage": GraphSAGE,
    "gcn": FullBatch,
    "fastgcn-is": FastGCN,
    "vrgcn": VRGCN,
    "clustergcn": ClusterGCN,
    "link": LinkGraphSAGE,
}


def draw_entries(pattern: Pattern, count: int, rng: np.random.Generator) -> Pattern:
    """Up to `count` distinct entries of each row, by Floyd's method."""
    tops = np.diff(pattern.indptr)[:, None] - count + np.arange(count)
    chosen = np.where(tops >= 0, rng.random(tops.shape) * (tops + 1), -1).astype(np.int64)
    for j in range(1, count):
        repeated = (chosen[:, :j] == chosen[:, [j]]).any(axis=1)
        chosen[repeated, j] = tops[repeated, j]
    indptr = np.concatenate([[0], (tops >= 0).sum(axis=1).cumsum()]).astype(np.int32)
    indices = pattern.indices[(pattern.indptr[:-1, None] + chosen)[tops >= 0]]
    return Pattern(indptr, indices, pattern.columns)


def load_graph(request: Request) -> Pattern:
    indptr = request.array("indptr").astype(np.int32)
    return Pattern(indptr, request.array("indices"), len(indptr) - 1)
