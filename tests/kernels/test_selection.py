from collections import Counter
from itertools import combinations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.kernels import Csr, Scaled, backend
from tests.graphs import (
    CPU,
    KITE,
    assert_close,
    dense,
    fits,
    graph_of,
    graphs,
    matrices,
    noise,
    row_mean,
)

kernels = backend(CPU)
STAR = graph_of([(0, v) for v in range(1, 5)], 5).adjacency
ROOT = torch.tensor([0])


@st.composite
def selections(draw):
    """A matrix in either layout, its dense form, some rows and some distinct columns."""
    graph, loop = draw(graphs()), draw(st.sampled_from([0.0, 1.0, 2.5]))
    n = graph.num_nodes
    left, right = noise(2, n)
    matrix = Scaled(graph.indptr, graph.indices, left, right, loop)
    if draw(st.booleans()):
        matrix = kernels.take_rows(matrix, graph.nodes)
    rows, columns = (
        torch.tensor(draw(st.lists(st.integers(0, n - 1), unique=unique))).long()
        for unique in (False, True)
    )
    return matrix, left[:, None] * (dense(graph) + loop * torch.eye(n)) * right, rows, columns


@given(selections())
def test_take_and_restrict_match_dense_indexing(selection):
    matrix, a, rows, columns = selection
    assert_close(dense(kernels.take_rows(matrix, rows)), a[rows])
    assert_close(dense(kernels.restrict_columns(matrix, rows, columns)), a[rows][:, columns])


@given(selections(), st.sampled_from([1, 2, 5, 25]), st.booleans())
def test_a_sample_holds_k_true_entries_scaled_by_d_over_k(selection, fanout, replace):
    matrix, a, rows, _ = selection
    drawn = kernels.sample_entries(matrix, rows, fanout, replace, 5)
    d, k, row = (a[rows] != 0).sum(1), drawn.indptr.diff(), drawn.entry_rows()
    assert torch.equal(k, fanout * (d > 0) if replace else d.clamp(max=fanout))
    entries = a[rows][row, drawn.indices]
    assert entries.all()
    assert_close(drawn.values, entries * (d / k)[row])
    assert replace or torch.equal((dense(drawn) != 0).sum(1), k)


@given(selections())
def test_a_sample_does_not_depend_on_the_order_of_rows(selection):
    matrix, _, rows, _ = selection
    forward, backward = (
        kernels.sample_entries(matrix, r, 2, False, 5) for r in (rows, rows.flip(0))
    )
    assert torch.equal(dense(forward), dense(backward).flip(0))


def draw_pairs(replace):
    return [
        kernels.sample_entries(STAR, ROOT, 2, replace, key).indices.tolist() for key in range(1500)
    ]


def test_each_pair_of_four_neighbours_is_equally_likely():
    def is_uniform(pairs):
        counts = Counter(map(frozenset, pairs))
        return fits([counts[frozenset(pair)] for pair in combinations(range(1, 5), 2)], [1] * 6)

    pairs = draw_pairs(replace=False)
    assert is_uniform(pairs)
    # Two entries in a row from a random start: each neighbour is as likely, but not each pair.
    assert not is_uniform([(u, u % 4 + 1) for u, _ in pairs])


def test_draws_with_replacement_are_independent():
    def is_uniform(pairs):
        return fits(torch.tensor([4 * u + v - 5 for u, v in pairs]).bincount(None, 16), [1] * 16)

    assert is_uniform(draw_pairs(replace=True))
    assert not is_uniform(draw_pairs(replace=False))


@pytest.mark.parametrize(("restart", "expected"), [(0.3, True), (0.2, False)])
def test_walks_follow_the_chain_with_restart(restart, expected):
    graph = graph_of(*KITE)
    step, start = row_mean(dense(graph)), torch.eye(8)[4]
    probabilities = start
    for _ in range(3):
        probabilities = (0.7 * probabilities + 0.3 * start) @ step
    ends = kernels.draw_walks(graph.adjacency, torch.full((20_000,), 4), 3, restart, 1)[:, -1]
    assert fits(ends.bincount(minlength=8), probabilities) == expected


def test_a_walk_from_an_isolated_node_stays_there():
    assert kernels.draw_walks(graph_of(*KITE).adjacency, torch.tensor([7]), 2, 0, 1).tolist() == [
        [7, 7]
    ]


@given(matrices(), st.data())
def test_relabelling_puts_the_given_nodes_first_and_keeps_every_entry(matrix, data):
    first = data.draw(st.lists(st.integers(0, matrix.num_columns - 1), unique=True))
    nodes, local = kernels.relabel_columns(matrix, torch.tensor(first).long())
    assert nodes[: len(first)].tolist() == first
    assert sorted(nodes.tolist()) == sorted({*first, *matrix.indices.tolist()})
    assert_close(dense(local), dense(matrix)[:, nodes])


@pytest.mark.parametrize("threads", [1, 3, 64])
def test_restricting_with_any_thread_count_resets_the_lookup_tables(threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    table = noise(100, 100) * (noise(100, 100, seed=1) > torch.linspace(-3, 4, 100)[:, None])
    matrix, rows = Csr.from_scipy(table.numpy(), CPU), noise(100).argsort()[:40]
    for columns in (torch.arange(100), torch.tensor([99, 31, 32, 0]), rows[:0]):
        assert_close(
            dense(kernels.restrict_columns(matrix, rows, columns)), table[rows][:, columns]
        )


@pytest.mark.parametrize("degree", [41, 64, 65, 130])
def test_draws_from_a_long_row_are_distinct_and_uniform(degree):
    columns = torch.arange(degree, dtype=torch.int32).repeat(2000)
    matrix = Csr(degree * torch.arange(2001), columns, torch.ones(len(columns)), 2000)
    drawn = (
        backend(CPU).sample_entries(matrix, torch.arange(2000), 40, False, 1).indices.view(-1, 40)
    )
    assert drawn.sort().values.diff().min() > 0
    assert fits(drawn.flatten().bincount(), [1 / degree] * degree)
