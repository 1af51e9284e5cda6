"""The workloads, with every setting that all sides share."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, Literal

Kind = Literal["step", "partition", "run", "inference", "loader", "command"]

# The graphs of the rows that time a command.
REAL_GRAPH_NODES = {"wordnet": 117_659, "ogbn-arxiv-structure": 169_343, "amazon-computers": 13_752}
# The batches in a timed epoch of the neighbour samplers.
FEW_BATCHES = 4

_PROTOCOL_FIELDS = (
    "layers",
    "hidden",
    "epochs",
    "lr",
    "dropout",
    "input_dropout",
    "weight_decay",
    "norm",
)
_METHOD_SPECS = {
    "graphsage": "graphsage:fanouts={fanouts},batch_size={batch_size}",
    "fastgcn-is": "fastgcn-is:samples={samples},batch_size={batch_size}",
    "vrgcn": "vrgcn:neighbours={neighbours},batch_size={batch_size}",
    "clustergcn": "clustergcn:parts={parts},q={q}",
    "sgc": "sgc:batch_size={batch_size}",
    "gcn": "gcn",
}


class Split(IntEnum):
    """The splits stored with each graph. The product takes split s at seed s.

    A split that is only for timing validates and tests on one node. The next is its scored twin.
    """

    PUBLIC = 0
    FEW_BATCHES = 1
    FEW_BATCHES_SCORED = 2
    ALL_BATCHES = 3
    ALL_BATCHES_SCORED = 4
    FEW_BATCHES_WHOLE_TEST = 5


@dataclass(frozen=True)
class Row:
    """
    Attributes:
        kind: What is timed: a training step, partitioning, a whole run, the final test, a
            loader's batch, or a process from its command line to its test score.
        target: How many times faster than the fastest peer as installed the product should be.
        peers: Those that can do this work.
        epochs: Those of a whole run. For a step, the untimed ones.
        once: Too long to repeat.
        layer: In place of the method's own.
        large: Whether the memory target applies.
    """

    name: str
    title: str
    kind: Kind
    graph: str
    method: str
    target: float
    split: Split = Split.ALL_BATCHES
    peers: tuple[str, ...] = ("dgl", "pyg")
    layers: int = 2
    hidden: int = 128
    epochs: int = 1
    lr: float = 0.01
    dropout: float = 0.5
    input_dropout: float = 0.0
    weight_decay: float = 0.0
    batch_size: int = 1024
    fanouts: tuple[int, ...] = ()
    samples: int = 1600
    neighbours: int = 2
    parts: int = 1500
    q: int = 20
    layer: str | None = None
    norm: str = "none"
    task: str = "node"
    once: bool = False
    large: bool = True

    @property
    def has_plain_model(self) -> bool:
        """Whether the peers' exact inference can score its steps."""
        return (self.layer, self.norm, self.task) == (None, "none", "node")

    @property
    def method_spec(self) -> str:
        """The product's `--method`."""
        fanouts = "/".join(map(str, self.fanouts))
        return _METHOD_SPECS[self.method].format(**vars(self) | {"fanouts": fanouts})

    @property
    def protocol(self) -> dict[str, Any]:
        """The product's other options. Like the peers, it validates after every epoch."""
        options = {name: getattr(self, name) for name in _PROTOCOL_FIELDS}
        options |= {"layer": self.layer} if self.layer else {}
        return options | {"validate_every": 1, "scaling": "none"}

    def quick(self) -> "Row":
        """The same work at the scale of the toy graphs."""
        small = replace(self, hidden=32, batch_size=128, samples=200, parts=30, q=5)
        return replace(small, epochs=min(self.epochs, 2 if self.kind == "command" else 20))


def _graphsage(graph: str, *fanouts: int) -> Row:
    return Row(
        f"sage-{graph}",
        f"GraphSAGE step, {graph}, {'/'.join(map(str, fanouts))}",
        "step",
        graph,
        "graphsage",
        target=3,
        split=Split.FEW_BATCHES,
        peers=("dgl", "graphbolt", "pyg"),
        layers=len(fanouts),
        hidden=256,
        lr=0.003,
        fanouts=fanouts,
    )


def _vary_step(name: str, title: str, graph: str, target: float, **changes: Any) -> Row:
    """The GraphSAGE step with another model or task, against DGL."""
    changes |= {"name": f"{name}-{graph}", "title": f"{title} step, {graph}"}
    return replace(_graphsage(graph, 15, 10, 5), peers=("dgl",), target=target, **changes)


