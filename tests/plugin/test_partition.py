from itertools import combinations

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import Graph, Rng, UsageError, partition
from harness.data.synthetic import Synthetic
from harness.plugin import metis
from tests.graphs import graph_of, graphs, ring
from tests.trainers import create_dataset, create_trainer


@pytest.mark.parametrize("by", ["metis", "louvain", "random"])
@settings(max_examples=40)
@given(graphs(), st.integers(1, 16))
def test_parts_are_not_empty_hold_each_node_once_and_follow_the_seed(by, graph, count):
    parts = partition(graph, count, Rng(0), by)
    assert len(parts) <= count
    assert all(map(len, parts))
    assert torch.equal(torch.cat(parts).sort().values, graph.nodes)
    assert all(map(torch.equal, parts, partition(graph, count, Rng(0), by)))


@pytest.mark.parametrize("by", ["metis", "louvain"])
def test_two_cliques_are_cut_at_their_bridge(by):
    evens, odds = list(range(0, 12, 2)), list(range(1, 12, 2))
    graph = graph_of([*combinations(evens, 2), *combinations(odds, 2), (0, 1)], 12)
    assert sorted(part.tolist() for part in partition(graph, 2, Rng(0), by)) == [evens, odds]


def test_a_directed_path_is_cut_as_an_undirected_one():
    graph = create_trainer(
        "mlp", create_dataset([(0, 1), (1, 2), (2, 3), (3, 3)], 4)
    ).task.train_view.graph
    assert sorted(part.tolist() for part in partition(graph, 2, Rng(0))) == [[0, 1], [2, 3]]


def test_an_unknown_partitioner_gets_a_suggestion():
    with pytest.raises(UsageError, match="did you mean 'metis'"):
        partition(graph_of(*ring(4)), 2, Rng(0), "metsi")


@pytest.mark.parametrize("max_direct_nnz", [40_000, 1000], ids=["sparsified", "coarsened"])
def test_a_reduced_copy_is_cut_nearly_as_well_as_the_graph(max_direct_nnz, monkeypatch):
    recipe = Synthetic("", 2400, 60_000, 2, 4, train=10, valid=10, community=100, signal=1)
    dataset = recipe.generate("synthetic")
    graph = Graph(torch.as_tensor(dataset.indptr), torch.as_tensor(dataset.indices))

    def count_internal_edges(by):
        parts = partition(graph, 12, Rng(0), by)
        assert torch.equal(torch.cat(parts).sort().values, graph.nodes)
        assert max(map(len, parts)) < 1.25 * 200
        return sum(graph.subgraph(nodes).num_entries for nodes in parts)

    direct = count_internal_edges("metis")
    monkeypatch.setattr(metis, "MAX_DIRECT_NNZ", max_direct_nnz)
    assert count_internal_edges("metis") > 0.85 * direct > 3 * count_internal_edges("random")


def test_a_failure_of_metis_is_a_memory_error(monkeypatch):
    def fail(*arguments, **options):
        raise RuntimeError("Caught an unknown exception!")

    monkeypatch.setattr("pymetis.part_graph", fail)
    with pytest.raises(MemoryError, match="METIS could not partition 20 entries"):
        partition(graph_of(*ring(10)), 2, Rng(0))
