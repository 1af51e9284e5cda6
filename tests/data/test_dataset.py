import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Data

from harness.data import Dataset, load_dataset
from harness.errors import UsageError
from tests.data.helpers import adjacency, arcs, both_ways, ids


def build(**changes):
    arrays = {"x": np.eye(3), "y": [0, 1, 0], "edge_index": [[0, 1], [1, 2]]}
    return Dataset.from_arrays("tiny", **arrays | changes)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), max_size=30))
def test_the_graph_is_symmetric_and_sorted_without_loops_or_repeats(pairs):
    edge_index = np.array(pairs).reshape(-1, 2).T
    graph = build(x=np.ones(6), y=[0, 1] * 3, edge_index=edge_index)
    assert arcs(graph) == both_ways(edge_index)
    assert adjacency(graph).has_canonical_format
    assert (graph.indptr.dtype, graph.indices.dtype) == (np.int64, np.int32)


@pytest.mark.parametrize("dtype", [np.int32, np.uint16, np.uint64, np.float64])
def test_a_high_edge_survives_narrow_ids(dtype):
    edge_index = np.array([[49_999], [49_998]], dtype=dtype)
    graph = build(x=np.ones(50_000), y=np.arange(50_000) % 2, edge_index=edge_index)
    assert arcs(graph) == {(49_999, 49_998), (49_998, 49_999)}


def test_every_input_form_gives_one_data_set():
    x, edges = np.eye(3, 9), torch.tensor([[0, 1], [1, 2]])
    matrix = sp.coo_array(([2.0, 3.0], edges.numpy()), shape=(3, 3))
    mask = torch.tensor([True, False, False])
    tensor = torch.tensor(x, requires_grad=True)
    forms = [
        build(x=x, train=[0]),
        build(x=sp.csc_matrix(x), edge_index=None, adjacency=matrix, train=[1, 0, 0]),
        build(x=tensor.to_sparse(), y=[[0.0], [1.0], [0.0]], train=mask),
        build(x=x, edge_index=[[0, 1], [2, 1], [1, 0]], y=["a", "b", "a"], train=[0]),
        load_dataset(Data(tensor, edges, y=torch.tensor([0, 1, 0]), train_mask=mask)),
    ]
    assert len({form.digest for form in forms}) == 1
    assert build(x=x, train=[1]).digest != forms[0].digest


def test_features_are_sparse_only_when_mostly_zero():
    assert isinstance(build(x=np.eye(3, 9)).features, sp.csr_array)
    x = build(x=sp.csr_array(np.asfortranarray([[0, 0], [1, -1], [2, 5]]))).features
    assert x.dtype == np.float32 and x.flags.c_contiguous
    assert x.tolist() == [[0, 0], [1, -1], [2, 5]]


@pytest.mark.parametrize(
    ("y", "names"),
    [([0.0, 1.0, np.nan], ("0", "1")), ([3, 7, -1], ("3", "7")), (["a", "b", None], ("a", "b"))],
)
def test_unlabelled_nodes_keep_their_edges_and_join_no_split(y, names):
    graph = build(y=y, train=[0], valid=[1], test=[2])
    assert (graph.labels.tolist(), graph.num_classes, graph.class_names) == ([0, 1, -1], 2, names)
    assert ids(graph.public) == [[0], [1], []]
    assert (1, 2) in arcs(graph)


def test_a_label_matrix_is_multilabel():
    graph = build(y=[[1, 1], [0, 0], [np.nan, np.nan]], train=[0, 1, 2])
    assert graph.multilabel and graph.metric == "micro-f1" and graph.labels.dtype == np.float32
    assert graph.public.train.tolist() == [0, 1]


