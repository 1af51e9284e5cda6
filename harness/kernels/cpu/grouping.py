"""Label propagation and contraction, which shrink a graph for METIS on the host."""

import numpy as np

from harness.kernels.cpu.arrays import INT32, INT64, Array
from harness.kernels.cpu.compilation import compile_kernel

_GRAPH = f"{INT64}, {INT32}"


@compile_kernel(f"{_GRAPH}, {INT32}, i8, i8")
def propagate_labels(
    indptr: Array, indices: Array, group: Array, max_size: int, round_count: int
) -> None:
    """Moves each node to the group of most of its neighbours, among those below `max_size`."""
    sizes, votes = np.zeros(len(group), np.int32), np.zeros(len(group), np.int32)
    for node in range(len(group)):
        sizes[group[node]] += 1
    for _ in range(round_count):
        for node in range(len(group)):
            neighbours = indices[indptr[node] : indptr[node + 1]]
            for neighbour in neighbours:
                votes[group[neighbour]] += 1
            best = group[node]
            best_votes = votes[best]
            for neighbour in neighbours:
                candidate = group[neighbour]
                if votes[candidate] > best_votes and sizes[candidate] < max_size:
                    best, best_votes = candidate, votes[candidate]
                votes[candidate] = 0
            sizes[group[node]] -= 1
            sizes[best] += 1
            group[node] = best


@compile_kernel(f"{_GRAPH}, {INT32}, {INT64}, {INT64}, i4[:, ::1], i4[:, ::1]")
def find_heaviest_edges(
    indptr: Array,
    indices: Array,
    group: Array,
    members: Array,
    starts: Array,
    links: Array,
    edge_counts: Array,
) -> None:
    """Fills each group's row of `links` with the groups that it has most edges to.

    `edge_counts` takes the counts of those edges. Group g has members[starts[g]:starts[g + 1]].
    """
    votes, adjacent = np.zeros(len(links), np.int32), np.empty(len(links), np.int32)
    for own in range(len(links)):
        count = 0
        for node in members[starts[own] : starts[own + 1]]:
            for neighbour in indices[indptr[node] : indptr[node + 1]]:
                other = group[neighbour]
                if other != own:
                    if votes[other] == 0:
                        adjacent[count] = other
                        count += 1
                    votes[other] += 1
        for other in adjacent[:count]:
            rank = links.shape[1]
            while rank and edge_counts[own, rank - 1] < votes[other]:  # an insertion sort
                if rank < links.shape[1]:
                    links[own, rank] = links[own, rank - 1]
                    edge_counts[own, rank] = edge_counts[own, rank - 1]
                rank -= 1
            if rank < links.shape[1]:
                links[own, rank], edge_counts[own, rank] = other, votes[other]
            votes[other] = 0
