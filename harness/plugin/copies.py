"""Batches of disjoint subgraphs, in which one node may have several independent copies."""

from itertools import accumulate

import torch
from torch import Tensor

from harness.data.graph import Graph, find_first_occurrences, locate_ids
from harness.errors import PluginError
from harness.kernels import Csr, backend, compute_indptr
from harness.plugin.block import Block, SubgraphBlock
from harness.plugin.operator import Operator

# Above this many entries a subgraph, one kernel call for each is faster than a search for all.
_MIN_ENTRIES_PER_CALL = 2000


class CopiesBlock(SubgraphBlock):
    """`rows` has the node of each copy, and `local` the weights between the copies."""

    @property
    def is_rescalable(self) -> bool:
        return False  # The edges have also decided which nodes are copied.


def join_subgraphs(graph: Graph, nodes: Tensor, subgraph_ids: Tensor) -> Graph:
    """Return the disjoint union of induced subgraphs, whose node i is a copy of nodes[i]."""
    keys, order = (subgraph_ids * graph.num_nodes + nodes).sort()
    if (keys.diff() == 0).any():
        raise PluginError("a subgraph must not list a node twice")
    sizes = subgraph_ids[order].unique_consecutive(return_counts=True)[1]
    if nodes.is_cpu and graph.degrees[nodes].sum() > _MIN_ENTRIES_PER_CALL * len(sizes):
        lengths, indices = _restrict_each(graph, nodes[order], sizes.tolist())
    else:
        lengths, indices = _search_entries(graph, keys)
    values = torch.ones(len(indices), device=nodes.device)
    by_key = Csr(compute_indptr(lengths), order[indices].int(), values, len(nodes))
    joined = backend(nodes.device).take_rows(by_key, order.argsort())
    return Graph(joined.indptr, joined.indices, False, lambda: graph.keys[nodes])


def _restrict_each(graph: Graph, nodes: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
    """Return each copy's degree, and its neighbours' indices. `nodes` are sorted by subgraph."""
    restrict = backend(nodes.device).restrict_columns
    parts = [restrict(graph.adjacency, ids, ids) for ids in nodes.split(sizes)]
    starts = accumulate(sizes, initial=0)
    indices = [part.indices + start for part, start in zip(parts, starts, strict=False)]
    return torch.cat([part.indptr.diff() for part in parts]), torch.cat(indices)


def _search_entries(graph: Graph, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Like `_restrict_each`, for all subgraphs at once. `keys` are subgraph * num_nodes + node."""
    nodes = keys % graph.num_nodes
    # Dropping the edges that leave all subgraphs first is much cheaper than searching for them.
    union, local_nodes = locate_ids(nodes, nodes[:0], graph.num_nodes)
    start, lengths, indices = 0, [nodes[:0]], [nodes[:0]]
    for block in Operator.sum(graph.subgraph(union)).chunks(local_nodes) if len(nodes) else ():
        rows, stop = block.weights.entry_rows(), start + len(block.rows)
        queries = (keys[start:stop] - nodes[start:stop])[rows] + union[block.columns]
        positions = torch.searchsorted(keys, queries).clamp_(max=len(keys) - 1)
        is_inside = keys[positions] == queries
        lengths.append(rows[is_inside].bincount(minlength=stop - start))
        indices.append(positions[is_inside])
        start = stop
    return torch.cat(lengths), torch.cat(indices)


def localise_copies(
    targets: Tensor, blocks: list[Block]
) -> tuple[Tensor, list[Block], Tensor | None]:
    """Return the targets and blocks over the ids of copies, and the node of each copy.

    A target stands for its first copy. A batch without copies is returned as it is, with None.
    """
    block = next((block for block in blocks if isinstance(block, CopiesBlock)), None)
    if block is None:
        return targets, blocks, None
    if any(other is not block for other in blocks):
        raise PluginError("the block from copy_subgraphs() must serve every hop of its batch")
    num_copies = len(block.rows)
    copy_ids = torch.arange(num_copies, device=targets.device)
    union, indices = locate_ids(torch.cat([block.rows, targets]), targets[:0], block.num_nodes)
    first_copies = find_first_occurrences(indices[:num_copies], len(union))
    if (is_absent := first_copies == num_copies).any():
        raise PluginError(f"no subgraph has a copy of the target {int(union[is_absent][0])}")
    local = SubgraphBlock(copy_ids, block.local, num_copies)
    return first_copies[indices[num_copies:]], [local] * len(blocks), block.rows
