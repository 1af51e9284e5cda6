"""The peers' exact inference, layer by layer. Chunks of rows read the layer below in place."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from benchmarks.peers.sides.library import Library, Pattern, to_pattern
from benchmarks.peers.sides.model import Model

CHUNK_ROWS = 2**14


@torch.no_grad()
def compute_exact_logits(
    library: Library, model: Model, graph: Pattern, x: Tensor, targets: Tensor, precomputed: bool
) -> Tensor:
    """GraphSAGE's on a graph without loops, or GCN's on one with them."""
    degrees = graph.lengths.clamp(min=1).float()
    fields = _fields(graph, targets, len(model.layers))
    h = x
    for index, (layer, rows) in enumerate(zip(model.layers, fields, strict=True)):
        if precomputed and index == 0:
            h = layer(h).relu_()
            continue
        left = degrees.rsqrt() if layer.own is None else 1 / degrees
        in_width, out_width = layer.weight.shape
        projects = out_width < in_width and (index == 0 or fields[index - 1] is None)
        source = h @ layer.weight if projects else h
        if layer.own is None:
            source = source * left[:, None]
        # Indexed by node. Rows outside the field are never written or read.
        output = torch.empty(graph.rows, out_width)
        for chunk, pattern in _chunks(graph, rows):
            total = library.block(pattern, left[chunk]).apply(source)
            z = total.add_(layer.bias) if projects else layer(total)
            if layer.own is not None:
                z.addmm_(h[chunk], layer.own)
            output[chunk] = z if layer is model.layers[-1] else z.relu_()
        h = output
    return h[targets]


def _fields(graph: Pattern, targets: Tensor, layers: int) -> list[Tensor | None]:
    """The rows that each layer must compute. None stands for all, from half of them upward."""
    fields: list[Tensor | None] = [targets if len(targets) < graph.rows / 2 else None]
    while len(fields) < layers:
        used = np.ones(graph.rows, bool)
        if (rows := fields[0]) is not None:
            used[:] = False
            used[rows.numpy()] = used[graph.to_scipy()[rows.numpy()].indices] = True
        fields.insert(0, torch.from_numpy(np.flatnonzero(used)) if used.mean() < 0.5 else None)
    return fields


def _chunks(graph: Pattern, rows: Tensor | None) -> Iterator[tuple[slice | Tensor, Pattern]]:
    if rows is None:
        for start in range(0, graph.rows, CHUNK_ROWS):
            yield slice(start, start + CHUNK_ROWS), graph.span(start, start + CHUNK_ROWS)
    else:
        matrix = graph.to_scipy()
        for chunk in rows.split(CHUNK_ROWS):
            yield chunk, to_pattern(matrix[chunk.numpy()])
