"""Link prediction. Neither graph of the task contains a validation or test edge."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from math import ceil
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from harness.data.device_transfer import Transfer
from harness.data.graph import Graph, are_ids_equal, locate_ids, validate_ids
from harness.errors import PluginError
from harness.nn.model import Model
from harness.plugin.block import Batch
from harness.plugin.method import DEFAULT_BATCH_SIZE, Method, get_hook
from harness.plugin.rng import Rng
from harness.tasks.decoder import LinkDecoder
from harness.tasks.edges import EdgeExcluder, NotExcludableError, list_edges, remove_edges
from harness.tasks.metrics import compute_link_score
from harness.tasks.task import (
    VALIDATION_SAMPLE_SIZE,
    WARM_UP_NODES,
    GraphView,
    Task,
    create_ring_view,
)

if TYPE_CHECKING:
    from harness.training.preprocessing import Preprocessing

# "exclude": a batch's positive edges leave its own blocks. "separate": a fixed part of the training
# edges are the only positives, and pass no messages in training. "keep": positives pass messages.
TargetEdges = Literal["exclude", "separate", "keep"]
# The largest fraction of the edges that are withheld from message passing as positives.
TARGET_FRACTION = 0.25


class TrainingLinks(NamedTuple):
    """The edges that may be positives, as a graph and as a list."""

    graph: Graph
    edges: Tensor

    @classmethod
    def from_graph(cls, graph: Graph) -> "TrainingLinks":
        return cls(graph, list_edges(graph))

    @property
    def nodes(self) -> Tensor:
        return self.graph.nodes


class HeldOutLinks(NamedTuple):
    """Pairs of indices into `nodes`. Negatives are shared (m, 2), or per positive (n, k, 2)."""

    nodes: Tensor
    positives: Tensor
    negatives: Tensor

    @classmethod
    def from_pairs(cls, positives: Tensor, negatives: Tensor) -> "HeldOutLinks":
        nodes = torch.cat([positives.flatten(), negatives.flatten()]).unique()
        return cls(nodes, *(torch.searchsorted(nodes, x) for x in (positives, negatives)))

    def to(self, device: torch.device) -> "HeldOutLinks":
        return HeldOutLinks(*(tensor.to(device) for tensor in self))


@dataclass(frozen=True, eq=False)
class LinkBatch(Batch):
    # Pairs of indices into `targets`: the positives, and then as many negatives.
    pairs: Tensor = field(kw_only=True)


@dataclass(frozen=True)
class LinkTask:
    """The model's outputs are embeddings, which `decoder` turns into the logits of pairs."""

    train_view: GraphView
    full_view: GraphView
    train: TrainingLinks
    valid: HeldOutLinks
    output_width: int
    metric: str
    preprocessing: "Preprocessing"
    device: torch.device
    target_edges: TargetEdges
    decoder_layers: int
    # Set by `bind_model`.
    decoder: Any = None
    decoder_rng: Rng | None = None

    tunes_threshold = has_nodewise_loss = False

    def to(self, data_device: torch.device, device: torch.device) -> Self:
        train_view = self.train_view.to(data_device)
        if self.full_view is self.train_view:
            full_view, graph = train_view, train_view.graph
        else:
            full_view, graph = self.full_view.to(data_device), self.train.graph.to(data_device)
        return replace(
            self,
            train_view=train_view,
            full_view=full_view,
            train=TrainingLinks(graph, self.train.edges.to(data_device)),
            valid=self.valid.to(data_device),
            device=device,
        )

    def get_protocol(self, method: Method) -> dict[str, Any]:
        return {
            "embedding_width": self.output_width,
            "decoder_layers": self.decoder_layers,
            "target_edges": self.target_edges,
            "negatives": "graph" if get_hook(method, "sample_batch") else "batch",
        }

    def create_warm_up_task(self) -> Self:
        nodes = torch.arange(WARM_UP_NODES, device=self.train.edges.device)
        view = create_ring_view(self.train_view, nodes % len(self.train.nodes))
        train = TrainingLinks.from_graph(view.graph)
        valid = HeldOutLinks(nodes, train.edges.long(), nodes.view(2, -1).T)
        return replace(self, train_view=view, full_view=view, train=train, valid=valid)

    def adapt_to_method(self, prepare_method: Callable[[Task], Method]) -> Self:
        """Separate the target edges if the method's first batch cannot exclude them."""

        def can_exclude(task: LinkTask) -> bool:
            rng = Rng(0, "probe", task.train.graph.device)
            try:
                next(task.draw_batches(prepare_method(task), rng), None)
            except NotExcludableError:
                return False
            return True

        if self.target_edges != "exclude":
            return self
        try:
            is_excludable = can_exclude(self.create_warm_up_task())
        except Exception:  # The settings may not suit a ring. A real fault is raised again here.
            is_excludable = can_exclude(self)
        return self if is_excludable else self.separate_targets()

    def separate_targets(self) -> Self:
        """Return the task under the rule "separate". Every method gets the same positives."""
        graph, edges = self.train
        order = Rng(0, "target edges", graph.device).permutation(len(edges))
        messages = remove_edges(graph, edges[order[: ceil(TARGET_FRACTION * len(edges))]])
        return replace(
            self,
            train_view=GraphView(messages, self.train_view.x),
            train=TrainingLinks.from_graph(remove_edges(graph, list_edges(messages))),
            target_edges="separate",
        )

    def bind_model(self, model: Model, dropout: float, seed: int) -> Self:
        decoder = LinkDecoder(self.output_width, self.decoder_layers, dropout).to(self.device)
        model.add_module("decoder", decoder)
        return replace(self, decoder=decoder, decoder_rng=Rng(seed, "decoder", self.device))

    def draw_batches(self, method: Method, rng: Rng) -> Iterator[Batch]:
        excluder = EdgeExcluder(method) if self.target_edges == "exclude" else None
        fraction = TARGET_FRACTION if excluder else 1
        draw = self._sample_around_edges if get_hook(method, "sample_batch") else self._select_edges
        for batch, nodes, pairs in draw(method, rng, fraction):
            blocks = batch.blocks
            if excluder and isinstance(blocks, list | tuple):  # The loader refuses anything else.
                blocks = excluder.exclude_edges(list(blocks), nodes[pairs[: len(pairs) // 2]])
            loss_weights = torch.full(nodes.shape, 1 / max(len(pairs), 1), device=nodes.device)
            yield LinkBatch(nodes, blocks, loss_weights, pairs=pairs)

    def compute_losses(
        self, outputs: Tensor, targets: Tensor, transfer: Transfer, batch: Any = None
    ) -> Tensor:
        """A node's loss is half the loss of each pair that it is in."""
        pairs = transfer.send(batch.pairs.flatten()).view(-1, 2)
        halves = _compute_pair_losses(*self.decoder(outputs, pairs, self.decoder_rng).chunk(2)) / 2
        return halves.new_zeros(len(targets)).index_add(0, pairs.T.flatten(), halves.repeat(2))

    def sample_validation(self) -> HeldOutLinks:
        """Shared negatives all stay, since a rank depends on their number."""
        nodes, positives, negatives = self.valid
        if len(positives) <= VALIDATION_SAMPLE_SIZE:
            return self.valid
        order = Rng(0, "validation", nodes.device).permutation(len(positives))
        indices = order[:VALIDATION_SAMPLE_SIZE]
        negatives = negatives[indices] if negatives.ndim == 3 else negatives
        return HeldOutLinks.from_pairs(nodes[positives[indices]], nodes[negatives])

    def compute_validation_loss(self, outputs: Tensor, part: HeldOutLinks) -> float:
        positives, negatives = self._decode(outputs, part)
        return float(_compute_pair_losses(positives, negatives.flatten()).mean())

    def fit_logit_offset(self, outputs: Tensor, part: HeldOutLinks) -> None:
        """The metrics rank logits, so no offset changes them."""

    def score(self, outputs: Tensor, part: HeldOutLinks) -> float:
        return compute_link_score(self.metric, *self._decode(outputs, part))

    score_validation = score

    def score_constant(self, part: HeldOutLinks) -> float:
        return self.score_predictor(lambda pairs: torch.zeros(len(pairs)), part)

    def score_predictor(self, predict: Callable[[Tensor], Tensor], part: HeldOutLinks) -> float:
        logits = _map_pairs(lambda pairs: predict(part.nodes[pairs]), part)
        return compute_link_score(self.metric, *logits)

    def _decode(self, outputs: Tensor, part: HeldOutLinks) -> tuple[Tensor, Tensor]:
        embeddings = outputs.to(self.device)
        return _map_pairs(lambda x: self.decoder.score_pairs(embeddings, x.to(self.device)), part)

    def _sample_around_edges(
        self, method: Method, rng: Rng, fraction: float
    ) -> Iterator[tuple[Batch, Tensor, Tensor]]:
        """Draw the pairs from the whole graph, and have the method sample for their nodes."""
        graph, edges = self.train
        # A method with epochs of its own and no batch size is full-batch.
        default_size = len(edges) if get_hook(method, "batches") else DEFAULT_BATCH_SIZE
        size = min(getattr(method, "batch_size", None) or default_size, ceil(fraction * len(edges)))
        for indices in rng.permutation(len(edges)).split(size):
            ids = _add_negatives(edges[indices], graph.num_nodes, rng).flatten()
            nodes, pairs = locate_ids(ids, ids[:0], graph.num_nodes)
            batch = method.sample_batch(nodes.clone(), rng)
            if not are_ids_equal(self._get_targets(batch), nodes):
                raise PluginError("sample_batch() must return a batch for exactly its targets")
            yield batch, nodes, pairs.view(-1, 2)

    def _select_edges(
        self, method: Method, rng: Rng, fraction: float
    ) -> Iterator[tuple[Batch, Tensor, Tensor]]:
        """Draw the pairs among the targets of each of the method's own batches."""
        graph = self.train.graph
        for batch in method.batches(graph.nodes.clone(), rng):
            targets = self._get_targets(batch)
            nodes, _ = locate_ids(targets, targets[:0], graph.num_nodes)
            edges = list_edges(graph.subgraph(nodes))
            edges = edges[rng.permutation(len(edges))[: ceil(fraction * len(edges))]]
            yield batch, nodes if len(edges) else nodes[:0], _add_negatives(edges, len(nodes), rng)

    def _get_targets(self, batch: object) -> Tensor:
        if not isinstance(batch, Batch):
            raise PluginError(f"a method must return Batch objects, not {type(batch).__name__}")
        return validate_ids(batch.targets, self.train.graph.num_nodes, self.train.graph.device)


def _add_negatives(edges: Tensor, num_nodes: int, rng: Rng) -> Tensor:
    """Append for each edge a pair of a random endpoint and a uniformly drawn other node."""
    edges = edges.long()
    src = edges.gather(1, rng.integers(2, len(edges))[:, None]).squeeze(1)
    dst = rng.integers(num_nodes - 1, len(edges))
    return torch.cat([edges, torch.stack([src, dst + (dst >= src)], dim=1)])


def _compute_pair_losses(positives: Tensor, negatives: Tensor) -> Tensor:
    """Return the binary cross-entropy of each logit."""
    return functional.softplus(torch.cat([-positives, negatives]))


def _map_pairs(function: Callable[[Tensor], Tensor], part: HeldOutLinks) -> tuple[Tensor, Tensor]:
    negatives = function(part.negatives.reshape(-1, 2)).reshape(part.negatives.shape[:-1])
    return function(part.positives), negatives
