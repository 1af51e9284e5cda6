"""A split as one role for each node: its index in PARTS, or -1 for a node in no partition."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.data.cleaning import PARTS, as_array, has_label, validate_node_ids
from harness.errors import UsageError

TRAIN, VALID, TEST = range(3)
HELD_OUT_FRACTION = 0.2
TRAIN_PER_CLASS, VALID_PER_CLASS = 20, 30


def clean_roles(
    parts: tuple[Any, Any, Any], labels: np.ndarray, first_copy: np.ndarray | None, notes: list[str]
) -> np.ndarray:
    """A row of roles for each given split. A part is None, ids, or a mask column for each split."""
    num_nodes = len(labels)
    if all(part is None for part in parts):
        return np.empty((0, num_nodes), dtype=np.int8)
    masks = [_build_masks(name, part, num_nodes) for name, part in zip(PARTS, parts, strict=True)]
    counts = {len(mask) for mask in masks}
    if len(counts - {1}) > 1:
        raise UsageError(f"train, valid and test hold different numbers of splits: {counts}")
    roles = np.full((max(counts), num_nodes), -1, dtype=np.int8)
    for role, mask in enumerate(masks):
        if (shared := mask & (roles >= 0)).any():
            split, node = np.argwhere(shared)[0]
            raise UsageError(
                f"node {node} is in both {PARTS[roles[split, node]]} and {PARTS[role]}"
            )
        np.copyto(roles, role, where=mask)
    is_labelled = has_label(labels)
    if dropped_count := np.count_nonzero((roles >= 0).any(axis=0) & ~is_labelled):
        notes.append(f"Unlabelled nodes left out of the split: {dropped_count:,}")
    roles[:, ~is_labelled] = -1
    if masks[TEST].any() and not masks[VALID].any():
        for row in roles:
            row[draw_roles(labels, first_copy, 0, "holdout", row == TRAIN) == VALID] = VALID
        notes.append(
            "The split has no validation part, so training nodes are held out for it: "
            f"{np.count_nonzero(roles[0] == VALID):,}"
        )
    return roles


def draw_roles(
    labels: np.ndarray,
    first_copy: np.ndarray | None,
    seed: int,
    kind: str = "random",
    mask: np.ndarray | None = None,
) -> np.ndarray:
    """A stratified `random`, `per-class` or `holdout` (no test) split of the nodes in `mask`."""
    candidates = np.flatnonzero(has_label(labels) if mask is None else mask)
    rng = np.random.default_rng(seed)
    nodes = rng.permutation(candidates)
    if first_copy is not None:  # Copies become adjacent, and each group takes its first's role.
        nodes = nodes[np.argsort(rng.permutation(len(labels))[first_copy[nodes]], kind="stable")]
    classes = np.zeros(len(nodes), dtype=np.int64) if labels.ndim == 2 else labels[nodes]
    by_class = np.split(nodes[np.argsort(classes, kind="stable")], np.bincount(classes).cumsum())
    roles = np.full(len(labels), -1, dtype=np.int8)
    for members in by_class:
        valid_count = round(HELD_OUT_FRACTION * len(members))
        train_count = len(members) - valid_count * (2 if kind == "random" else 1)
        if kind == "per-class":
            train_count, valid_count = TRAIN_PER_CLASS, VALID_PER_CLASS
        for role, ids in enumerate(np.split(members, [train_count, train_count + valid_count])):
            roles[ids] = role
    if first_copy is not None:
        _, first, group = np.unique(first_copy[nodes], return_index=True, return_inverse=True)
        roles[nodes] = roles[nodes[first]][group]
    return roles


def describe_absent_classes(
    labels: np.ndarray, class_names: Sequence[str], roles: np.ndarray
) -> list[str]:
    lines = []
    for role, part in ((TRAIN, "training"), (TEST, "test")):
        selected = labels[roles == role]
        if labels.ndim == 2:
            is_present = (selected == 1).any(axis=0)
        else:
            is_present = np.bincount(selected, minlength=len(class_names)) > 0
        absent = [repr(class_names[index]) for index in np.flatnonzero(~is_present).tolist()]
        if absent and len(selected):
            more = f" and {len(absent) - 5:,} more" if len(absent) > 5 else ""
            lines.append(f"Classes with no {part} node in the split: {', '.join(absent[:5])}{more}")
    return lines


def _build_masks(name: str, part: Any, num_nodes: int) -> np.ndarray:
    part = as_array([] if part is None else part)
    # Ids do not repeat, so a 0 or 1 for each of three or more nodes can only be a mask.
    is_binary = num_nodes > 2 and part.shape[:1] == (num_nodes,) and np.isin(part, (0, 1)).all()
    if part.dtype == bool or is_binary:
        if part.ndim not in (1, 2) or len(part) != num_nodes:
            raise UsageError(f"the {name} mask has shape {part.shape}, for {num_nodes} nodes")
        return part.astype(bool).reshape(num_nodes, -1).T
    mask = np.zeros((1, num_nodes), dtype=bool)
    mask[0, validate_node_ids(name, part.ravel(), num_nodes)] = True
    return mask
