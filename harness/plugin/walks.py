"""Random walks."""

from torch import Tensor

from harness.data.graph import Graph, Ids, validate_ids
from harness.kernels import backend
from harness.plugin.rng import Rng


def random_walks(graph: Graph, starts: Ids, length: int, rng: Rng, restart: float = 0.0) -> Tensor:
    """The `length` nodes that each uniform walk visits after its start, one walk a row.

    Before each step a walk returns to its start with probability `restart`. A walk from an
    isolated node stays there.
    """
    ids = validate_ids(starts, graph.num_nodes, graph.device)
    return backend(graph.device).draw_walks(graph.adjacency, ids, length, restart, rng.key())
