"""One layer of exact inference: the nodes that it needs, and its computation in chunks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from harness.data.disk import is_disk_enabled, limit_chunk_size
from harness.data.feature_store import FeatureStore, allocate_matrix
from harness.kernels import Aggregation, Csr, Rows
from harness.nn.layers import AggregatedRows, GCNLayer
from harness.nn.model import Model
from harness.plugin.features import multiply_rows
from harness.plugin.hop import BlockSize, Hop
from harness.plugin.operator import CHUNK_ENTRIES, Operator, get_chunk_scale
from harness.training.loader import send_hop

# A chunk's temporary tensors have about this many elements.
CHUNK_ELEMENTS = 2**22


@dataclass(eq=False)
class Chunk:
    """Some rows of a stage.

    Attributes:
        indices: The rows of the input store that the layer reads: a plugin layer's sources, or
            a fused layer's own rows.
        weights: For a fused layer, its block over the rows of the input store.
        neighbours: weights @ input, if that is cached.
    """

    hop: Hop
    indices: Tensor
    weights: Csr | None = None
    neighbours: Tensor | None = None


class Stage:
    """Computes layer `index` for `rows` from a store that holds `sources`, or all nodes if None."""

    def __init__(
        self,
        model: Model,
        index: int,
        operator: Operator,
        features: FeatureStore,
        rows: Tensor,
        caches_input: bool = False,
    ) -> None:
        """With `caches_input`, a fused first layer aggregates the features once for all calls."""
        self.model, self.index, self.operator, self.rows = model, index, operator, rows
        self.layer = layer = model.layers[index]
        self.is_fused = model.is_fused[index] and layer.aggregates
        is_sparse = index == 0 and features.is_sparse and layer.takes_sparse
        self.caches_input = caches_input and self.is_fused and index == 0 and not is_sparse
        nnz = int(operator.lengths[rows].sum()) if layer.aggregates else 0
        widths, num_nodes = (layer.in_width, layer.out_width), operator.num_nodes
        size = BlockSize(len(rows), nnz, min(len(rows) + nnz, num_nodes))
        # Whether the input is multiplied by the weights before it is aggregated.
        self.projects_first = (
            self.is_fused
            and not self.caches_input
            and (is_sparse or size.should_project_first(*widths))
        )
        reads_features = index == 0 and not self.projects_first
        self._max_nnz = limit_chunk_size(CHUNK_ENTRIES * get_chunk_scale(rows.device))
        self.sources = None if reads_features else self._find_sources()
        self.size = size if self.sources is None else size._replace(num_sources=len(self.sources))
        scale, width = get_chunk_scale(rows.device), max(0 if is_sparse else widths[0], widths[1])
        self.chunk_rows = max(limit_chunk_size(CHUNK_ELEMENTS * scale) // width, 1)
        self.is_large = len(rows) > self.chunk_rows // 4 or nnz > CHUNK_ENTRIES // 4
        is_small = nnz + len(rows) <= self._max_nnz
        self._chunks = list(self._build_chunks()) if is_small and not self.caches_input else None

    def project(self, h: Rows) -> list[Tensor]:
        """Return the products that replace input rows when the stage projects first."""
        assert isinstance(self.layer, GCNLayer)
        # The first layer reads its own rows from the features instead.
        own = self.layer.get_own_linear() if self.index else None
        return [multiply_rows(h, linear.weight) for linear in (self.layer.linear, own) if linear]

    def compute_chunks(
        self, stores: Sequence[FeatureStore], initial: tuple[FeatureStore, Tensor] | None
    ) -> Iterator[Tensor]:
        """Yield each chunk's output before the activation.

        Args:
            stores: The input, or its products from `project` followed at the first layer by the
                features.
            initial: The input layer's output, and each node's row in it.
        """
        if self.caches_input and self._chunks is None:
            self._chunks = list(self._cache_neighbours(stores[0]))
        for chunk in self._chunks or self._build_chunks():
            if self.is_fused:
                yield self._compute_fused(chunk, stores)
                continue
            hop = send_hop(chunk.hop, stores[0].transfer)
            if initial and self.layer.reads_initial:
                hop = replace(hop, initial=initial[0].read(initial[1][chunk.hop.rows]))  # type: ignore[arg-type]
            yield self.model.run_layer(self.index, stores[0].read(chunk.indices), hop)

    def _compute_fused(self, chunk: Chunk, stores: Sequence[FeatureStore]) -> Tensor:
        layer, own_rows = self.layer, None
        assert isinstance(layer, GCNLayer)
        if layer.get_own_linear() is not None:
            own_rows = stores[-1].read(chunk.indices if self.index else chunk.hop.rows)
        if chunk.neighbours is not None:
            neighbours = stores[0].transfer.send(chunk.neighbours)
        else:
            neighbours = stores[0].aggregate(chunk.weights)  # type: ignore[arg-type]
        if not self.projects_first:
            return self.model.run_layer(self.index, AggregatedRows(neighbours, own_rows), chunk.hop)
        if layer.linear.bias is not None:
            neighbours += layer.linear.bias
        if self.index == 0:
            neighbours = layer.add_own_term(neighbours, own_rows)
        elif own_rows is not None:
            neighbours += own_rows  # type: ignore[arg-type]
        return self.model.normalise(self.index, neighbours)

    def _cache_neighbours(self, features: FeatureStore) -> Iterator[Chunk]:
        shape, device, start = (len(self.rows), features.width), self.rows.device, 0
        file = allocate_matrix(*shape, device) if is_disk_enabled() else None
        for chunk in self._build_chunks():
            neighbours = features.aggregate(chunk.weights).to(device)  # type: ignore[arg-type]
            if file is not None:
                neighbours = file[start : start + len(neighbours)].copy_(neighbours)
            start += len(neighbours)
            yield Chunk(chunk.hop, chunk.indices, neighbours=neighbours)

    def _find_sources(self) -> Tensor | None:
        num_nodes = self.operator.num_nodes
        if len(self.rows) == num_nodes:
            return None
        if not self.layer.aggregates:
            return self.rows
        is_source = torch.zeros(num_nodes, dtype=torch.bool, device=self.rows.device)
        is_source[self.rows] = self.layer.reads_self is not False
        # Near the whole graph, selecting the nodes costs more than the rows that it saves.
        max_sources = num_nodes * (0.9 if self.index else 0.5)
        for block in self.operator.chunks(self.rows, self._max_nnz):
            is_source[block.weights.indices] = True
            if is_source.count_nonzero() > max_sources:
                return None
        return is_source.nonzero().squeeze(1) if is_source.any() else None

    def _build_chunks(self) -> Iterator[Chunk]:
        store_rows = None if self.sources is None else index_nodes(self.sources, self.operator)

        def locate(ids: Tensor) -> Tensor:
            return ids if store_rows is None else store_rows.index_select(0, ids).to(ids.dtype)

        row_chunks: Iterable[Tensor] = self.rows.split(self.chunk_rows)
        if not self.layer.aggregates:
            yield from (Chunk(Hop(rows, rows), locate(rows)) for rows in row_chunks)
            return
        max_nnz = self.chunk_rows if self.model.traits[self.index].lists_entries else self._max_nnz
        rows_first = self.layer.reads_self is not False
        for block in (b for rows in row_chunks for b in self.operator.chunks(rows, max_nnz)):
            rows, weights = block.rows, block.weights
            if self.is_fused:
                num_columns = weights.num_columns if self.sources is None else len(self.sources)
                weights = Csr(weights.indptr, locate(weights.indices), weights.values, num_columns)
                yield Chunk(Hop(rows, rows), locate(rows), weights)
            else:
                sources, weights = block.relabel(rows_first)
                hop = Hop(rows, sources, Aggregation(weights), rows_lead_sources=rows_first)
                yield Chunk(hop, locate(sources))


def index_nodes(nodes: Tensor, operator: Operator) -> Tensor:
    """Return a table that gives each of `nodes` its index."""
    indices = torch.arange(len(nodes), dtype=torch.int32, device=nodes.device)
    return indices.new_zeros(operator.num_nodes).index_copy_(0, nodes, indices)
