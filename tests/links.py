"""A small graph with communities, and link trainers on it."""

from dataclasses import replace

import numpy as np

from harness import Dataset
from harness.data.link_split import make_link_split
from harness.nn.binding import configure_method
from harness.training.defaults import resolve_protocol
from harness.training.protocol import Protocol
from harness.training.task import create_link_task
from harness.training.trainer import Trainer
from tests.trainers import PROTOCOL, arrange_run

NUM_NODES = 60
_rng = np.random.default_rng(0)
_pairs = _rng.integers(NUM_NODES, size=(900, 2))
EDGES = np.unique(np.sort(_pairs[(_pairs[:, 0] - _pairs[:, 1]) % 4 == 0]), axis=0)
EDGES = EDGES[EDGES[:, 0] != EDGES[:, 1]]
FEATURES = np.eye(4)[np.arange(NUM_NODES) % 4] + 0.2 * _rng.normal(size=(NUM_NODES, 4))


def create_link_dataset(edges=EDGES, x=FEATURES, **options):
    """It has no labels."""
    y = np.full(NUM_NODES, -1)
    return Dataset.from_arrays("links", x=x, y=y, edge_index=edges.T, notes=[], **options)


DATASET = create_link_dataset()
SPLIT = make_link_split(DATASET, "random")


def create_link_trainer(spec, dataset=DATASET, split=SPLIT, metric="roc-auc", **options):
    """The task is adapted to the method, as in a run."""
    protocol = Protocol(**PROTOCOL | options)
    method = arrange_run(spec, **{k: options[k] for k in {"layer"} & options.keys()})[2]
    if hasattr(method, "batch_size"):
        method = replace(method, batch_size=32)
    task, _ = create_link_task(dataset, split, metric, protocol)
    recipe = resolve_protocol(protocol, configure_method(method, protocol), task)

    def create_trainer(task):
        return Trainer(task, configure_method(method, recipe), recipe, 0)

    return create_trainer(task.adapt_to_method(lambda task: create_trainer(task).method))


def to_pair_set(pairs):
    return {frozenset(pair) for pair in pairs.tolist()}
