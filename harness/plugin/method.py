"""The contract that every method implements."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from torch import Tensor, nn

from harness.data.device_transfer import Transfer
from harness.data.feature_store import FeatureStore
from harness.data.graph import Graph, Ids, validate_ids
from harness.errors import PluginError
from harness.kernels import Rows
from harness.plugin.block import Batch, Block, validate_block
from harness.plugin.copies import CopiesBlock, join_subgraphs
from harness.plugin.features import Features
from harness.plugin.hop import Hop
from harness.plugin.layer import Layer
from harness.plugin.operator import Operator
from harness.plugin.rng import Rng

if TYPE_CHECKING:
    from harness.nn.binding import Binding

Claim = Literal["exact", "unbiased", "biased"]

TASKS = ("node", "link")
DEFAULT_BATCH_SIZE = 512
# The members that no setting may shadow. This list never grows: the harness reads any other hook
# through `get_hook`, so a plugin may already use its name for something else.
RESERVED_NAMES = frozenset(
    "name roles paper_layer audit_settings num_layers imposed_layer seed graph exact train hops "  # noqa: SIM905
    "claim batches check optimiser operator precomputed inputs network prepare observe layer "
    "operator_on rng expand labelled".split()
)


class Method:
    """A way to make batches. Subclasses are dataclasses, and their fields are their settings.

    A method defines its `claim`, and `sample_batch`, `batches` or `predict_targets`. The other
    hooks have defaults.
    """

    # Set by `register`.
    name: ClassVar[str]
    roles: ClassVar[tuple[str, ...]] = ()
    _tasks: ClassVar[tuple[str, ...]] = TASKS

    # The registered layer that its paper uses, as --layer would give it.
    paper_layer: ClassVar[str] = "gcn"
    # The setting that --nodes-per-step and --edges-per-step scale. Work is monotonic in it.
    size_setting: ClassVar[str | None] = None
    # Whether calibration may give a float to a size setting that is declared as int.
    accepts_fractional_size: ClassVar[bool] = False
    # Whether it is always evaluated on batches from `sample_batch`, as with --inference sampled.
    evaluates_on_samples: ClassVar[bool] = False
    # Further settings to audit it under, each as keyword arguments.
    audit_settings: ClassVar[Sequence[Mapping[str, Any]]] = ()

    # Set by the harness before any hook is called. `imposed_layer` is the name given to --layer.
    num_layers: int
    imposed_layer: str | None
    _binding: "Binding"
    # Set by the harness before `prepare`: the training graph, the operator on it, the training
    # nodes, and the number of blocks that a batch must have.
    seed: int
    graph: Graph
    exact: Operator
    train: Tensor
    hops: int

    @property
    def claim(self) -> Claim:
        """What one block is for the operator, given that the row is in the batch."""
        raise NotImplementedError

    def sample_batch(self, targets: Tensor, rng: Rng) -> Batch:
        """Return one batch for exactly these targets."""
        raise NotImplementedError

    def batches(self, targets: Tensor, rng: Rng) -> Iterator[Batch]:
        """Yield one epoch over the training nodes `targets`."""
        for nodes in rng.minibatches(targets, get_batch_size(self)):
            yield self.sample_batch(nodes, rng)

    def predict_targets(self, targets: Tensor, train: Any) -> Tensor:
        """In place of batches, for a method that trains no network: return the targets' logits.

        Pairs of shape (n, 2) get one logit each, and nodes a row each. `train` has the task's
        training data: `edges` for links, and `nodes`, `labels` and `num_classes` for nodes.
        """
        raise NotImplementedError

    def check(self) -> None:
        """Raise ValueError if the settings contradict each other or `self.num_layers`."""

    def optimiser(self, shared: Mapping[str, float]) -> Mapping[str, float]:
        """Return overrides for the `shared` lr, weight_decay, dropout or input_dropout.

        By default they are the layer's, so that all samplers train one model in one way. A method
        that defines `network` has a model of its own, and by default none.
        """
        return {} if get_hook(self, "network") else self.get_layer_defaults(shared)

    def operator(self, graph: Graph) -> Operator:
        """Return the matrix that the blocks estimate, and that exact inference uses."""
        return self._binding.layer.layer_class.create_operator(graph)

    @property
    def precomputed(self) -> int:
        """How many leading aggregations the inputs already contain."""
        return 0

    def inputs(self, graph: Graph, x: Features) -> Features:
        """Return the model's input features."""
        for _ in range(self.precomputed):
            propagated = x.propagate(self.operator_on(graph))
            x = x.concat(propagated) if self.layer == "sage" else propagated
        return x

    def network(self, widths: Sequence[int]) -> list[Layer]:
        """Return the layers, from the input's width to the output's."""
        return self._binding.create_layers(widths, self.precomputed)

    def create_sampler(self, width: int) -> nn.Module:
        """Return a module for sampling, to be trained with the model. `width` is the inputs'."""
        raise NotImplementedError

    def prepare(self, graph: Graph) -> None:
        """Do one-off work on the training graph, and fill in settings that depend on it."""

    def compute_penalty(self, h: Tensor, hop: Hop) -> Tensor:
        """Return a term of the loss, from the last aggregating layer's detached input and hop."""
        raise NotImplementedError

    def observe(self, batch: Batch, losses: Tensor, outputs: list[tuple[Tensor, Tensor]]) -> None:
        """For adaptive samplers: each target's loss, and each layer's nodes and their outputs."""

    # The rest are helpers, and are not overridden.

    @property
    def layer(self) -> str:
        """The name of the layer in force."""
        return self._binding.layer.layer_class.name

    def can_precompute(self) -> bool:
        """Return whether the model allows its first aggregation to be computed before training."""
        return self._binding.can_precompute

    def get_layer_defaults(self, shared: Mapping[str, float]) -> Mapping[str, float]:
        """Return the overrides for `shared` that the layer in force asks for."""
        layer = self._binding.layer
        return layer.layer_class.adjust_defaults(shared, layer.settings)

    def operator_on(self, graph: Graph) -> Operator:
        """Return `operator(graph)`, computed once per graph."""
        operators = self._binding.operators
        if graph not in operators:
            operator = self.operator(graph)
            if not isinstance(operator, Operator) or operator.num_nodes != graph.num_nodes:
                raise PluginError("operator() must return an Operator over the graph's nodes")
            operators[graph] = operator.to(graph.device)
        return operators[graph]

    def rng(self, purpose: str) -> Rng:
        """Return a stream for one-off work, which depends only on the run's seed and `purpose`."""
        return Rng(self.seed, f"method/{purpose}", self.graph.device)

    def expand(self, targets: Ids, draw: Callable[[Tensor, int], Block]) -> Batch:
        """Build a batch outward from `targets`. `draw(rows, hop)` returns the block for `rows`."""
        targets = validate_ids(targets, self.graph.num_nodes, self.graph.device)
        rows = targets.clone()
        blocks: list[Block] = []
        for hop in range(self.hops):
            if blocks:
                rows, _ = blocks[-1].relabel(self._binding.rows_lead_sources[hop - 1])
            blocks.append(validate_block(draw(rows, hop), self.graph))
        return Batch(targets, blocks)

    def copy_subgraphs(self, nodes: Ids, subgraph_ids: Ids) -> Block:
        """Return the operator on disjoint induced subgraphs, as the block for every hop.

        Subgraph `subgraph_ids[i]` has a copy of `nodes[i]`. A target is scored on its first copy.
        """
        graph = self.graph
        nodes = validate_ids(nodes, graph.num_nodes, graph.device)
        subgraph_ids = validate_ids(subgraph_ids, 2**31, graph.device)
        if nodes.shape != subgraph_ids.shape:
            raise PluginError(
                f"{len(nodes)} nodes need as many subgraph_ids, not {len(subgraph_ids)}"
            )
        operator = self.operator_on(join_subgraphs(graph, nodes, subgraph_ids))
        return CopiesBlock(nodes, operator.rows().weights, graph.num_nodes)

    def read_inputs(self, nodes: Ids) -> Rows:
        """Return the model's inputs for `nodes`. They may be sparse, which `Linear` accepts."""
        ids = validate_ids(nodes, self.graph.num_nodes, self.graph.device)
        return FeatureStore(self._binding.inputs.matrix, Transfer()).read(ids)

    def labelled(self, nodes: Ids) -> Tensor:
        """Return the training nodes among `nodes`."""
        ids = validate_ids(nodes, self.graph.num_nodes, self.graph.device)
        return ids[self._binding.train_mask[ids]]


def get_batch_size(method: Method) -> int:
    return getattr(method, "batch_size", None) or DEFAULT_BATCH_SIZE


def get_tasks(method: Method | type[Method]) -> tuple[str, ...]:
    return method._tasks


def trains_network(method: Method | type[Method]) -> bool:
    return bool(get_hook(method, "batches") or get_hook(method, "sample_batch"))


def get_hook(method: Method | type[Method], name: str) -> Callable[..., Any] | None:
    """Return the method's override of a hook, unbound, or None if it has none."""
    hook = getattr(method if isinstance(method, type) else type(method), name)
    return hook if callable(hook) and hook is not getattr(Method, name) else None
