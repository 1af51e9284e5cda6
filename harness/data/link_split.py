"""The held-out edges of link prediction, and the non-edges that they are ranked against."""

import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import BadZipFile

import numpy as np

from harness.data.cleaning import as_array, deduplicate_in_place, encode_pairs, validate_node_ids
from harness.errors import UsageError, create_unknown_name_error

if TYPE_CHECKING:
    from harness.data.dataset import Dataset

LINK_SPLITS = ("public", "random")
LINK_METRICS = ("mrr", "hits@K", "roc-auc", "average-precision")
VALID_FRACTION, TEST_FRACTION = 0.05, 0.1
MAX_NEGATIVES = 10_000


@dataclass(frozen=True, eq=False)
class LinkSplit:
    """Pairs of node indices, as int64. Every edge that is not a positive here trains.

    Positives have shape (n, 2). Negatives are shared, (m, 2), or per positive, (n, k, 2).
    """

    valid_pos: np.ndarray
    valid_neg: np.ndarray
    test_pos: np.ndarray
    test_neg: np.ndarray


LINK_ARRAYS = tuple(entry.name for entry in fields(LinkSplit))


def check_link_metric(metric: str) -> None:
    if metric == "hits@K" or not (metric in LINK_METRICS or re.fullmatch(r"hits@[1-9]\d*", metric)):
        raise UsageError(
            f"metric={metric!r} does not score links; use mrr, roc-auc, average-precision, "
            "or hits@K with a number for K"
        )


def make_link_split(dataset: "Dataset", kind: str, seed: int = 0) -> LinkSplit:
    """The data set's own split ("public"), or this seed's 85/5/10 split ("random")."""
    if kind not in LINK_SPLITS:
        raise create_unknown_name_error("link split", kind, LINK_SPLITS)
    if kind == "public":
        if dataset.link_split is None:
            raise UsageError(f"{dataset.name} has no link split; use random, or --link-split")
        return dataset.link_split
    keys, rng = _list_edge_keys(dataset), np.random.default_rng(seed)
    valid_count, test_count = int(VALID_FRACTION * len(keys)), int(TEST_FRACTION * len(keys))
    if valid_count == 0:
        raise UsageError(
            f"a random link split needs {1 / VALID_FRACTION:.0f} edges, and {dataset.name} has "
            f"{len(keys)}"
        )
    held_out = rng.choice(keys, valid_count + test_count, replace=False)
    return _create_split(dataset, keys, held_out[:valid_count], held_out[valid_count:], rng)


def split_links_by_time(
    dataset: "Dataset", edge_index: np.ndarray, times: np.ndarray
) -> tuple[LinkSplit, np.ndarray]:
    """The split nearest to 85/5/10 that keeps ties together, and its two boundary times.

    A repeated edge has its earliest time.
    """
    order = np.argsort(times, kind="stable")
    order = order[edge_index[0, order] != edge_index[1, order]]
    keys, first = np.unique(_compute_keys(edge_index.T[order]), return_index=True)
    times = times[order[first]]
    values, counts = np.unique(times, return_counts=True)
    if len(values) < 3:
        raise UsageError(f"a temporal split needs edges at 3 different times, found {len(values)}")
    remaining = 1 - counts.cumsum() / len(times)
    train_end = np.abs(remaining[:-2] - VALID_FRACTION - TEST_FRACTION).argmin()
    valid_end = train_end + 1 + np.abs(remaining[train_end + 1 : -1] - TEST_FRACTION).argmin()
    boundaries = values[[train_end, valid_end]]
    roles, rng = np.searchsorted(boundaries, times), np.random.default_rng(0)
    return _create_split(dataset, keys, keys[roles == 1], keys[roles == 2], rng), boundaries


def read_link_split(path: Path, dataset: "Dataset") -> LinkSplit:
    """From an .npz file whose pairs have the data set's own node ids."""
    try:
        arrays = _read_npz(path)
        if missing := [key for key in LINK_ARRAYS if key not in arrays]:
            raise UsageError(
                f"expected the arrays {', '.join(LINK_ARRAYS)}; {missing[0]} is absent"
            )
        split = LinkSplit(*(find_nodes(dataset, arrays[key], key) for key in LINK_ARRAYS))
        _validate_split(split, dataset)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    return split