def _define_command(name: str, title: str, graph: str, epochs: int) -> Row:
    """The product's default sizes for the graph."""
    is_large = REAL_GRAPH_NODES[graph] >= 50_000
    return Row(
        f"run-{name}-{graph.removeprefix('ogbn-')}",
        f"{title}, {epochs} epochs, {graph}",
        "command",
        graph,
        "clustergcn" if name == "clustergcn" else "graphsage",
        target=3,
        split=Split.PUBLIC,
        peers=("dgl",),
        hidden=128 if is_large else 64,
        epochs=epochs,
        batch_size=512,
        fanouts=(10, 25),
        parts=REAL_GRAPH_NODES[graph] // 160,
        layer="gat" if name == "gat" else None,
        once=True,
        large=False,
    )


def _citation(graph: str) -> Row:
    return Row(
        f"gcn-{graph}",
        f"GCN, 200 epochs, {graph}",
        "run",
        graph,
        "gcn",
        target=4,
        split=Split.PUBLIC,
        hidden=64,
        epochs=200,
        input_dropout=0.5,
        weight_decay=5e-4,
        large=False,
    )


_ROWS = [
    _graphsage("arxiv", 15, 10, 5),
    _graphsage("reddit", 25, 10),
    _graphsage("products", 15, 10, 5),
    *(_vary_step("gat", "GAT", graph, 3, layer="gat") for graph in ("arxiv", "products")),
    _vary_step("layernorm", "LayerNorm", "arxiv", 2, norm="layer"),
    _vary_step("batchnorm", "Batch norm", "arxiv", 2, norm="batch"),
    *(
        _vary_step("link", "Link", graph, 3, task="link", batch_size=512)
        for graph in ("arxiv", "products")
    ),
    Row(
        "full-batch", "Full-batch GCN epoch, arxiv", "step", "arxiv", "gcn", 3,
        layers=3, hidden=256, epochs=2,
    ),
    Row("fastgcn", "FastGCN step, reddit", "step", "reddit", "fastgcn-is", 4),
    Row("vrgcn", "VR-GCN step, reddit", "step", "reddit", "vrgcn", 4),
    Row("partition", "Partitioning, reddit", "partition", "reddit", "clustergcn", 3, once=True),
    Row("clustergcn", "Cluster-GCN step, reddit", "step", "reddit", "clustergcn", 2),
    Row(
        "sgc", "SGC, graph to test score, reddit", "run", "reddit", "sgc", 2,
        split=Split.PUBLIC, epochs=3, lr=0.05, batch_size=4096, once=True,
    ),
    replace(
        _graphsage("products", 15, 10, 5),
        name="inference", title="Exact inference, products", kind="inference", target=2,
        split=Split.FEW_BATCHES_WHOLE_TEST, peers=("dgl", "pyg"), once=True,
    ),
    replace(
        _graphsage("products", 15, 10, 5),
        name="loader", title="Loader's batch, products, 15/10/5", kind="loader", target=2,
        large=False,
    ),
    _citation("cora"),
    _citation("pubmed"),
    *(
        _define_command(name, title, graph, epochs // 2 if name == "gat" else epochs)
        for graph, epochs in zip(REAL_GRAPH_NODES, (10, 10, 20), strict=True)
        for name, title in (("sage", "GraphSAGE"), ("clustergcn", "Cluster-GCN"), ("gat", "GAT"))
    ),
]  # fmt: skip
ROWS = {row.name: row for row in _ROWS}
GRAPHSAGE_ROWS = [name for name in ROWS if name.startswith("sage-")]
# A loader's batch is part of a step, so a mean that included it would count sampling twice.
AVERAGED_ROWS = [name for name, row in ROWS.items() if row.kind != "loader"]
BFLOAT16_ROWS = ("sage-arxiv",)

GRAPHSAGE_MEAN_TARGET = 4
TUNED_MEAN_TARGET = 2
MEMORY_TARGET = 0.5
KEPT_EDGES_TARGET = 0.95
FLOOR_AIM = 1.3

# The product alone, at a fixed batch, on a graph and on one with ten times its nodes.
GROWTH = "growth"
GROWTH_NODES = {"growth-1x": 50_000, "growth-10x": 500_000}
GROWTH_METHODS = {
    "Node-wise (GraphSAGE)": "graphsage:fanouts=5/5,batch_size=512",
    "Node-wise, shared draws (LABOR)": "labor:fanout=5,batch_size=512",
    "Layer-wise (FastGCN)": "fastgcn-is:samples=4096,batch_size=512",
    "Layer-wise, from the batch (LADIES)": "ladies:samples=1024,batch_size=512",
    "History (VR-GCN)": "vrgcn:batch_size=512",
    "Partition (Cluster-GCN)": "clustergcn:parts={parts},q=20",
    "Subgraph (GraphSAINT)": "graphsaint:budget=1000,coverage=2",
}
