"""Data sets made from another's nodes, as some papers' experiments need them."""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from harness.data.cleaning import has_label
from harness.data.dataset import Dataset, Split
from harness.data.splits import make_split
from harness.errors import UsageError


def extract_largest_component(dataset: Dataset) -> Dataset:
    component = connected_components(_build_adjacency(dataset), directed=False)[1]
    return induce_subgraph(dataset, np.flatnonzero(component == np.bincount(component).argmax()))


def induce_subgraph(dataset: Dataset, nodes: np.ndarray) -> Dataset:
    """The subgraph of the sorted `nodes`, with what they hold of each public split."""
    splits = [
        Split(*(np.flatnonzero(np.isin(nodes, ids)) for ids in split.parts.values()))
        for split in dataset.public_splits
    ]
    return _join_subgraphs(dataset, [nodes], splits)


def validate_on_last_nodes(dataset: Dataset) -> Dataset:
    """A public split that keeps the test nodes, and trains on all others but the highest ids."""
    _, valid, test = make_split(dataset, "public").parts.values()
    others = np.setdiff1d(np.flatnonzero(has_label(dataset.labels)), test)
    train, valid = np.split(others, [-len(valid)])
    return replace(dataset, public=Split(train, valid, test), more_public=())


def separate_held_out_nodes(dataset: Dataset) -> Dataset:
    """The subgraph of the training and test nodes, beside that of the training and valid nodes.

    An inductive run on its public split scores each held-out part without the other's nodes.
    """
    train, valid, test = make_split(dataset, "public").parts.values()
    ends = np.cumsum([len(train), len(test), len(train), len(valid)])
    new_train, new_test, _, new_valid = np.split(np.arange(ends[-1]), ends[:-1])
    groups = [np.concatenate([train, test]), np.concatenate([train, valid])]
    apart = _join_subgraphs(dataset, groups, [Split(new_train, new_valid, new_test)])
    return replace(apart, inductive=True, node_ids=None)


def _join_subgraphs(dataset: Dataset, groups: list[np.ndarray], splits: list[Split]) -> Dataset:
    if dataset.structural:
        raise UsageError(f"{dataset.name}'s features follow from all its edges, so it stays whole")
    whole, nodes = _build_adjacency(dataset), np.concatenate(groups)
    edges = sp.block_diag([whole[group][:, group] for group in groups], format="csr")
    edges.sort_indices()
    return replace(
        dataset,
        indptr=edges.indptr.astype(np.int64),
        indices=edges.indices.astype(np.int32),
        features=dataset.features[nodes],
        labels=dataset.labels[nodes],
        public=splits[0] if splits else None,
        more_public=tuple(splits[1:]),
        node_ids=nodes if dataset.node_ids is None else dataset.node_ids[nodes],
        first_copy=None,
        source_cells=None,
        link_split=None,
    )


def _build_adjacency(dataset: Dataset) -> sp.csr_array:
    ones = np.ones(len(dataset.indices), dtype=np.int8)
    return sp.csr_array((ones, dataset.indices, dataset.indptr), shape=(dataset.num_nodes,) * 2)
