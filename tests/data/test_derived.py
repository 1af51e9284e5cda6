import numpy as np

from harness.data import Dataset, open_stored, store_dataset
from harness.data.derived import (
    extract_largest_component,
    separate_held_out_nodes,
    validate_on_last_nodes,
)
from tests.data.helpers import adjacency, ids

# A path 1 - 2 - 3 - 4 - 5, and a pair 0 - 6. Each node's feature is 1 more than its id.
GRAPH = Dataset.from_arrays(
    "g",
    x=np.arange(1.0, 8.0),
    y=[0, 1, 0, 1, 0, 1, 0],
    edge_index=[[1, 2, 3, 4, 0], [2, 3, 4, 5, 6]],
    train=[0, 2],
    valid=[3],
    test=[1, 4],
)


def origins(graph, nodes):
    return (graph.features[nodes, 0] - 1).tolist()


def test_the_largest_component_keeps_its_edges_labels_and_share_of_the_split():
    graph = open_stored(store_dataset(extract_largest_component(GRAPH)))
    assert (graph.node_ids.tolist(), graph.labels.tolist()) == ([1, 2, 3, 4, 5], [1, 0, 1, 0, 1])
    assert (adjacency(graph) != adjacency(GRAPH)[1:6, 1:6]).nnz == 0
    assert [origins(graph, part) for part in ids(graph.public)] == [[2], [3], [1, 4]]


def test_validating_on_the_last_nodes_trains_on_all_before_them_but_the_test_nodes():
    assert list(ids(validate_on_last_nodes(GRAPH).public)) == [[0, 2, 3, 5], [6], [1, 4]]


def test_parts_held_apart_each_see_the_training_nodes_and_nothing_else():
    graph = separate_held_out_nodes(GRAPH)
    assert [origins(graph, part) for part in ids(graph.public)] == [[0, 2], [3], [1, 4]]

    def neighbours(node):
        return origins(graph, graph.indices[graph.indptr[node] : graph.indptr[node + 1]])

    assert list(map(neighbours, graph.public.valid)) == [[2]]
    assert list(map(neighbours, graph.public.test)) == [[2], []]
    assert list(map(neighbours, graph.public.train)) == [[], [1]]
    assert graph.inductive
