"""Running a method that trains no network."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness.data.graph import Graph
from harness.errors import PluginError
from harness.plugin.method import Method


def prepare_predictor(
    method: Method, graph: Graph, train: Any, seed: int
) -> Callable[[Tensor], Tensor]:
    """Prepare a freshly configured method, and return its function from targets to logits."""
    method.seed, method.graph = seed, graph
    method.prepare(graph)

    def predict(targets: Tensor) -> Tensor:
        logits = torch.as_tensor(method.predict_targets(targets, train))
        # A pair has one logit, and a node has a row of them.
        if logits.shape[:1] != targets.shape[:1] or logits.ndim != 3 - targets.ndim:
            raise PluginError(
                f"predict_targets() returned shape {tuple(logits.shape)} for targets of shape "
                f"{tuple(targets.shape)}; expected one logit per pair, or one row per node"
            )
        if logits.isnan().any():
            raise PluginError("predict_targets() returned NaN")
        return logits if logits.is_floating_point() else logits.double()

    return predict
