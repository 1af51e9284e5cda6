"""The audit's own graphs. All are synthetic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.data import Dataset, Split
from harness.tasks.node import NodeTask
from harness.training.protocol import Norm, Protocol
from harness.training.task import create_task

_LISTED_EDGES = 20


@dataclass(frozen=True, eq=False)
class GraphCase:
    """A graph, with random features and three classes unless it gives its own."""

    title: str
    nodes: int
    edges: Any = ()
    # Every labelled node by default.
    train: Sequence[int] | None = None
    x: Any = None
    y: Any = None
    norm: Norm = "none"

    def __str__(self) -> str:
        text = f"the synthetic graph '{self.title}' ({self.nodes:,} nodes"
        if 0 < len(self.edges) <= _LISTED_EDGES:
            text += "; edges " + " ".join(f"{u}-{v}" for u, v in self.edges)
        return text + ")"

    def create_task(self) -> NodeTask:
        """Built anew each time, so that a plugin which writes to it harms no other."""
        x = np.random.default_rng(0).random((self.nodes, 4)) + 0.5 if self.x is None else self.x
        dataset = Dataset.from_arrays(
            self.title,
            x=x,
            y=np.arange(self.nodes) % 3 if self.y is None else self.y,
            edge_index=np.array(self.edges, dtype=np.int64).reshape(-1, 2).T,
            synthetic=True,
            is_published=True,  # Logs nothing, and keeps the plain loss.
        )
        train = np.arange(self.nodes) if self.train is None else np.array(self.train)
        split = Split(train, train, train)
        return create_task(dataset, split, False, dataset.metric, Protocol(scaling="none"))[0]


def _parse_edges(text: str) -> list[tuple[int, ...]]:
    return [tuple(map(int, pair.split("-"))) for pair in text.split()]


def _create_ring(nodes: int) -> list[tuple[int, int]]:
    return [(node, (node + 1) % nodes) for node in range(nodes)]


def _create_hub_edges() -> np.ndarray:
    """Hubs of degree about 80, 30 and 12, above the usual fan-outs. The last nodes are isolated."""
    rng = np.random.default_rng(0)
    spokes = [
        (hub, other)
        for hub, degree in ((40, 80), (3, 30), (90, 12))
        for other in rng.choice(116, degree, replace=False)
    ]
    return np.concatenate([spokes, rng.integers(116, size=(130, 2))])


def _create_large_edges() -> np.ndarray:
    """Node 7 has 6,000 neighbours and node 69,999 has 2,000. A quarter have ids past 65,536."""
    neighbours = np.concatenate([np.arange(14, 63_014, 14), np.arange(66_000, 69_000, 2)])
    return np.array([(7, node) for node in neighbours] + [(69_999, x) for x in neighbours[::3]])


# A hub, leaves, triangles and an isolated node: few enough entries to resolve each one.
IRREGULAR = GraphCase(
    "irregular", 12, _parse_edges("0-1 0-3 1-2 1-3 1-6 2-3 3-4 3-5 3-6 3-7 3-9 5-6 6-7 7-8 8-10")
)
HUBS = GraphCase("hubs", 120, _create_hub_edges(), train=[0, 3, *range(4, 120, 2)])
TEST_GRAPHS = (IRREGULAR, HUBS)
# Its training nodes are the two hubs and some of their common neighbours.
LARGE = GraphCase("large", 70_000, _create_large_edges(), train=[7, 14, 56, 66_000, 66_006, 69_999])

# Where a refutation is tried again, for the smallest graph that shows it.
MINIMAL_GRAPHS = (
    GraphCase("path", 3, _parse_edges("0-1 1-2")),
    GraphCase("kite", 6, _parse_edges("0-1 0-2 1-2 2-3 2-4")),
)

EDGE_CASES = (
    GraphCase("no edges", 2),
    GraphCase("loops and repeats", 2, _parse_edges("0-0 0-1 0-1 1-0")),
    GraphCase("zero features", 3, _parse_edges("0-1"), x=[[0, 0, 7], [1, -1, 7], [0, 0, 7]]),
    GraphCase("missing label", 3, _parse_edges("0-1 1-2"), train=[0, 1], y=[0.0, 1.0, np.nan]),
    GraphCase("several labels", 3, _parse_edges("0-1 1-2"), y=[[1, 0], [1, 1], [0, 1]]),
    GraphCase("one training node", 4, _parse_edges("0-1 2-3"), train=[0], norm="batch"),
    GraphCase("directed path", 4, _parse_edges("0-1 1-2 2-3")),
    GraphCase("smaller than a sample", 10, _create_ring(10)),
    GraphCase("tree", 13, [(child, (child - 1) // 3) for child in range(1, 13)], train=[0]),
    GraphCase("odd parts", 34, _create_ring(34), train=range(5), norm="batch"),
    GraphCase("star", 10_001, [(0, leaf) for leaf in range(1, 10_001)], train=range(0, 10_001, 20)),
)
