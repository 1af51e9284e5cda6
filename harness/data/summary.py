"""The figures that describe a data set."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from harness.data.cleaning import count_nonzero, has_label
from harness.data.dataset import Dataset
from harness.data.duplicates import count_duplicates
from harness.data.loading import load_dataset
from harness.data.splits import get_default_split

if TYPE_CHECKING:
    from pandas import DataFrame

CHUNK_ROWS = 2**14


def info(source: Any, data_dir: str | Path | None = None) -> "DataFrame":
    """A data set's size, degrees, classes, homophily and split, as one row."""
    from pandas import DataFrame

    return DataFrame([compute_facts(source, data_dir)])


def compute_facts(source: Any, data_dir: str | Path | None = None) -> dict[str, Any]:
    """Plain values, ready for JSON. Those that need one label a node are None otherwise."""
    dataset = load_dataset(source, data_dir)
    degree = np.diff(dataset.indptr)
    x = dataset.features
    nonzero = count_nonzero(x)
    labelled = has_label(dataset.labels)
    single = not dataset.multilabel and labelled.any()
    largest = np.bincount(dataset.labels[labelled]).max() / labelled.sum() if single else None
    parts = dataset.public.parts if dataset.public else {}
    return {
        "name": dataset.name,
        "synthetic": dataset.synthetic,
        "nodes": dataset.num_nodes,
        "edges": dataset.num_edges,
        "features": int(x.shape[1]),
        "feature_density": float(nonzero / x.shape[0] / x.shape[1]),
        "classes": dataset.num_classes,
        "multilabel": dataset.multilabel,
        "labelled": int(labelled.sum()),
        "majority_share": None if largest is None else float(largest),
        "homophily": _compute_homophily(dataset) if single else None,
        "isolated": int((degree == 0).sum()),
        "duplicates": None if dataset.is_published else count_duplicates(dataset.first_copy),
        "mean_degree": float(degree.mean()),
        "median_degree": float(np.median(degree)),
        "max_degree": int(degree.max()),
        "split": get_default_split(dataset),
        **{part: len(parts[part]) if parts else None for part in ("train", "valid", "test")},
        "metric": dataset.metric,
        "inductive": dataset.inductive,
        "digest": dataset.digest,
    }


def _compute_homophily(dataset: Dataset) -> float | None:
    """The fraction of edges between labelled nodes whose ends have one class."""
    labels = dataset.labels.astype(np.min_scalar_type(-dataset.num_classes))
    same = total = 0
    for start in range(0, dataset.num_nodes, CHUNK_ROWS):
        indptr = dataset.indptr[start : start + CHUNK_ROWS + 1]
        own = np.repeat(labels[start : start + CHUNK_ROWS], np.diff(indptr))
        other = labels[dataset.indices[indptr[0] : indptr[-1]]]
        known = (own >= 0) & (other >= 0)
        same += int(np.count_nonzero(known & (own == other)))
        total += int(np.count_nonzero(known))
    return same / total if total else None
