"""What the training loop requires of a task."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from harness.data.device_transfer import Transfer
from harness.data.feature_store import FeatureStore
from harness.data.graph import Graph
from harness.nn.model import Model
from harness.plugin.block import Batch
from harness.plugin.features import Features
from harness.plugin.method import Method
from harness.plugin.rng import Rng

if TYPE_CHECKING:
    from harness.training.preprocessing import Preprocessing

# During training, at most this many validation targets are scored, so that validation stays cheap.
VALIDATION_SAMPLE_SIZE = 5000
WARM_UP_NODES = 64


class GraphView(NamedTuple):
    graph: Graph
    x: Features

    def to(self, device: torch.device) -> "GraphView":
        if self.graph.device == device:
            return self
        return GraphView(self.graph.to(device), self.x.to(device))


class Task(Protocol):
    """The targets, the loss and the metric. Training cannot reach held-out data through it.

    A `part` is `train`, `valid` or the test data. Its `nodes` are those whose model outputs it
    needs, and `outputs` has one row for each of them.
    """

    @property
    def train_view(self) -> GraphView:
        """What training sees."""

    @property
    def full_view(self) -> GraphView:
        """What evaluation sees."""

    @property
    def train(self) -> Any: ...
    @property
    def valid(self) -> Any: ...
    @property
    def output_width(self) -> int: ...
    @property
    def preprocessing(self) -> "Preprocessing": ...
    @property
    def device(self) -> torch.device: ...
    @property
    def tunes_threshold(self) -> bool: ...

    @property
    def has_nodewise_loss(self) -> bool:
        """Whether each loss depends on one node's output only, so that a step can be padded."""

    def to(self, data_device: torch.device, device: torch.device) -> Self: ...

    def get_protocol(self, method: Method) -> dict[str, Any]:
        """Return the options in force that the task has decided."""

    def create_warm_up_task(self) -> Self:
        """Return a task of the same kind on a small ring."""

    def adapt_to_method(self, prepare_method: Callable[["Task"], Method]) -> Self:
        """Return the variant that suits the method, which `prepare_method` prepares on a task."""

    def bind_model(self, model: Model, dropout: float, seed: int) -> Self:
        """Add the task's own parameters to `model`, and return a task that uses them."""

    def draw_batches(self, method: Method, rng: Rng) -> Iterator[Batch]:
        """Yield one epoch."""

    def compute_losses(
        self, outputs: Tensor, targets: Tensor, transfer: Transfer, batch: Any = None
    ) -> Tensor:
        """Return one loss for each of the `targets` of a batch from `draw_batches`."""

    def sample_validation(self) -> Any:
        """Return the part of `valid` that every method is scored on during training."""

    def compute_validation_loss(self, outputs: Tensor, part: Any) -> float: ...
    def fit_logit_offset(self, outputs: Tensor, part: Any) -> Tensor | None: ...
    def score(self, outputs: Tensor, part: Any) -> float: ...
    def score_validation(self, outputs: Tensor, part: Any) -> float: ...
    def score_constant(self, part: Any) -> float: ...

    def score_predictor(self, predict: Callable[[Tensor], Tensor], part: Any) -> float:
        """Score a function that maps the targets of `part` to their logits."""


def create_ring_view(view: GraphView, nodes: Tensor) -> GraphView:
    """Return a ring whose nodes have the features of `nodes`."""
    ids = torch.arange(len(nodes) + 1, device=nodes.device)
    neighbours = torch.stack([ids[:-1].roll(1), ids[:-1].roll(-1)], dim=1).sort().values
    features = FeatureStore(view.x.matrix, Transfer()).read(nodes)
    return GraphView(Graph(2 * ids, neighbours.flatten()), Features(features))
