"""What is audited: one method under one choice of settings."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self, cast

import torch

from harness.errors import PluginError
from harness.nn.binding import configure_method
from harness.plugin.block import Batch
from harness.plugin.layer import Layer
from harness.plugin.method import Method
from harness.plugin.rng import Rng
from harness.plugin.settings import get_settings, parse_settings
from harness.records.labels import format_value
from harness.tasks.task import Task
from harness.training.calibration import calibrate_method
from harness.training.defaults import resolve_protocol
from harness.training.devices import CPU
from harness.training.protocol import Protocol
from harness.training.trainer import Trainer


@dataclass(frozen=True)
class MethodConfig:
    method: Method
    protocol: Protocol = field(default_factory=Protocol)
    seed: int = 0
    device: torch.device = CPU
    # None stands for the installed layers.
    layer_classes: Mapping[str, type[Layer]] | None = None

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that differ from the defaults."""
        return get_settings(self.method, changed_only=True)

    @property
    def label(self) -> str:
        """The method as it is typed on the command line."""
        pairs = ",".join(f"{name}={format_value(value)}" for name, value in self.settings.items())
        return f"{self.method.name}:{pairs}" if pairs else self.method.name

    def configure_method(self) -> Method:
        return configure_method(self.method, self.protocol, self.layer_classes)

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        values = parse_settings(type(self.method), settings, "")
        return replace(self, method=replace(cast(Any, self.method), **values))

    def calibrate(self, task: Task, **budget: Any) -> Self:
        """Return the configuration whose size setting meets `budget`, or else the protocol's."""
        method = self.configure_method()
        recipe = resolve_protocol(replace(self.protocol, **budget), method, task)
        method = calibrate_method(task.to(self.device, self.device), method, recipe, self.seed)
        protocol = replace(self.protocol, nodes_per_step=None, edges_per_step=None)
        return replace(self, method=method, protocol=protocol)

    def create_trainer(self, task: Task, **protocol: Any) -> Trainer:
        """Prepare a fresh copy of the method on the task, as a run does."""
        method = self.configure_method()
        recipe = resolve_protocol(replace(self.protocol, **protocol), method, task)
        return Trainer(task.to(self.device, self.device), method, recipe, self.seed)


def iterate_epoch(method: Method, rng: Rng) -> Iterator[Batch]:
    max_batches = 1000 + 10 * method.graph.num_nodes
    for count, batch in enumerate(method.batches(method.train.clone(), rng)):
        if count == max_batches:
            raise PluginError(f"batches() must yield one epoch and end; it gave {count:,} batches")
        yield batch
