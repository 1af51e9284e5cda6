"""Inference on the neighbourhoods that a method samples for the targets."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from harness.data.feature_store import FeatureStore
from harness.data.graph import are_ids_equal
from harness.errors import PluginError, UnsupportedError
from harness.nn.model import Model
from harness.plugin.method import Method, get_batch_size, get_hook
from harness.plugin.rng import Rng
from harness.training.cost import STEP_OVERHEAD, estimate_forward_cost
from harness.training.loader import Loader
from harness.training.step import Step


def uses_sampled_inference(method: Method, inference: str) -> bool:
    """An exact method's batches hold whole neighbourhoods, which exact inference is faster on."""
    if type(method).evaluates_on_samples is True:
        return True
    return inference == "sampled" and method.claim != "exact"


def prepare_sampler(method: Method, settings: Mapping[str, Any]) -> None:
    """Prepare a method after `build_layers`, with the `settings` that it was trained with."""
    if not get_hook(method, "sample_batch"):
        raise UnsupportedError("sampled inference needs sample_batch, and it chooses its targets")
    for name, value in settings.items():
        setattr(method, name, tuple(value) if isinstance(value, list) else value)
    method.prepare(method.graph)


class SampledInference:
    """Like ExactInference. Every call draws the same batches, which depend on the run's seed."""

    def __init__(
        self, model: Model, method: Method, features: FeatureStore, targets: Tensor
    ) -> None:
        self.model, self.method, self.features = model, method, features
        self._loader = Loader(method, model, features, is_training=False)
        self._target_batches = targets.split(get_batch_size(method))

    @torch.no_grad()
    def estimate_cost(self) -> int:
        """Return the multiply-adds of one call, extrapolated from its first batch."""
        cost = estimate_forward_cost(self.model, self.features, next(self._load_steps()).sizes)
        return (STEP_OVERHEAD // 2 + cost) * len(self._target_batches)

    @torch.no_grad()
    def compute_logits(self) -> Tensor:
        """Return the logits on the data's device."""
        with self.model.evaluation_mode():
            return self.run_model()

    def run_model(self, dropout_rng: Rng | None = None) -> Tensor:
        """Like `compute_logits`, in the model's current mode and with gradients."""
        rows, offset = [], self.model.logit_offset
        for step in self._load_steps():
            output = self.model(self._loader.fetch_inputs(step), dropout_rng)[0]
            rows.append((output if offset is None else output + offset).to(step.targets.device))
        self._loader.clear_cache()
        return torch.cat(rows)

    def _load_steps(self) -> Iterator[Step]:
        rng = Rng(self.method.seed, "inference", self.method.graph.device)
        for targets in self._target_batches:
            step = self._loader.load_step(self.method.sample_batch(targets.clone(), rng))
            if not are_ids_equal(step.targets, targets):
                raise PluginError("sample_batch() must return a batch for exactly its targets")
            if step.histories:
                raise UnsupportedError("sampled inference keeps no history, which its blocks read")
            yield step
