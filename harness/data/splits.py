"""The ways to divide labelled nodes into train, valid and test."""

import numpy as np

from harness.data.cleaning import has_label
from harness.data.dataset import Dataset, Split
from harness.data.roles import describe_absent_classes, draw_roles
from harness.errors import UsageError, create_unknown_name_error

SPLITS = ("public", "full", "random", "per-class", "public-sizes")


def get_default_split(dataset: Dataset) -> str:
    return "random" if dataset.public is None else "public"


def make_split(dataset: Dataset, kind: str, seed: int = 0) -> Split:
    """The split of this kind for this seed. Unlabelled nodes are in no part."""
    if kind not in SPLITS:
        raise create_unknown_name_error("split", kind, SPLITS)
    if dataset.num_classes < 2:
        holds = "one class" if dataset.num_classes else "no labels"
        raise UsageError(
            f"{dataset.name} has {holds}: training needs two classes; predict does not"
        )
    if kind in ("public", "full", "public-sizes"):
        split = _get_public_split(dataset, kind, seed)
    elif kind == "per-class" and dataset.multilabel:
        raise UsageError(f"the per-class split needs one label a node; {dataset.name} has several")
    else:
        split = Split.from_roles(draw_roles(dataset.labels, dataset.first_copy, seed, kind))
    for part, ids in split.parts.items():
        if len(ids) == 0:
            hint = "it has too few labels" if kind == "random" else "try the random split"
            raise UsageError(f"the {kind} split of {dataset.name} has no {part} node; {hint}")
    return split


def describe_split(dataset: Dataset, split: Split) -> list[str]:
    """A line for the classes that `split` leaves out of training, and one for the test set."""
    roles = np.full(dataset.num_nodes, -1, dtype=np.int8)
    for role, nodes in enumerate(split.parts.values()):
        roles[nodes] = role
    names = dataset.class_names or tuple(map(str, range(dataset.num_classes)))
    return describe_absent_classes(dataset.labels, names, roles)


def _get_public_split(dataset: Dataset, kind: str, seed: int) -> Split:
    if not (splits := dataset.public_splits):
        raise UsageError(
            f"the {kind} split needs a public split, and {dataset.name} has none; "
            "use random or per-class"
        )
    split = splits[seed % len(splits)]
    if kind == "public":
        return split
    if kind == "public-sizes":
        return _redraw_split(dataset, split, seed)
    rest = has_label(dataset.labels)
    rest[split.valid] = rest[split.test] = False
    return Split(np.flatnonzero(rest), split.valid, split.test)


def _redraw_split(dataset: Dataset, split: Split, seed: int) -> Split:
    """As many training nodes of each class as `split` has, and as many held-out nodes."""
    rng = np.random.default_rng(seed)
    nodes = rng.permutation(np.flatnonzero(has_label(dataset.labels)))
    classes = np.zeros(dataset.num_nodes, np.int64) if dataset.multilabel else dataset.labels
    roles = np.full(dataset.num_nodes, -1, dtype=np.int8)
    for label, count in enumerate(np.bincount(classes[split.train])):
        roles[nodes[classes[nodes] == label][:count]] = 0
    held_out = np.repeat([1, 2], [len(split.valid), len(split.test)])
    roles[rng.choice(nodes[roles[nodes] < 0], len(held_out), replace=False)] = held_out
    return Split.from_roles(roles)
