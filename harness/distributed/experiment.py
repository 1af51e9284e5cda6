"""One rank's measured run, and the result of all ranks together."""

from dataclasses import replace
from functools import partial
from typing import Any

from harness.distributed.group import RankGroup
from harness.distributed.trainer import RankTrainer
from harness.plugin.method import Method
from harness.tasks.task import Task
from harness.training.defaults import ResolvedProtocol
from harness.training.experiment import Measurement, measure_run
from harness.training.loop import ProgressCallback

_PEAK_FIELDS = "peak_host_mib", "train_host_mib", "peak_device_mib", "train_device_mib"


def measure_rank(
    task: Task,
    test: Any,
    method: Method,
    recipe: ResolvedProtocol,
    seed: int,
    report_progress: ProgressCallback,
    group: RankGroup,
) -> Measurement:
    """As `measure_run`. Times are this rank's, and memory is that of the largest rank."""
    create_trainer = partial(RankTrainer, group=group)
    measured = measure_run(task, test, method, recipe, seed, report_progress, create_trainer)
    trainer, result = measured.trainer, measured.result
    assert isinstance(trainer, RankTrainer)
    peaks = {name: value for name in _PEAK_FIELDS if (value := getattr(result, name)) is not None}
    maxima = peaks | {"resident_feature_fraction": trainer.local_features.resident_fraction}
    values = group.gather_values(trainer.loader.count_received_bytes(), *maxima.values())
    result = replace(
        result,
        communication_mib_per_step=float(values[:, 0].sum()) / 2**20 / result.steps,
        gradient_mib=sum(x.nbytes for x in trainer.model.parameters() if x.requires_grad) / 2**20,
        **dict(zip(maxima, values[:, 1:].amax(0).tolist(), strict=True)),
    )
    protocol = measured.protocol | {
        "rank_sampling": "own" if trainer.samples_own_targets else "whole",
        "placement": "disk" if trainer.local_features.is_on_disk else "host",
    }
    return replace(measured, result=result, protocol=protocol)
