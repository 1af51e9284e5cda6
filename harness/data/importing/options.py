"""The options that settle what import would otherwise infer, or ask about."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.errors import UsageError, create_unknown_name_error

EDGE_FORMATS = (
    "table",
    "edge-list",
    "adjacency-list",
    "adjacency-matrix",
    "edge-index",
    "matrix-market",
    "graphml",
    "gexf",
    "node-link",
)
# File suffixes, which also serve as values of --edge-format.
EDGE_SUFFIXES = {
    "edgelist": "edge-list",
    "adjlist": "adjacency-list",
    "mtx": "matrix-market",
    "graphml": "graphml",
    "gexf": "gexf",
    "json": "node-link",
}


@dataclass(frozen=True)
class ImportOptions:
    """The arguments of `import_graph` that concern tables. None means: infer it."""

    id: str | None = None
    label: str | None = None
    source: str | None = None
    target: str | None = None
    split_column: str | None = None
    time_column: str | None = None
    ignore: Sequence[str] = ()
    no_labels: bool = False
    missing_label: Sequence[str] | None = None
    label_separator: str | None = None
    multilabel: bool = False
    edge_format: str | None = None
    unlisted_nodes: str | None = None
    numeric_column: Sequence[str] = ()
    categorical_column: Sequence[str] = ()
    text_column: Sequence[str] = ()
    text_encoder: str | None = None
    decimal: str | None = None
    date_format: str | None = None

    def __post_init__(self) -> None:
        if self.no_labels and self.label:
            raise UsageError("give either --label or --no-labels")
        if self.split_column and self.time_column:
            raise UsageError("give either --split-column or --time-column")
        if self.edge_format not in (None, *EDGE_FORMATS, *EDGE_SUFFIXES):
            raise create_unknown_name_error("--edge-format", self.edge_format, EDGE_FORMATS)
        if self.unlisted_nodes not in (None, "add", "drop"):
            raise UsageError(f"--unlisted-nodes is add or drop, not {self.unlisted_nodes!r}")
        if self.decimal not in (None, ".", ","):
            raise UsageError(f"--decimal is '.' or ',', not {self.decimal!r}")

    @property
    def node_column_names(self) -> list[str]:
        """Every column of the node, feature or label table that an option names."""
        roles = filter(None, (self.id, self.label, self.split_column, self.time_column))
        typed = (*self.numeric_column, *self.categorical_column, *self.text_column)
        return [*roles, *self.ignore, *typed]
