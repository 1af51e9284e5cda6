"""The model: a method's layers, with normalisation, activation and dropout between them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from harness.errors import PluginError
from harness.kernels import Csr, Rows
from harness.kernels.autograd import apply_relu_dropout
from harness.kernels.dense import route_products
from harness.kernels.normalisation import apply_norm_relu_dropout
from harness.nn.layers import AggregatedRows, GCNLayer, Linear, is_fusable
from harness.nn.probing import LayerTraits, probe_layer
from harness.plugin.features import densify
from harness.plugin.hop import Hop, drop_rows
from harness.plugin.layer import Layer
from harness.plugin.rng import Rng

Norm = Literal["none", "batch", "layer"]
Activation = Literal["relu", "elu", "gelu", "none"]


class ModelInputs(NamedTuple):
    """One training step's tensors, on the model's device."""

    x: Rows | AggregatedRows
    hops: Sequence[Hop]
    # By layer index. For a fused layer, the sum that history adds to its aggregation. For any
    # other, the history rows that follow the fresh rows in its input.
    history: Mapping[int, Tensor]


class Model(nn.Module):
    def __init__(
        self,
        layers: Sequence[Layer],
        device: torch.device,
        norm: Norm = "none",
        activation: Activation = "relu",
        residual: bool = False,
        dropout_rates: tuple[float, float] = (0.0, 0.0),
        sampler: nn.Module | None = None,
    ) -> None:
        """`dropout_rates` are those of the input features and of the hidden activations.

        `sampler` is only held, so that it is trained and saved with the layers.
        """
        super().__init__()
        self.layers, self.activation = list(layers), activation
        self.norms = [_NORMS[norm](layer.out_width) for layer in layers[:-1]] + [None]
        # Saved models name their parameters after this list.
        self.parts = nn.ModuleList([*self.layers, *filter(None, self.norms)])
        self.dropout_rates = [dropout_rates[0]] + [dropout_rates[1]] * (len(layers) - 1)
        self.residuals = nn.ModuleDict()
        for index, layer in enumerate(layers):
            if residual and isinstance(layer, GCNLayer) and type(layer).forward is GCNLayer.forward:
                layer.add_residual()
            elif residual and layer.aggregates:
                self.residuals[str(index)] = Linear(layer.in_width, layer.out_width, bias=False)
                layer.reads_self = layer.reads_self or None
        # Added to the logits in exact inference, to move the decision threshold.
        self.logit_offset: Tensor | None
        self.register_buffer("logit_offset", None)
        self.to(device)
        self.sampler = sampler
        self.detect_fusion()
        self.traits = [
            LayerTraits() if is_fused else probe_layer(layer, device)
            for layer, is_fused in zip(layers, self.is_fused, strict=True)
        ]

    def detect_fusion(self) -> None:
        """Decide which layers run fused. Call it again after registering a hook on a layer."""
        self.is_fused = list(map(is_fusable, self.layers))
        # Batch norm mixes rows, and a plugin's layer may.
        self.ignores_extra_rows = all(self.is_fused) and not any(
            isinstance(norm, _BatchNorm) for norm in self.norms
        )

    @property
    def layer_name(self) -> str:
        """The distinct names of the aggregating layers, or else of all layers."""
        named = [layer for layer in self.layers if layer.aggregates] or self.layers
        return "+".join(dict.fromkeys(layer.name for layer in named))

    @contextmanager
    def evaluation_mode(self) -> Iterator[None]:
        # Fused layers do not read the flag, and switching it visits every module twice.
        switches = self.training and not self.ignores_extra_rows
        if switches:
            self.eval()
        try:
            yield
        finally:
            if switches:
                self.train()

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        if "logit_offset" in weights:
            self.logit_offset = weights["logit_offset"].to(next(self.parameters()).device)
        self.load_state_dict(weights)

    def forward(
        self,
        inputs: ModelInputs,
        rng: Rng | None = None,
        on_output: Callable[[Any], None] | None = None,
        on_input: Callable[[int, Any, Hop], None] | None = None,
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """Return the logits, and by layer index the inputs to be written to history.

        Without `rng` there is no dropout. `on_output` is called with each layer's output, and
        `on_input` with its index, its input and its hop.
        """
        h: Any = inputs.x
        # `norm` is the last layer's, if it was left to be fused with the activation.
        activations, initial, norm = {}, None, None
        for index, (layer, hop) in enumerate(zip(self.layers, inputs.hops, strict=True)):
            history, rate = inputs.history.get(index), self.dropout_rates[index]
            input_rate = 0.0 if layer.places_dropout or rng is None else rate
            ids = inputs.hops[index - 1].rows if index else hop.sources
            is_initial = index == 1 and layer.reads_initial
            if index and history is None and not is_initial:
                h = self.activate_output(index - 1, h, ids, input_rate, rng, norm)
            else:
                # History and `hop.initial` hold activations before dropout.
                h = self.activate_output(index - 1, h, ids, norm=norm) if index else h
                if history is not None:
                    activations[index] = (h[-1] if isinstance(h, tuple) else h).detach()
                initial = h.clone() if is_initial else initial
                h = _map_parts(drop_rows, h, ids, input_rate, rng)
            if layer.places_dropout or not self.is_fused[index]:
                rows = initial[: len(hop.rows)].clone() if layer.reads_initial else None  # type: ignore[index]
                hop = replace(hop, dropout_rate=rate, rng=rng, initial=rows)
            if on_input:
                on_input(index, h, hop)
            norm = self.norms[index] if self.activation == "relu" and not on_output else None
            h = self._run_without_norm(index, h, hop, history)
            h = h if norm else self.normalise(index, h)
            if on_output:
                on_output(h)
        return h, activations

    def run_layer(self, index: int, h: Any, hop: Hop, history: Tensor | None = None) -> Any:
        """Apply one layer and its normalisation, but not the activation."""
        return self.normalise(index, self._run_without_norm(index, h, hop, history))

    def _run_without_norm(self, index: int, h: Any, hop: Hop, history: Tensor | None) -> Any:
        layer: Any = self.layers[index]
        if self.is_fused[index]:
            return layer.forward_fused(h, hop, history)
        if history is not None:
            h = _map_parts(lambda part: torch.cat([part, history]), h)
        return self._run_plugin_layer(index, h, hop)

    def normalise(self, index: int, output: Any) -> Any:
        norm = self.norms[index]
        return output if norm is None else _map_parts(norm, output)

    def activate_output(
        self,
        index: int,
        output: Any,
        ids: Any = None,
        rate: float = 0.0,
        rng: Rng | None = None,
        norm: nn.Module | None = None,
    ) -> Any:
        """Apply the activation to layer `index`'s output, and with `rng` dropout by node `ids`."""
        if isinstance(output, tuple):
            return tuple(self.activate_output(index, part, ids, rate, rng, norm) for part in output)
        if self.activation == "none":  # A copy, because the next layer may modify its input.
            return drop_rows(output.clone(), ids, rate, rng)
        inplace = self._owns_output(index) and output.is_contiguous()
        if self.activation == "relu" and ids is not None:
            key = rng.key() if rate and rng else 0
            if norm:
                return apply_norm_relu_dropout(
                    norm, output, ids, rate, key, self.is_fused[index + 1]
                )
            return apply_relu_dropout(output, ids, rate, key, inplace, self.is_fused[index + 1])
        is_overwritten = inplace and self.activation != "gelu" and not output.requires_grad
        options = {"inplace": True} if is_overwritten else {}
        return drop_rows(getattr(functional, self.activation)(output, **options), ids, rate, rng)

    def _owns_output(self, index: int) -> bool:
        return self.is_fused[index] or self.norms[index] is not None

    def _run_plugin_layer(self, index: int, h: Any, hop: Hop) -> Any:
        layer, residual = self.layers[index], None
        h = densify(h) if isinstance(h, Csr) and not layer.takes_sparse else h
        first = h[0] if isinstance(h, tuple) else h
        if str(index) in self.residuals:
            own = hop.own(first)  # Copied below, because the layer may modify its input.
            residual = self.residuals[str(index)](own.clone() if isinstance(own, Tensor) else own)
        with route_products(first if isinstance(first, Tensor) else first.values):
            output = layer(h, hop)
        expected_shape = len(hop.rows), layer.out_width
        for part in output if isinstance(output, tuple) else [output]:
            if not isinstance(part, Tensor) or part.shape != expected_shape:
                actual = tuple(part.shape) if isinstance(part, Tensor) else type(part).__name__
                raise PluginError(
                    f"{type(layer).__name__} must return one row for each of hop.rows, "
                    f"a tensor of shape {expected_shape}, not {actual}"
                )
        return _map_parts(lambda x: x.float() if residual is None else x.float() + residual, output)


class _BatchNorm(nn.BatchNorm1d):
    def forward(self, input: Tensor) -> Tensor:
        if len(input) > 1:
            return super().forward(input)
        # One row has no variance of its own.
        statistics = self.running_mean, self.running_var
        return functional.batch_norm(input, *statistics, self.weight, self.bias, eps=self.eps)


_NORMS: dict[str, Callable[[int], nn.Module | None]] = {
    "none": lambda width: None,
    "batch": _BatchNorm,
    "layer": nn.LayerNorm,
}


def _map_parts(function: Callable[..., Any], h: Any, *args: Any) -> Any:
    if isinstance(h, tuple):
        return tuple(function(part, *args) for part in h)
    return function(h, *args)
