import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness import Features, Operator, Rng
from tests.graphs import (
    KITE,
    assert_close,
    dense,
    graph_of,
    graphs,
    noise,
    ring,
    row_mean,
    symmetric,
    widths,
)


@given(graphs())
def test_named_operators_match_their_formulas(graph):
    a = dense(graph)
    assert_close(dense(Operator.symmetric(graph)), symmetric(a))
    assert_close(dense(Operator.mean(graph)), row_mean(a))
    assert_close(dense(Operator.mean(graph, loop=True)), row_mean(a + torch.eye(len(a))))
    assert_close(dense(Operator.sum(graph)), a)


@given(graphs(), st.sampled_from([1, 5, 1000]))
def test_chunks_rebuild_the_operator(graph, entries):
    p = Operator.mean(graph)
    for same in Operator.from_blocks(list(p.chunks(entries=entries))), Operator(p.to_scipy()):
        assert_close(dense(same), dense(p))
        assert_close(same.column_norms(), dense(p).square().sum(0))
        assert torch.equal(same.lengths, graph.degrees)


def test_a_subgraph_is_placed_back_at_its_global_ids():
    graph, nodes = graph_of(*KITE), [5, 0, 4, 2]
    expected = torch.zeros(4, 8)
    expected[:, nodes] = row_mean(dense(graph)[nodes][:, nodes])
    block = Operator.mean(graph.subgraph(nodes)).placed(nodes, 8)
    assert block.rows.tolist() == nodes
    assert_close(dense(block), expected)


def test_a_fanout_above_the_degree_gives_the_whole_row():
    p = Operator.mean(graph_of(*ring(10)))
    assert_close(dense(p.sample(range(10), 25, Rng(0))), dense(p))


@pytest.mark.parametrize("density", [0.01, 0.1, 1])
@given(graphs(), widths)
def test_features_propagate_and_concatenate_alike_sparse_or_dense(density, graph, width):
    x = noise(graph.num_nodes, width)
    x *= torch.special.ndtr(noise(*x.shape, seed=1)) < density
    p = Operator.mean(graph)
    for features in Features(x.numpy()), Features(scipy.sparse.csr_array(x.numpy())):
        both = features.concat(features.propagate(p))
        assert_close(torch.tensor(both.to_numpy()), torch.cat([x, dense(p) @ x], 1))


@pytest.mark.parametrize("hops", [0, 1, 2, 5])
@pytest.mark.parametrize("density", [0.01, 1])
def test_further_hops_in_strips_equal_powers_and_leave_the_features_alone(hops, density):
    x = noise(40, 600) * (torch.special.ndtr(noise(40, 600, seed=1)) < density)
    features, p = Features(scipy.sparse.csr_array(x.numpy())), Operator.mean(graph_of(*ring(40)))
    found = features.propagate(p, hops).to_numpy()
    assert_close(torch.tensor(found), dense(p).matrix_power(hops) @ x)
    assert (features.to_numpy() == x.numpy()).all()


def test_features_hand_out_copies():
    features = Features(torch.ones(2, 2))
    features.to_numpy()[:] = 0
    assert features.to_numpy().all()