def find_nodes(dataset: "Dataset", ids: Any, what: str) -> np.ndarray:
    """The int64 node index of each of the data set's own `ids`, in their shape."""
    ids, known = as_array(ids), dataset.node_ids
    ids = ids.astype(str) if ids.dtype == object else ids
    if known is None:
        if ids.dtype.kind == "U" and np.char.isdecimal(ids).all():
            ids = ids.astype(float)
        return validate_node_ids(what, ids, dataset.num_nodes).astype(np.int64)
    if not {ids.dtype.kind, known.dtype.kind} <= set("iuf"):
        ids, known = ids.astype(str), known.astype(str)
    order = np.argsort(known)
    indices = order[np.searchsorted(known, ids, sorter=order).clip(max=len(known) - 1)]
    if len(absent := ids[known[indices] != ids]):
        raise UsageError(f"{what} holds {absent[0].item()!r}, not a node id of {dataset.name}")
    return indices.astype(np.int64)


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(path, allow_pickle=False) as file:
            return {key: file[key] for key in LINK_ARRAYS if key in file}
    except OSError as error:
        raise UsageError(f"cannot read the file: {error.strerror or error}") from None
    except (ValueError, TypeError, EOFError, BadZipFile):
        raise UsageError("expected an .npz file of plain arrays, from numpy.savez") from None


def _validate_split(split: LinkSplit, dataset: "Dataset") -> None:
    for part in ("valid", "test"):
        positives, negatives = (getattr(split, f"{part}_{kind}") for kind in ("pos", "neg"))
        if positives.shape[1:] != (2,) or not positives.size:
            raise UsageError(f"{part}_pos must have shape (n, 2) with n > 0, not {positives.shape}")
        is_per_positive = negatives.ndim == 3 and len(negatives) == len(positives)
        if negatives.shape[1 + is_per_positive :] != (2,) or not negatives.size:
            raise UsageError(
                f"{part}_neg must have shape (m, 2) or ({len(positives)}, k, 2), "
                f"not {negatives.shape}"
            )
        if (positives[:, 0] == positives[:, 1]).any():
            raise UsageError(f"{part}_pos holds a loop; expected pairs of distinct nodes")
    valid, test = _compute_keys(split.valid_pos), _compute_keys(split.test_pos)
    if shared_count := len(np.intersect1d(valid, test)):
        raise UsageError(f"valid_pos and test_pos must be disjoint; shared edges: {shared_count:,}")
    if np.isin(_list_edge_keys(dataset), np.concatenate([valid, test])).all():
        raise UsageError(f"no edge of {dataset.name} is left for training")


def _create_split(
    dataset: "Dataset",
    edges: np.ndarray,
    valid: np.ndarray,
    test: np.ndarray,
    rng: np.random.Generator,
) -> LinkSplit:
    """Give each part as many non-edges as it has edges, up to MAX_NEGATIVES. All are keys."""
    valid_count, test_count = (min(len(keys), MAX_NEGATIVES) for keys in (valid, test))
    count, num_nodes = valid_count + test_count, dataset.num_nodes
    if (available := num_nodes * (num_nodes - 1) // 2 - len(edges)) < count:
        raise UsageError(f"a link split needs {count} non-edges; {dataset.name} has {available}")
    negatives = edges[:0]
    while len(negatives) < count:
        pairs = rng.integers(num_nodes, size=(2 * count, 2))
        keys = _compute_keys(pairs[pairs[:, 0] != pairs[:, 1]])
        is_edge = edges[np.searchsorted(edges, keys).clip(max=len(edges) - 1)] == keys
        negatives = deduplicate_in_place(np.concatenate([negatives, keys[~is_edge]]))
    negatives = rng.permutation(negatives)
    parts = valid, negatives[:valid_count], test, negatives[valid_count:count]
    return LinkSplit(*(np.column_stack(np.divmod(keys, 2**32)) for keys in parts))


def _list_edge_keys(dataset: "Dataset") -> np.ndarray:
    """One key for each edge, ascending."""
    src = np.repeat(np.arange(dataset.num_nodes, dtype=np.int32), np.diff(dataset.indptr))
    is_kept = src < dataset.indices
    return encode_pairs(src[is_kept], dataset.indices[is_kept])


def _compute_keys(pairs: np.ndarray) -> np.ndarray:
    """Keys that ignore the direction."""
    return encode_pairs(pairs.min(axis=1), pairs.max(axis=1))
