"""Defaults that follow from the training graph, never from a data set's name.

They were chosen on validation scores: see docs/protocol.md.
"""

from dataclasses import dataclass
from typing import Any

from harness.data.graph import Graph
from harness.errors import PluginError, create_unknown_name_error
from harness.nn.model import Activation, Norm
from harness.plugin.method import Method
from harness.plugin.settings import parse_settings
from harness.tasks.task import Task
from harness.training.protocol import PlacementName, Precision, Protocol, RankPartitioner, Scaling

# A safety limit. Early stopping normally ends a run long before.
MAX_STEPS = 100_000
MIN_LARGE_GRAPH_NODES = 50_000
_RANK_DEFAULTS = {"cache_fraction": 0.1, "rank_partitioner": "metis"}


@dataclass(frozen=True)
class ResolvedProtocol:
    """A protocol with every default filled in."""

    layers: int
    hidden: int
    layer: str | None
    norm: Norm
    activation: Activation
    residual: bool
    linear_head: bool
    nodes_per_step: int | None
    edges_per_step: int | None
    epochs: int | None
    max_steps: int | None
    patience: int | None
    validate_every: int | None
    checkpoint: str
    stop_on: str
    inference: str
    drop_last: bool
    correct_and_smooth: bool
    balance_classes: bool | None
    tune_threshold: bool | None
    embedding_width: int | None
    decoder_layers: int | None
    target_edges: str | None
    lr: float
    dropout: float
    input_dropout: float
    weight_decay: float
    scaling: Scaling
    decay_on: str
    bias: bool
    precision: Precision
    placement: PlacementName
    memory_limit: str | None
    world_size: int
    cache_fraction: float | None
    rank_partitioner: RankPartitioner | None


def resolve_protocol(protocol: Protocol, method: Method, task: Task) -> ResolvedProtocol:
    """The user's choices come first, then the method's optimiser settings, then shared defaults."""
    shared = {
        "lr": 0.01,
        "weight_decay": _choose_weight_decay(task),
        "dropout": 0.5,
        "input_dropout": 0.5 if task.preprocessing.bag_of_words else 0.0,
    }
    overrides = method.optimiser(dict(shared))
    if unknown_name := next((name for name in overrides if name not in shared), None):
        raise PluginError(
            f"optimiser(): {create_unknown_name_error('setting', unknown_name, shared)}"
        )
    defaults: dict[str, Any] = {
        "hidden": choose_hidden_width(task.train_view.graph),
        "max_steps": None if protocol.epochs else MAX_STEPS,
        "scaling": task.preprocessing.scaling,
        **shared,
        **(_RANK_DEFAULTS if protocol.world_size > 1 else {}),
        **parse_settings(Protocol, overrides, "optimiser(): "),
    }
    given = {name: value for name, value in vars(protocol).items() if value is not None}
    by_task = {k: value for k, value in task.get_protocol(method).items() if k in vars(protocol)}
    return ResolvedProtocol(**vars(protocol) | defaults | given | by_task)


def choose_hidden_width(graph: Graph) -> int:
    return 128 if graph.num_nodes >= MIN_LARGE_GRAPH_NODES else 64


def _choose_weight_decay(task: Task) -> float:
    """A fixed prior counts for less the more labels there are.

    Long documents share most of their words, so separating them takes larger weights.
    """
    features = task.preprocessing
    scale = min(1, 50 / max(features.words_per_node, 1)) if features.bag_of_words else 1
    return float(f"{0.6 * scale**2 / len(task.train.nodes):.0e}")
