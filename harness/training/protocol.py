"""The settings that the harness owns, and that are the same for every method."""

from dataclasses import dataclass
from typing import Literal

from harness.errors import UsageError
from harness.nn.model import Activation, Norm
from harness.plugin.settings import setting
from harness.tasks.link import TargetEdges
from harness.training.sizes import normalise_size

Precision = Literal["float32", "tf32", "bfloat16"]
PlacementName = Literal["auto", "device", "host", "disk"]
RankPartitioner = Literal["metis", "random"]
Scaling = Literal["none", "row-sum", "row-length", "unit", "standard"]

# The options that only one task takes.
TASK_OPTIONS = {
    "node": ("balance_classes", "tune_threshold", "correct_and_smooth"),
    "link": ("embedding_width", "decoder_layers", "target_edges"),
}
# The options that only a run over several ranks takes.
RANK_OPTIONS = ("world_size", "cache_fraction", "rank_partitioner")


@dataclass(frozen=True)
class Protocol:
    """None stands for a default that follows from the graph: see `defaults.resolve`."""

    layers: int = setting(2, "Depth of the model", low=1, below=1000)
    hidden: int | None = setting(None, "Width of the hidden layers", low=1)
    layer: str | None = setting(None, "One layer for every sampler, as NAME:key=value,...")
    norm: Norm = setting("none", "Normalisation after each hidden layer")
    activation: Activation = setting("relu", "Nonlinearity between layers")
    residual: bool = setting(False, "Add a linear map of each aggregating layer's input")
    linear_head: bool = setting(False, "End in a dense classifier after the aggregating layers")
    nodes_per_step: int | None = setting(None, "Calibrate each sampler to this many nodes", low=1)
    edges_per_step: int | None = setting(None, "Calibrate each sampler to this many edges", low=1)
    epochs: int | None = setting(None, "Train for this many epochs, not until convergence", low=1)
    max_steps: int | None = setting(None, "Stop after the epoch that passes this many steps", low=1)
    patience: int | None = setting(None, "Stop after this many validations without a gain", low=1)
    validate_every: int | None = setting(None, "Epochs between validations", low=1)
    checkpoint: Literal["best", "last"] = setting("best", "Which weights are tested")
    stop_on: Literal["score", "loss", "mean-loss"] = setting("score", "What early stopping reads")
    inference: Literal["exact", "sampled"] = setting("exact", "The neighbourhoods that are tested")
    drop_last: bool = setting(False, "Drop an epoch's last batch if it is incomplete")
    correct_and_smooth: bool = setting(False, "Spread training errors and labels after training")
    balance_classes: bool | None = setting(None, "Give rare classes more weight in the loss")
    tune_threshold: bool | None = setting(None, "Fit the decision threshold on validation nodes")
    embedding_width: int | None = setting(None, "Width of the embeddings that score links", low=1)
    decoder_layers: int | None = setting(None, "Layers of the link decoder", low=0, below=1000)
    target_edges: TargetEdges | None = setting(None, "Whether positive edges pass messages")
    lr: float | None = setting(None, "Adam's learning rate", low=0)
    dropout: float | None = setting(None, "Dropout on hidden activations", low=0, below=1)
    input_dropout: float | None = setting(None, "Dropout on the input features", low=0, below=1)
    weight_decay: float | None = setting(None, "L2 penalty, added to the gradient", low=0)
    decay_on: Literal["all", "first"] = setting("all", "The layers that weight decay applies to")
    bias: bool = setting(True, "Whether layers that have a bias learn it")
    precision: Precision = setting("float32", "The arithmetic of dense products")
    scaling: Scaling | None = setting(None, "How the features are scaled")
    placement: PlacementName = setting("auto", "Where a run keeps its features and history")
    memory_limit: str | None = setting(None, "Most device memory, or on the CPU host memory")
    world_size: int = setting(1, "Processes that share one training", low=1, below=2**15)
    cache_fraction: float | None = setting(None, "Share of all rows that a rank caches", low=0)
    rank_partitioner: RankPartitioner | None = setting(None, "How nodes are assigned to ranks")

    def __post_init__(self) -> None:
        if self.cache_fraction is not None and self.cache_fraction > 1:
            raise UsageError(f"cache_fraction={self.cache_fraction} is impossible; the most is 1")
        if self.nodes_per_step and self.edges_per_step:
            raise UsageError("give nodes_per_step or edges_per_step, not both")
        if self.memory_limit is not None:
            object.__setattr__(self, "memory_limit", normalise_size(self.memory_limit))
