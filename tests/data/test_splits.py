import numpy as np
import pytest

from harness.data import SPLITS, Dataset, get_default_split, make_split
from harness.errors import UsageError
from tests.data.helpers import ids

LABELS = np.repeat([0, 1, -1], [100, 200, 20])


def build(y=LABELS, **split):
    return Dataset.from_arrays("g", x=np.ones(len(y)), y=y, edge_index=[], **split)


PUBLIC = build(train=[0, 100], valid=[1, 101, 300], test=[2, 102])


@pytest.mark.parametrize(
    ("kind", "counts"),
    [
        ("public", [[1, 1], [1, 1], [1, 1]]),
        ("full", [[98, 198], [1, 1], [1, 1]]),
        ("random", [[60, 120], [20, 40], [20, 40]]),
        ("per-class", [[20, 20], [30, 30], [50, 150]]),
    ],
)
def test_parts_are_disjoint_sorted_and_of_the_stated_sizes(kind, counts):
    parts = ids(make_split(PUBLIC, kind, seed=3))
    assert [np.bincount(LABELS[part]).tolist() for part in parts] == counts
    assert all(part == sorted(part) for part in parts)
    assert len(set().union(*parts)) == np.sum(counts)


@pytest.mark.parametrize("kind", SPLITS)
def test_only_drawn_splits_follow_the_seed(kind):
    first, again, other = (ids(make_split(PUBLIC, kind, seed)) for seed in (0, 0, 1))
    assert first == again
    assert (first != other) == (kind in ("random", "per-class", "public-sizes"))


def test_a_redrawn_public_split_keeps_its_sizes_and_its_training_labels_a_class():
    graph = build(train=[0, 1, 2, 100], valid=range(3, 23), test=range(101, 201))
    train, valid, test = ids(make_split(graph, "public-sizes", seed=3))
    assert (np.bincount(LABELS[train]).tolist(), len(valid), len(test)) == ([3, 1], 20, 100)
    assert len({*train, *valid, *test}) == 124
    assert set(LABELS[valid]) == set(LABELS[test]) == {0, 1}


def test_seeds_take_turns_among_several_public_splits():
    roles = np.array([[0, 1], [1, 2], [2, 0]])
    graph = build([0, 1, 0], train=roles == 0, valid=roles == 1, test=roles == 2)
    assert [make_split(graph, "public", seed).train[0] for seed in range(3)] == [0, 2, 0]


def test_the_default_is_public_where_there_is_one():
    assert (get_default_split(PUBLIC), get_default_split(build())) == ("public", "random")


def test_multilabel_nodes_are_drawn_as_one_group():
    split = make_split(build(np.ones((10, 2))), "random", 0)
    assert list(map(len, ids(split))) == [6, 2, 2]


@pytest.mark.parametrize(
    ("graph", "kind", "message"),
    [
        (build(), "full", "has none"),
        (build(train=[0], test=[1]), "public", "no valid node"),
        (build([0, 1]), "random", "too few labels"),
        (build([0, 1] * 40), "per-class", "no test node"),
        (build(np.ones((10, 2))), "per-class", "one label a node"),
        (build(), "randon", "did you mean 'random'"),
    ],
)
def test_an_impossible_split_is_refused(graph, kind, message):
    with pytest.raises(UsageError, match=message):
        make_split(graph, kind, 0)


@pytest.mark.parametrize("seed", range(3))
def test_duplicate_nodes_stay_in_one_partition(seed):
    originals = np.r_[0:30, np.repeat(np.arange(30, 70), 4)]
    x = np.sin(originals)
    x[-1] = 9  # Equal neighbours and label alone make no copy.
    arrays = {"x": x, "y": originals % 2, "edge_index": [range(190), (originals + 1) % 30]}
    graph = Dataset.from_arrays("g", **arrays, notes=(notes := []))
    assert any("119 extra copies in 40 groups" in note for note in notes)

    def count_separated(graph):
        parts = [
            set(originals[p[p < 189]]) for p in make_split(graph, "random", seed).parts.values()
        ]
        return sum(map(len, parts)) - len(set().union(*parts))

    assert count_separated(graph) == 0
    assert count_separated(Dataset.from_arrays("g", **arrays, is_published=True)) > 10
    assert abs(len(make_split(graph, "random", seed).train) - 114) <= 6
