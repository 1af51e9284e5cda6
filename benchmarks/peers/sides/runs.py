"""The peers' whole runs, which validate after every epoch and test the best weights."""

from collections.abc import Iterator

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.peers.sides.library import minibatches
from benchmarks.peers.sides.model import Model, with_transpose
from benchmarks.peers.sides.steps import ClusterGCN, GraphSAGE, Workload, load_graph


class Run(Workload):
    def load(self) -> None:
        self.operator = self.library.normalised(self.graph)

    def logits(self, model: Model, nodes: Tensor) -> Tensor:
        raise NotImplementedError


class SGC(Run):
    def prepare(self, model: Model) -> None:
        self.propagated = self.operator.apply(self.operator.apply(self.x))

    def logits(self, model: Model, nodes: Tensor) -> Tensor:
        return model(self.propagated.index_select(0, nodes), [None])

    def losses(self, model: Model) -> Iterator[Tensor]:
        for targets in minibatches(self.train, self.row.batch_size):
            yield self.loss(self.logits(model, targets), targets)


class SparseGCN(Run):
    """Features in CSR, with their transpose made once. Dropout draws for the stored values only."""

    def features(self) -> Tensor:
        values, indices, indptr = (
            self.request.array(f"features_{part}") for part in ("data", "indices", "indptr")
        )
        positions = scipy.sparse.csr_array((np.arange(len(values)), indices, indptr))
        self.patterns = positions, positions.T.tocsr()
        self.order = torch.from_numpy(self.patterns[1].data)
        return _csr(positions, torch.from_numpy(values))

    def logits(self, model: Model, nodes: Tensor) -> Tensor:
        first, last = model.layers
        values = functional.dropout(self.x.values(), self.row.input_dropout, model.training)
        times = with_transpose(
            lambda weight: _csr(self.patterns[0], values) @ weight,
            lambda gradient: _csr(self.patterns[1], values.index_select(0, self.order)) @ gradient,
        )
        h = (self.operator.apply(times(first.weight)) + first.bias).relu_()
        return last(model.dropout(h), self.operator).index_select(0, nodes)

    def losses(self, model: Model) -> Iterator[Tensor]:
        yield self.loss(self.logits(model, self.train), self.train)


class GraphSAGERun(GraphSAGE, Run):
    """Evaluation is one pass over the whole graph."""

    def load(self) -> None:
        super().load()
        self.operator = self.library.create_mean(self.graph)

    def logits(self, model: Model, nodes: Tensor) -> Tensor:
        return model(self.x, [self.operator] * self.row.layers).index_select(0, nodes)


class ClusterGCNRun(ClusterGCN, Run):
    def load(self) -> None:
        super().load()
        Run.load(self)

    def get_parts(self) -> Tensor:
        return self.library.partitioner(load_graph(self.request))(self.row.parts)

    logits = GraphSAGERun.logits


COMMANDS = {"graphsage": GraphSAGERun, "clustergcn": ClusterGCNRun}
RUNS = {"sgc": SGC, "gcn": SparseGCN}


def _csr(pattern: scipy.sparse.csr_array, values: Tensor) -> Tensor:
    indptr, indices = (torch.from_numpy(a).int() for a in (pattern.indptr, pattern.indices))
    return torch.sparse_csr_tensor(indptr, indices, values, pattern.shape, check_invariants=False)
