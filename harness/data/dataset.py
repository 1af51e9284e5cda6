"""An undirected graph with node features and labels."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from harness.data import cleaning
from harness.data.cleaning import Features
from harness.data.columns import FeatureColumn, create_matrix_column, encode_matrix
from harness.data.duplicates import describe_duplicates, find_duplicates
from harness.data.labels import choose_metric, clean_labels
from harness.data.link_split import LinkSplit
from harness.data.roles import clean_roles, describe_absent_classes, draw_roles
from harness.data.structural import compute_node_keys, compute_structural_features
from harness.errors import UsageError, create_unknown_name_error

METRICS = ("accuracy", "micro-f1", "macro-f1", "roc-auc", "average-precision")


@dataclass(frozen=True, eq=False)
class Split:
    """Three disjoint sets of labelled nodes, as sorted int64 ids."""

    train: np.ndarray
    valid: np.ndarray
    test: np.ndarray

    @classmethod
    def from_roles(cls, roles: np.ndarray) -> Self:
        """From one number a node: 0 for train, 1 for valid, 2 for test, else none of them."""
        return cls(*(np.flatnonzero(roles == role).astype(np.int64) for role in range(3)))

    @property
    def parts(self) -> dict[str, np.ndarray]:
        return {"train": self.train, "valid": self.valid, "test": self.test}


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Build one with `from_arrays` or `load_dataset`, and do not write to its arrays.

    Attributes:
        indptr, indices: The graph as CSR (int64, int32): symmetric, sorted, no loop or repeat.
        features: Unscaled; C-contiguous, or CSR when at most 15% is non-zero. They are float32,
            unless they are dense and were given as float16.
        labels: int64 classes with -1 for none, or a float32 matrix of 0, 1 and NaN (unknown).
        public: The data set's own split.
        more_public: The rest of its own splits, where it comes with several.
        metric, inductive: What is customary for this data set.
        synthetic: Whether the graph is generated.
        class_names, node_ids: What the source calls each class and each node.
        columns: What the source calls the features, if anything: see `feature_columns`.
        is_published: Whether this is a built-in data set, which keeps its customary protocol.
        first_copy: For each node, the first node with equal features, label and neighbours.
            None if there are no duplicate nodes.
        source_cells: The bytes of an Arrow file with the node table's non-numeric columns, so
            that `predict` can encode them as the types that a model was trained on.
        link_split: The data set's own split of its edges.
    """

    name: str
    indptr: np.ndarray
    indices: np.ndarray
    features: Features
    labels: np.ndarray
    num_classes: int
    public: Split | None = None
    metric: str = "accuracy"
    inductive: bool = False
    synthetic: bool = False
    more_public: tuple[Split, ...] = ()
    class_names: tuple[str, ...] = ()
    node_ids: np.ndarray | None = None
    columns: tuple[FeatureColumn, ...] = ()
    is_published: bool = False
    first_copy: np.ndarray | None = None
    source_cells: np.ndarray | None = None
    link_split: LinkSplit | None = None

    @classmethod
    def from_arrays(
        cls,
        name: str,
        *,
        x: Any,
        y: Any = None,
        edge_index: Any = None,
        adjacency: Any = None,
        train: Any = None,
        valid: Any = None,
        test: Any = None,
        metric: str | None = None,
        inductive: bool = False,
        synthetic: bool = False,
        class_names: Sequence[str] | None = None,
        node_ids: Any = None,
        columns: Sequence[str | FeatureColumn] = (),
        multilabel: bool = False,
        is_published: bool = False,
        source_cells: np.ndarray | None = None,
        notes: list[str] | None = None,
    ) -> Self:
        """Check and clean lists, NumPy arrays, SciPy matrices or torch tensors.

        Args:
            x: A row a node, with NaN for a missing number. None gives structural features.
                The columns of a DataFrame get their types as in `import_graph`.
            y: Numbers (negative or NaN for none), text, or a matrix of 0, 1 and NaN.
                None leaves every node unlabelled, which serves for prediction.
            edge_index, adjacency: The edges, as (2, edges) row numbers or as a square matrix.
                Directions, weights, loops and repeats are dropped.
            train, valid, test: Ids or masks. Unlabelled nodes are left out. Without `valid`, a
                fifth of `train` is held out for validation.
            metric: By default, one that suits the class frequencies.
            class_names: A name for each class that occurs in `y`, in sorted order. Giving them
                also confirms that `y` holds classes, however many.
            columns: A name for each column of `x`, by which prediction matches them.
            multilabel: Keep a one-hot `y` as a multi-label matrix.
            notes: Receives a line for each thing that was dropped, replaced or chosen.
                By default the lines are logged.
        """
        if x is None and y is None:
            raise UsageError("give x or y, so that the number of nodes is known")
        if metric not in (None, *METRICS):
            raise create_unknown_name_error("metric", metric, METRICS)
        report: list[str] = []
        if hasattr(x, "dtypes") and hasattr(x, "columns") and not columns:
            from harness.data.importing.features import encode_frame

            y = np.full(len(x), -1) if y is None else y
            x, columns, source_cells = encode_frame(x, report)
        features, feature_columns = (None, ()) if x is None else encode_matrix(x, columns, report)
        if y is None and features is not None:
            y = np.full(features.shape[0], -1)
        y = cleaning.as_array(y)
        num_nodes = (y.shape or (0,))[0] if features is None else features.shape[0]
        labels, names = clean_labels(y, num_nodes, class_names, multilabel, report)
        if node_ids is not None:
            node_ids = cleaning.as_array(node_ids)
            node_ids = node_ids.astype(str) if node_ids.dtype == object else node_ids
            if len(node_ids) != num_nodes:
                raise UsageError(f"there are {len(node_ids)} node ids for {num_nodes} nodes")
        source, target = cleaning.get_endpoints(edge_index, adjacency, num_nodes)
        indptr, indices = cleaning.build_undirected_csr(source, target, num_nodes)
        if adjacency is not None and cleaning.has_weights(adjacency):
            report.append("Edge weights are dropped: each non-zero entry is an edge")
        first_copy = None
        if features is None:
            features = compute_structural_features(
                indptr, indices, compute_node_keys(node_ids, num_nodes)
            )
            width = features.shape[1]
            feature_columns = (FeatureColumn("(structural)", "structure", width),)
            report.append(f"There is no x (no features), so {width} structural features replace it")
        elif not is_published:
            first_copy = find_duplicates(indptr, indices, features, labels)
        roles = clean_roles((train, valid, test), labels, first_copy, report)
        splits = [Split.from_roles(row) for row in roles]
        if not is_published:
            report += filter(None, [cleaning.describe_edges(source, target, len(indices) // 2)])
            report += describe_duplicates(first_copy, roles)
            if len(names) > 1:
                first_roles = roles[0] if splits else draw_roles(labels, first_copy, seed=0)
                report += describe_absent_classes(labels, names, first_roles)
            if metric is None:
                metric = choose_metric(labels[(roles != 2).all(axis=0)], report)
        if notes is not None:
            notes += report
        elif not is_published:
            for line in report:
                logging.getLogger("harness").warning("%s: %s", name, line)
        return cls(
            name=name,
            indptr=indptr,
            indices=indices,
            features=features,
            labels=labels,
            num_classes=len(names),
            public=splits[0] if splits else None,
            metric=metric or ("micro-f1" if labels.ndim == 2 else "accuracy"),
            inductive=inductive,
            synthetic=synthetic,
            more_public=tuple(splits[1:]),
            class_names=names,
            node_ids=node_ids,
            columns=feature_columns,
            is_published=is_published,
            first_copy=first_copy,
            source_cells=source_cells,
        )

    @property
    def num_nodes(self) -> int:
        return len(self.indptr) - 1

    @property
    def num_edges(self) -> int:
        """Distinct undirected pairs."""
        return len(self.indices) // 2

    @property
    def multilabel(self) -> bool:
        return self.labels.ndim == 2

    @property
    def feature_columns(self) -> tuple[FeatureColumn, ...]:
        return self.columns or (create_matrix_column(self.features.shape[1]),)

    @property
    def structural(self) -> bool:
        """Whether the features were computed from the edges, held-out ones included."""
        return self.feature_columns[0].kind == "structure"

    @property
    def public_splits(self) -> tuple[Split, ...]:
        return () if self.public is None else (self.public, *self.more_public)

    def arrays(self) -> dict[str, np.ndarray]:
        """Every array that can change a result, by name."""
        arrays = {"indptr": self.indptr, "indices": self.indices, "labels": self.labels}
        if isinstance(self.features, np.ndarray):
            arrays["features"] = self.features
        else:
            for part in ("data", "indices", "indptr"):
                arrays[f"features_{part}"] = getattr(self.features, part)
        for number, split in enumerate(self.public_splits):
            arrays |= {f"{part}_{number}": ids for part, ids in split.parts.items()}
        if self.first_copy is not None:
            arrays["first_copy"] = self.first_copy
        return arrays | (vars(self.link_split) if self.link_split else {})

    @cached_property
    def digest(self) -> str:
        """A hash of all that decides a result: the arrays and the column types, but no name."""
        layout = [(column.kind, column.width, column.missing) for column in self.feature_columns]
        if self.structural or layout == [("numbers", self.features.shape[1], ())]:
            return self.array_digest
        return hashlib.sha256(f"{self.array_digest} {layout}".encode()).hexdigest()

    @cached_property
    def array_digest(self) -> str:
        digest = hashlib.sha256(f"{int(self.features.shape[1])} {self.num_classes}".encode())
        digest.update(b"structural" * self.structural)
        for name, array in self.arrays().items():
            digest.update(f"{name} {array.dtype.str} {array.shape}".encode())
            digest.update(np.ascontiguousarray(array).ravel().data)
        return digest.hexdigest()

    def __repr__(self) -> str:
        return (
            f"Dataset({self.name!r}, nodes={self.num_nodes}, edges={self.num_edges}, "
            f"features={self.features.shape[1]}, classes={self.num_classes}, "
            f"synthetic={self.synthetic})"
        )