def test_structural_features_tell_two_cliques_apart():
    cliques = sp.block_diag([sp.coo_array(np.ones((10, 10))), np.ones((10, 10)), np.zeros((1, 1))])
    x = build(x=None, y=[0] * 10 + [1] * 11, edge_index=None, adjacency=cliques).features
    assert x.dtype == np.float32 and np.isfinite(x).all()
    assert np.linalg.norm(x[0] - x[1]) < 0.1 * np.linalg.norm(x[0] - x[10])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"edge_index": [[0], [-1]]}, "node id -1"),
        ({"edge_index": [[0], [2**31]]}, "node id 2147483648"),
        ({"edge_index": [[0, 2], [0.5, 1]]}, "node id 0.5"),
        ({"edge_index": None}, "edge_index or adjacency"),
        ({"edge_index": None, "adjacency": sp.eye_array(4)}, r"shape \(4, 4\)"),
        ({"train": [2**32]}, "train holds the node id 4294967296"),
        ({"train": [0, 1], "test": [1]}, "node 1 is in both train and test"),
        ({"valid": [True, False]}, "valid mask has shape"),
        ({"x": [[1, 2], [3, np.inf], [5, 6]]}, "inf in row 1, column 1"),
        ({"x": sp.coo_array(([np.inf], ([2], [1])), shape=(3, 4))}, "inf in row 2, column 1"),
        ({"x": np.broadcast_to(np.float32(1), (3, 10**13))}, "10,000,000,000,000 values needs"),
        ({"y": [0, 1]}, "3 feature rows"),
        ({"y": [0, 0.5, 1]}, "0.5, which is not a class"),
        ({"x": None, "y": None}, "give x or y"),
        ({"columns": list("abcdefg")}, "7 column names"),
        ({"y": [[0, 2], [1, 0], [1, 1]]}, "2 in row 0, column 1"),
        ({"metric": "acuracy"}, "did you mean 'accuracy'"),
    ],
)
def test_bad_arrays_are_refused_by_value(changes, message):
    with pytest.raises(UsageError, match=message):
        build(**changes)


def test_what_is_dropped_or_replaced_is_logged(caplog):
    edges, y = torch.tensor([[0, 1], [1, 2]]), torch.tensor([0, 1, -1])
    split = {"train_idx": torch.tensor([0, 2]), "val_idx": torch.tensor([1])}
    graph = load_dataset(Data(None, edges, y=y, edge_weight=torch.ones(2), num_nodes=3, **split))
    assert ids(graph.public) == [[0], [1], []]
    for text in ("edge_weight", "direction is dropped", "no x", "left out of the split: 1"):
        assert text in caplog.text
    caplog.clear()
    build(edge_index=[[0, 1], [1, 0]])
    build(is_published=True)
    assert not caplog.text


def test_one_hot_labels_are_classes():
    assert build(y=np.eye(2)[[0, 1, 0]]).digest == build().digest


def test_a_label_matrix_may_have_unknown_entries():
    graph = build(y=[[np.nan, 1], [1, 1], [np.nan, np.nan]], train=[0, 1, 2])
    assert graph.public.train.tolist() == [0, 1] and np.isnan(graph.labels[0, 0])


def test_missing_numbers_get_one_indicator_for_each_pattern():
    x = np.array([[np.nan, np.nan, 1], [2, 3, np.nan], [4, 5, 6]])
    assert build(x=x).features.tolist() == [[0, 0, 1, 1, 0], [2, 3, 0, 0, 1], [4, 5, 6, 0, 0]]
    assert [column.stored_width for column in build(x=x, columns=list("abc")).columns] == [2, 2, 2]


@pytest.mark.parametrize(
    ("counts", "metric"),
    [
        ([60, 40], "accuracy"),
        ([5, 95], "average-precision"),
        ([80, 20], "macro-f1"),
        ([90, 5, 5], "macro-f1"),
    ],
)
def test_the_default_metric_suits_the_labels_outside_the_test_set(counts, metric):
    y = np.repeat(range(len(counts)), counts)
    assert build(x=np.ones(100), y=y).metric == metric
    assert build(x=np.ones(100), y=y, is_published=True).metric == "accuracy"
    split = {"train": range(100), "test": range(100, 1000)}
    assert build(x=np.ones(1000), y=np.r_[y, np.zeros(900)], **split).metric == metric


def test_the_columns_of_a_data_frame_get_their_types():
    x = pd.DataFrame({"size": [1.5, None, 3], "colour": ["red", "blue", "red"]}, index=[7, 8, 9])
    graph = build(x=x, y=pd.Series(["a", None, "A"]))
    assert graph.features.tolist() == [[1.5, 0, 0, 1], [0, 1, 1, 0], [3, 0, 0, 1]]
    assert graph.labels.tolist() == [0, -1, 0]
