"""Node classification, arranged so that training cannot reach what is held out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from harness.data.device_transfer import Transfer
from harness.nn.model import Model
from harness.plugin.block import Batch
from harness.plugin.method import Method
from harness.plugin.rng import Rng
from harness.tasks.imbalance import find_best_threshold, find_minority_class
from harness.tasks.metrics import compute_score
from harness.tasks.task import (
    VALIDATION_SAMPLE_SIZE,
    WARM_UP_NODES,
    GraphView,
    Task,
    create_ring_view,
)

if TYPE_CHECKING:
    from harness.training.preprocessing import Preprocessing

# With rare labels the validation sample grows until it is expected to have this many positives.
_MIN_SAMPLED_POSITIVES = 200


class LabelledNodes(NamedTuple):
    nodes: Tensor
    # Class indices, or a multi-label matrix of 0, 1 and NaN for unknown.
    labels: Tensor

    def to(self, device: torch.device) -> "LabelledNodes":
        return LabelledNodes(self.nodes.to(device), self.labels.to(device))


class TrainingLabels(NamedTuple):
    """The training nodes by their ids in the whole graph, for whatever spreads their labels."""

    nodes: Tensor
    labels: Tensor
    num_classes: int


@dataclass(frozen=True)
class NodeTask:
    """`train` has ids of `train_view`, and `valid` of `full_view`. They differ if inductive.

    Attributes:
        device: Where the model computes. The data is there too, or on the host.
        class_weights: Each class's weight in the loss, or each label's weight on its positives.
        tunes_threshold: Whether the decision threshold is fitted on the validation nodes.
        full_train_nodes: If inductive, the ids of the training nodes in `full_view`.
    """

    train_view: GraphView
    full_view: GraphView
    train: LabelledNodes
    valid: LabelledNodes
    output_width: int
    metric: str
    preprocessing: "Preprocessing"
    device: torch.device
    class_weights: Tensor | None = None
    tunes_threshold: bool = False
    full_train_nodes: Tensor | None = None

    has_nodewise_loss = True

    def to(self, data_device: torch.device, device: torch.device) -> Self:
        train_view = self.train_view.to(data_device)
        is_transductive = self.full_view is self.train_view
        return replace(
            self,
            train_view=train_view,
            full_view=train_view if is_transductive else self.full_view.to(data_device),
            train=self.train.to(data_device),
            valid=self.valid.to(data_device),
            device=device,
            class_weights=None if self.class_weights is None else self.class_weights.to(device),
        )

    def get_protocol(self, method: Method) -> dict[str, Any]:
        return {
            "balance_classes": self.class_weights is not None,
            "tune_threshold": self.tunes_threshold,
        }

    def get_training_labels(self) -> TrainingLabels:
        """Return a copy, which a plugin may modify."""
        nodes, labels = self.train
        if self.full_view is not self.train_view:
            assert self.full_train_nodes is not None
            nodes = self.full_train_nodes.to(nodes.device)
        return TrainingLabels(nodes.clone(), labels.clone(), self.output_width)

    def create_warm_up_task(self) -> Self:
        nodes, labels = self.train
        ring_nodes = torch.arange(WARM_UP_NODES, device=nodes.device)
        indices = ring_nodes * len(nodes) // WARM_UP_NODES
        view = create_ring_view(self.train_view, nodes[indices])
        part = LabelledNodes(ring_nodes, labels[indices])
        # A ranking metric fails if these few nodes have one class.
        return replace(
            self, train_view=view, full_view=view, train=part, valid=part, metric="micro-f1"
        )

    def adapt_to_method(self, prepare_method: Callable[[Task], Method]) -> Self:
        return self

    def bind_model(self, model: Model, dropout: float, seed: int) -> Self:
        return self

    def draw_batches(self, method: Method, rng: Rng) -> Iterator[Batch]:
        return method.batches(self.train.nodes.clone(), rng)

    def compute_losses(
        self, logits: Tensor, targets: Tensor, transfer: Transfer, batch: Any = None
    ) -> Tensor:
        """Return one loss for each of the training nodes `targets`."""
        return self._compute_losses(logits, transfer.send(self._labels_by_node[targets]))

    def compute_validation_loss(self, logits: Tensor, part: LabelledNodes) -> float:
        device = self.device
        return float(self._compute_losses(logits.to(device), part.labels.to(device)).mean())

    def score(self, logits: Tensor, part: LabelledNodes) -> float:
        return compute_score(self.metric, logits, part.labels, self._positive_class)

    def score_validation(self, logits: Tensor, part: LabelledNodes) -> float:
        """Return the score at the decision threshold that the run would choose."""
        offset = self.fit_logit_offset(logits, part)
        return self.score(logits if offset is None else logits + offset, part)

    def fit_logit_offset(self, logits: Tensor, part: LabelledNodes) -> Tensor | None:
        """Return what to add to the logits so that the positives' F1 on `part` is highest."""
        if not self.tunes_threshold:
            return None
        offset, labels, positive = torch.zeros_like(logits[0]), part.labels, self._positive_class
        if labels.ndim == 2:
            is_known = ~labels.isnan()
            return offset - find_best_threshold(logits[is_known], labels[is_known] > 0)
        margins = logits[:, positive] - logits[:, 1 - positive]
        offset[positive] = -find_best_threshold(margins, labels == positive)
        return offset

    def score_constant(self, part: LabelledNodes) -> float:
        """Return the score of the constant prediction that is best on the training labels."""
        return self.score(self._constant_logits.expand(len(part.nodes), -1), part)

    def score_predictor(self, predict: Callable[[Tensor], Tensor], part: LabelledNodes) -> float:
        return self.score(predict(part.nodes.clone()).to(part.nodes.device), part)

    def sample_validation(self) -> LabelledNodes:
        """Return the validation nodes that every method is scored on during training."""
        size, labels = VALIDATION_SAMPLE_SIZE, self.train.labels
        if self.class_weights is not None:
            is_positive = (
                labels == self._positive_class if labels.ndim == 1 else (labels > 0).any(1)
            )
            size = max(size, _MIN_SAMPLED_POSITIVES * len(labels) // max(int(is_positive.sum()), 1))
        nodes, labels = self.valid
        if len(nodes) <= size:
            return self.valid
        indices = Rng(0, "validation", nodes.device).permutation(len(nodes))[:size].sort().values
        return LabelledNodes(nodes[indices], labels[indices])

    def _compute_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        if labels.ndim == 1:
            return functional.cross_entropy(logits, labels, self.class_weights, reduction="none")
        losses = functional.binary_cross_entropy_with_logits(
            logits, labels.nan_to_num(), reduction="none", pos_weight=self.class_weights
        )
        return losses.where(labels == labels, 0).mean(1)

    @cached_property
    def _labels_by_node(self) -> Tensor:
        nodes, labels = self.train
        table = labels.new_zeros(self.train_view.graph.num_nodes, *labels.shape[1:])
        return table.index_copy_(0, nodes, labels)

    @cached_property
    def _positive_class(self) -> int:
        labels = self.train.labels
        return find_minority_class(labels, self.output_width) if labels.ndim == 1 else 1

    @cached_property
    def _constant_logits(self) -> Tensor:
        labels = self.train.labels
        if labels.ndim == 1:
            return labels.bincount(minlength=self.output_width).float()
        frequencies = labels.nanmean(0).nan_to_num()
        if self.metric == "accuracy":
            return frequencies - 0.5
        if self.metric == "macro-f1":
            return frequencies
        # Predicting the k commonest labels has micro-F1 2 (their frequencies) / (k + all of them).
        descending, order = frequencies.sort(descending=True)
        counts = torch.arange(1, len(order) + 1, device=order.device)
        best_count = int((descending.cumsum(0) / (counts + descending.sum())).argmax()) + 1
        return torch.full_like(frequencies, -1).index_fill_(0, order[:best_count], 1)
