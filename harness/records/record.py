"""The schema of a run's record."""

import hashlib
import json
import math
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, Literal

# "n/a" marks an invalid pair of method and layer. It is not a failure.
type Status = Literal["ok", "diverged", "OOM", "timeout", "failed", "n/a"]

# A run has converged once its validation score is within this many points of its best.
CONVERGENCE_TOLERANCE = 1.0


def get_timestamp() -> str:
    """The present, in the form of `Record.current_since`."""
    return datetime.now(UTC).isoformat(timespec="microseconds")


@dataclass(frozen=True)
class Hardware:
    device: str
    processor: str
    threads: int
    memory_gib: int
    system: str
    # Whether other runs had the machine at the same time.
    shared: bool = False

    def __str__(self) -> str:
        threads = f"{self.threads} thread{'s' * (self.threads != 1)}"
        traits = f"{self.device}, {threads}, {self.memory_gib} GiB, {self.system}"
        return f"{self.processor} ({traits}{', shared with other runs' * self.shared})"


@dataclass(frozen=True)
class Identity:
    """Everything that decides a run's result. Two runs with one identity are the same run."""

    dataset: str
    split: str
    inductive: bool
    metric: str
    method: str
    # Only what the user set to other than its default. The rest follows from source and data.
    settings: dict[str, Any]
    protocol: dict[str, Any]
    seed: int
    hardware: Hardware
    # Content digests. A run with new ones supersedes the run that had the old.
    data_digest: str
    source_digest: str
    task: str = "node"

    @cached_property
    def key(self) -> str:
        """Names the files of the run's record and model, so it must not change between formats."""
        hardware = asdict(self.hardware)
        if not self.hardware.shared:  # Format 1 had no such field.
            del hardware["shared"]
        values = vars(self) | {"hardware": hardware, "task": self.task}
        if self.task == "node":  # Formats 1 and 2 had no such field.
            del values["task"]
        text = json.dumps(values, sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    @property
    def section(self) -> tuple[str, str, bool, str, str, Hardware]:
        """What runs must share to be compared in one table."""
        return self.dataset, self.split, self.inductive, self.metric, self.task, self.hardware


@dataclass(frozen=True)
class Curve:
    """One entry per validation, which may fall inside an epoch.

    `epoch` is the 1-based epoch in progress. `seconds` is preparation plus training so far,
    without evaluation.
    """

    epoch: list[int] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    loss: list[float] = field(default_factory=list)
    valid_score: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Result:
    """The measurements of a finished run. Scores are in percent."""

    valid_score: float
    test_score: float
    best_epoch: int
    epochs: int
    steps: int
    prepare_s: float
    sample_s: float
    compute_s: float
    eval_s: float
    peak_host_mib: float
    peak_device_mib: float | None
    memory_meter: str
    nodes_per_step: float
    edges_per_step: float
    empty_row_share: float
    curve: Curve
    # The part of `eval_s` that the final test took. Format 1 did not time it apart.
    test_s: float | None = None
    # The remaining fields are None in formats 1 and 2.
    # The peaks of preparation and training. `peak_*` also cover evaluation.
    train_host_mib: float | None = None
    train_device_mib: float | None = None
    # Whether early stopping, and not a limit, ended the run.
    converged: bool | None = None
    # Whether other processes delayed the run.
    cpu_contention: bool | None = None
    # The scores of the best constant predictor, fitted on the training labels.
    constant_valid_score: float | None = None
    constant_test_score: float | None = None
    # The rows that a training step reads from disk. None unless the placement is "disk".
    read_mib_per_step: float | None = None
    # The feature and history rows that all ranks exchange in a step. None for one process.
    communication_mib_per_step: float | None = None
    # The size of the gradients that the ranks sum in each step.
    gradient_mib: float | None = None
    # The largest fraction of the feature rows that one rank holds, its cache included.
    resident_feature_fraction: float | None = None

    @property
    def time_to_convergence_s(self) -> float | None:
        """The time of the first validation within CONVERGENCE_TOLERANCE of the curve's best."""
        points = zip(self.curve.seconds, self.curve.valid_score, strict=True)
        scored = [(seconds, score) for seconds, score in points if not math.isnan(score)]
        level = max((score for _, score in scored), default=0) - CONVERGENCE_TOLERANCE
        return next((seconds for seconds, score in scored if score >= level), None)

    @property
    def train_s(self) -> float:
        return self.sample_s + self.compute_s

    @property
    def total_s(self) -> float:
        return self.prepare_s + self.train_s + self.eval_s


@dataclass(frozen=True)
class Record:
    identity: Identity
    status: Status
    # ISO 8601 in UTC, to the microsecond. Of two versions of a run, the later one counts.
    current_since: str
    synthetic: bool
    # "default", "baseline", and "reference" for the exact baseline that sets the target score.
    roles: list[str]
    claim: str
    # The layer's name, with its non-default settings, such as "gat:heads=4".
    layer: str
    # All settings in force, defaults included. A run that did not finish may lack some.
    settings: dict[str, Any]
    protocol: dict[str, Any]
    versions: dict[str, str]
    result: Result | None = None
    message: str = ""
    # The search that chose its settings, such as "20 trials". Empty if there was none.
    tuning: str = ""
    # See versions.py. These and the digest are None in formats 1 and 2.
    results_version: int | None = None
    measurement_version: int | None = None
    # A digest of the harness's source. It is provenance only, and not part of the key.
    harness_digest: str | None = None
