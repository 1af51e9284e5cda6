"""Every built-in layer in dense algebra, with no kernel and no Hop."""

import torch
from gnn_harness_methods.graphsage_layers import GraphSAGELayer
from gnn_harness_methods.sign import Projections

from harness import GCNLayer


def affine(linear, h):
    return h @ linear.weight + (0 if linear.bias is None else linear.bias)


def dense_layer(layer, p, h):
    if isinstance(layer, GraphSAGELayer):
        return _graphsage(layer, p, h)
    if isinstance(layer, Projections):
        return torch.cat(list(map(affine, layer.parts, h.chunk(len(layer.parts), 1))), 1)
    z = affine(layer.linear, p @ h if layer.aggregates else h)
    own = layer.get_own_linear() if isinstance(layer, GCNLayer) else None
    return z if own is None else z + affine(own, h)


def dense_model(model, operators, h):
    """All nodes' logits, from one square matrix a layer."""
    for layer, norm, p in zip(model.layers, model.norms, operators, strict=True):
        z = dense_layer(layer, p, h)
        h = (z if norm is None else norm(z)).relu()
    return z


def _graphsage(layer, p, h):
    def summary(neighbours):
        if len(neighbours) == 0:
            return torch.zeros(layer.neighbours.weight.shape[0])
        if layer.aggregator == "max":
            return neighbours.amax(0)
        messages = affine(layer.message, neighbours)
        if layer.aggregator == "pool":
            return messages.relu().amax(0)
        return layer.lstm(messages[messages.sum(1).argsort()])[0][-1]

    linear = layer.aggregator in ("mean", "sum", "gcn")
    z = affine(layer.neighbours, p @ h if linear else torch.stack([summary(h[r != 0]) for r in p]))
    if layer.aggregator != "gcn":
        own = affine(layer.own, h)
        z = torch.cat([own, z], 1) if layer.concat else own + z
    return torch.nn.functional.normalize(z.relu()) if layer.normalise else z
