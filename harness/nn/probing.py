"""Finding out how a plugin's layer uses its block, by running it once on two nodes."""

from dataclasses import dataclass
from typing import Any

import torch

from harness.kernels import Aggregation, Csr
from harness.plugin.hop import Hop
from harness.plugin.layer import Layer

# The hop methods whose result is not linear in the block's weights, or need not be.
_NONLINEAR_CALLS = {"bipartite", "maximum", "attend", "aggregate_weighted", "entries"}


@dataclass(frozen=True)
class LayerTraits:
    # Whether its aggregation is linear in the block's weights.
    is_linear: bool = True
    # Whether it lists the block's entries, and so may allocate an array of entries x width.
    lists_entries: bool = False


class _RecordingHop:
    def __init__(self, hop: Hop) -> None:
        self.hop, self.accessed_names = hop, set[str]()

    def __getattr__(self, name: str) -> Any:
        self.accessed_names.add(name)
        return getattr(self.hop, name)


@torch.no_grad()
def probe_layer(layer: Layer, device: torch.device) -> LayerTraits:
    """Run the layer in evaluation mode, which also initialises any lazy parameters."""
    nodes, was_training = torch.zeros(2, dtype=torch.int64, device=device), layer.training
    block = Aggregation(Csr.from_scipy([[0.5, 0.5], [0.5, 0.5]], device))
    h = torch.ones(2, layer.in_width, device=device)
    hop = _RecordingHop(
        Hop(
            rows=nodes,
            sources=nodes,
            block=block if layer.aggregates else None,
            initial=h.clone() if layer.reads_initial else None,
        )
    )
    layer.eval().forward(h, hop)  # type: ignore[arg-type]
    layer.train(was_training)
    calls = hop.accessed_names & _NONLINEAR_CALLS
    # Only `entries` gives a layer the weights, so only then can its declaration outweigh a call.
    is_linear = layer.is_linear is True if "entries" in calls else not calls
    return LayerTraits(
        is_linear=is_linear and layer.is_linear is not False,
        lists_entries=bool(calls & {"bipartite", "entries"}),
    )
