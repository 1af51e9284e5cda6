"""Turns a user's files into a stored data set. Only the modules in here need pyarrow."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from harness.arguments import as_list
from harness.data.cleaning import has_label
from harness.data.dataset import Dataset
from harness.data.disk import MAX_CONVERSION_BYTES, use_disk
from harness.data.importing.options import ImportOptions
from harness.data.progress import print_progress
from harness.data.store import (
    check_replaceable,
    open_stored,
    recover_interrupted_writes,
    write_stored,
)
from harness.errors import UsageError


@dataclass(frozen=True)
class Imported:
    """The data set, the directory that now holds it, and a line for each thing that import did."""

    dataset: Dataset
    directory: Path
    notes: tuple[str, ...]


@use_disk(MAX_CONVERSION_BYTES)
def import_graph(
    out: str | Path,
    *,
    edges: Any = None,
    nodes: Any = None,
    features: Any = None,
    labels: Any = None,
    arrays: str | Path | None = None,
    id: str | None = None,
    label: str | None = None,
    source: str | None = None,
    target: str | None = None,
    split_column: str | None = None,
    time_column: str | None = None,
    ignore: Sequence[str] = (),
    no_labels: bool = False,
    missing_label: str | int | Sequence[str] | None = None,
    label_separator: str | None = None,
    multilabel: bool = False,
    edge_format: str | None = None,
    unlisted_nodes: str | None = None,
    numeric_column: Sequence[str] = (),
    categorical_column: Sequence[str] = (),
    text_column: Sequence[str] = (),
    text_encoder: str | Path | None = None,
    decimal: str | None = None,
    date_format: str | None = None,
    synthetic: bool = False,
) -> Imported:
    """Write a graph to the directory `out`. An earlier import there is replaced only on success.

    `edges`, `nodes`, `features` and `labels` are files or DataFrames, and the last two may be
    matrices. The other arguments are the options of `gnn-harness import`. Those that may be
    repeated take one value or a list.
    """
    from harness.data.importing.arrays import read_arrays
    from harness.data.importing.assemble import GraphAssembler
    from harness.data.importing.splits import split_edges_by_time

    def as_strings(values: Any) -> tuple[str, ...]:
        return tuple(map(str, as_list(values)))

    options = ImportOptions(
        id=id,
        label=label,
        source=source,
        target=target,
        split_column=split_column,
        time_column=time_column,
        ignore=as_strings(ignore),
        no_labels=no_labels,
        missing_label=None if missing_label is None else as_strings(missing_label),
        label_separator=label_separator,
        multilabel=multilabel,
        edge_format=edge_format,
        unlisted_nodes=unlisted_nodes,
        numeric_column=as_strings(numeric_column),
        categorical_column=as_strings(categorical_column),
        text_column=as_strings(text_column),
        text_encoder=str(text_encoder) if text_encoder else None,
        decimal=decimal,
        date_format=date_format,
    )
    directory = Path(out).expanduser().resolve()
    recover_interrupted_writes(directory)
    check_replaceable(directory)
    if no_labels and labels is not None:
        raise UsageError("give either --labels or --no-labels")
    notes: list[str] = []
    assembler = GraphAssembler(options, notes)
    if arrays is None and edges is not None:
        parts = assembler.assemble(edges, nodes, features, labels)
    elif arrays is not None and all(each is None for each in (edges, nodes, features, labels)):
        parts = read_arrays(Path(arrays).expanduser(), options, notes)
    else:
        raise UsageError("give either --edges with --nodes, or --arrays alone")
    if np.size(parts["edge_index"]) > 10**7:
        print_progress("Sorting the edges")
    try:
        dataset = Dataset.from_arrays(
            directory.name, **parts, synthetic=synthetic, multilabel=multilabel, notes=notes
        )
    except UsageError as error:
        raise UsageError(f"{arrays}: {error}" if arrays else str(error)) from error
    if (times := assembler.edge_times) is not None:
        link_split = split_edges_by_time(dataset, parts["edge_index"], times, options, notes)
        dataset = replace(dataset, link_split=link_split)
    notes += _describe_dataset(dataset)
    try:
        write_stored(dataset, directory)
    except OSError as error:
        raise UsageError(f"cannot write {out}: {error.strerror or error}") from error
    return Imported(open_stored(directory), directory, tuple(notes))


def _describe_dataset(dataset: Dataset) -> list[str]:
    notes = [
        f"Isolated nodes: {(np.diff(dataset.indptr) == 0).sum():,}; "
        f"unlabelled nodes: {(~has_label(dataset.labels)).sum():,}"
    ]
    if dataset.multilabel:
        notes.append("Nodes have several labels, so the task is multi-label")
    if dataset.num_classes < 2:
        notes.append(
            "With fewer than two classes, the graph serves for predict and --task link only"
        )
    elif dataset.public is None:
        notes.append("No split was given, so each seed draws a stratified 60/20/20 split")
    else:
        sizes = ", ".join(f"{len(ids):,} {part}" for part, ids in dataset.public.parts.items())
        notes.append(f"Public split: {sizes}")
    return notes
