"""A whole graph from one .npz file, or from a directory in GraphSAINT's layout."""

from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from harness.data import readers
from harness.data.cleaning import stack_csr_edges
from harness.data.importing.files import report_read_errors
from harness.data.importing.options import ImportOptions
from harness.data.labels import blank_labels
from harness.data.npz import list_npz_arrays, read_npz_array
from harness.data.pyg import SPLIT_KEYS
from harness.errors import UsageError

GRAPHSAINT_FILES = ("adj_full.npz", "feats.npy", "class_map.json", "role.json")
ARRAY_OPTIONS = ("multilabel", "no_labels", "missing_label", "categorical_column")


def read_arrays(path: Path, options: ImportOptions, notes: list[str]) -> dict[str, Any]:
    """The arguments of `Dataset.from_arrays`."""
    for field in fields(options):
        if field.name not in ARRAY_OPTIONS and getattr(options, field.name) != field.default:
            raise UsageError(f"--{field.name.replace('_', '-')} applies to tables, not to --arrays")
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    with report_read_errors(path, KeyError, TypeError, IndexError):
        arrays = _read_graphsaint(path) if path.is_dir() else _read_npz(path, notes)
    if options.missing_label:
        arrays["y"] = blank_labels(arrays["y"], options.missing_label)
    y = arrays["y"]
    if options.no_labels:
        arrays["y"] = np.full(len(y), -1)
    elif "y" in options.categorical_column and y.dtype.kind in "iuf":
        arrays["class_names"] = [str(int(value)) for value in np.unique(y[y >= 0])]
    return arrays


def _read_graphsaint(directory: Path) -> dict[str, Any]:
    raw = directory / "raw" if (directory / "raw").is_dir() else directory
    if absent := [name for name in GRAPHSAINT_FILES if not (raw / name).is_file()]:
        raise UsageError(f"{directory} lacks {', '.join(absent)}, of GraphSAINT's layout")
    return readers.read_graphsaint(raw)


def _read_npz(path: Path, notes: list[str]) -> dict[str, Any]:
    names, read_array = list_npz_arrays(path), partial(read_npz_array, path)
    keys = set(names)
    edge_keys = {"edge_index"} if "edge_index" in keys else {"indptr", "indices"}
    if "format" in keys and not keys & {"x", "y"}:
        raise UsageError(
            f"{path} is one sparse matrix, without features or labels; give it as --edges, "
            "or give --arrays a directory in GraphSAINT's layout"
        )
    if not keys >= edge_keys or not keys & {"x", "y", "indptr"}:
        raise UsageError(
            f"{path} needs x or y, and edge_index or indptr with indices; "
            f"it holds {', '.join(names)}"
        )
    if unused := keys - {"x", "y", *edge_keys, *SPLIT_KEYS}:
        notes.append(f"Dropped arrays: {', '.join(sorted(unused))}")
    x, y = (read_array(key) if key in keys else None for key in ("x", "y"))
    if y is None:
        y = np.full(len(np.atleast_1d(read_array("indptr")[1:] if x is None else x)), -1)
    arrays: dict[str, Any] = {"x": x, "y": np.atleast_1d(y)}
    arrays |= {part: read_array(key) for key, part in SPLIT_KEYS.items() if key in keys}
    if "edge_index" in keys:
        return arrays | {"edge_index": read_array("edge_index")}
    indptr, indices = read_array("indptr"), read_array("indices")
    return arrays | {"edge_index": stack_csr_edges(str(path), indptr, indices, len(arrays["y"]))}
