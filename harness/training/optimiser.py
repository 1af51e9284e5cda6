"""The optimiser."""

from collections import defaultdict

import torch
from torch import Tensor
from torch.optim.adam import adam

from harness.nn.model import Model
from harness.training.defaults import ResolvedProtocol

_OPTIONS = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}


class Adam:
    """torch's functional fused Adam. `torch.optim.Adam` would import the compiler in every run."""

    def __init__(self, model: Model, recipe: ResolvedProtocol) -> None:
        for layer in model.layers if not recipe.bias else ():
            for name, parameter in layer.named_parameters():
                if name.rpartition(".")[2].startswith("bias"):
                    parameter.requires_grad_(False).zero_()
        decayed = set((model if recipe.decay_on == "all" else model.layers[0]).parameters())
        self._lr, self._groups = recipe.lr, defaultdict[float, list[Tensor]](list)
        for parameter in model.parameters():
            self._groups[recipe.weight_decay * (parameter in decayed)].append(parameter)
        self._state: dict[Tensor, tuple[Tensor, Tensor, Tensor]] = {}

    @torch.no_grad()
    def step(self) -> None:
        """Apply the gradients, and free them."""
        for weight_decay, group in self._groups.items():
            parameters = [parameter for parameter in group if parameter.grad is not None]
            if not parameters:
                continue
            means, squares, steps = map(list, zip(*map(self._get_state, parameters), strict=True))
            gradients = [parameter.grad.to_dense() for parameter in parameters]  # type: ignore[union-attr]
            tensors = parameters, gradients, means, squares, list[Tensor](), steps
            adam(*tensors, fused=True, lr=self._lr, weight_decay=weight_decay, **_OPTIONS)  # type: ignore[arg-type]
            for parameter in parameters:
                parameter.grad = None

    def _get_state(self, parameter: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if parameter not in self._state:
            step = parameter.new_zeros((), dtype=torch.float32)
            self._state[parameter] = torch.zeros_like(parameter), torch.zeros_like(parameter), step
        return self._state[parameter]
