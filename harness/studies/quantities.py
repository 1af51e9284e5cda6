"""The numbers of a run that a study can compare and draw."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from harness.records import Result


@dataclass(frozen=True)
class Quantity:
    heading: str
    # None where no record holds it, so that it is measured apart.
    read: Callable[[Result], float] | None
    # Costs are compared as ratios, and the rest as differences.
    is_cost: bool = False
    # In percent, and shown to one decimal.
    is_percent: bool = False


def _get_final_loss(result: Result) -> float:
    """Over the last tenth of the curve, since one epoch's loss is noisy."""
    losses = result.curve.loss
    return fmean(losses[len(losses) * 9 // 10 :])


def _get_peak_memory(result: Result) -> float:
    return result.peak_host_mib if result.peak_device_mib is None else result.peak_device_mib


QUANTITIES = {
    "test_score": Quantity("Test score", lambda r: r.test_score, is_percent=True),
    "valid_score": Quantity("Validation score", lambda r: r.valid_score, is_percent=True),
    "loss": Quantity("Training loss", _get_final_loss),
    "empty_rows": Quantity("Empty rows (%)", lambda r: 100 * r.empty_row_share, is_percent=True),
    "batch_ms": Quantity("Time a batch (ms)", lambda r: 1000 * r.train_s / r.steps, True),
    "epoch_s": Quantity("Time an epoch (s)", lambda r: r.train_s / r.epochs, True),
    "training_s": Quantity("Training time (s)", lambda r: r.prepare_s + r.train_s, True),
    "memory_mib": Quantity("Peak memory (MiB)", _get_peak_memory, True),
    "nodes_per_step": Quantity("Nodes a step", lambda r: r.nodes_per_step, True),
    "edges_per_step": Quantity("Entries a step", lambda r: r.edges_per_step, True),
    "gradient_bias": Quantity("Gradient bias", None),
    "gradient_variance": Quantity("Gradient variance", None),
    "sampling_variance": Quantity("Sampling variance", None, True),
    "logit_variance": Quantity("Logit variance", None, True),
    "label_entropy": Quantity("Label entropy (bits)", None),
    "predicted_score": Quantity("Score on new nodes", None, is_percent=True),
}
CURVES = ("valid_score", "loss")
