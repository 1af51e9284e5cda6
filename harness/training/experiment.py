"""One measured run, from the loaded data set to its result."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from harness.errors import PluginError, UnsupportedError
from harness.kernels import Csr
from harness.nn.binding import configure_method
from harness.plugin.method import Claim, Method, trains_network
from harness.plugin.settings import get_settings
from harness.records import Result
from harness.tasks.task import GraphView, Task
from harness.training.calibration import calibrate_method
from harness.training.defaults import ResolvedProtocol
from harness.training.devices import configure_device
from harness.training.fitting import fit_method
from harness.training.loop import ProgressCallback
from harness.training.memory import RunMeter, limit_host_memory, measure_memory
from harness.training.replay import NUM_EAGER_STEPS
from harness.training.sampled_inference import uses_sampled_inference
from harness.training.step import Work
from harness.training.trainer import Trainer

_WARM_UP_STEPS = NUM_EAGER_STEPS + 2


@dataclass(frozen=True)
class Measurement:
    result: Result
    layer: str
    claim: Claim
    settings: dict[str, Any]
    weights: dict[str, Tensor]
    # The options in force that the task decided for this method.
    protocol: dict[str, Any]
    # None if the method trains no network.
    trainer: Trainer | None


def measure_run(
    task: Task,
    test: Any,
    method: Method,
    recipe: ResolvedProtocol,
    seed: int,
    report_progress: ProgressCallback,
    create_trainer: Callable[[Task, Method, ResolvedProtocol, int], Trainer] = Trainer,
) -> Measurement:
    """Call it in a fresh process: an earlier run's heap would hide this one's peak."""
    configure_device(task.device, recipe.precision)
    host_limit = recipe.memory_limit if task.device.type == "cpu" else None
    if trains_network(method):
        task = task.adapt_to_method(
            lambda probed: Trainer(probed, configure_method(method, recipe), recipe, seed).method
        )
        method = calibrate_method(task, method, recipe, seed)
    _warm_up(task, method, recipe)
    # This also touches each mapped page of the data, so that none counts as the run's memory.
    checksum = compute_checksum(task.train_view, task.full_view)
    with measure_memory(task.device) as meter, limit_host_memory(host_limit):
        fresh = configure_method(method, recipe)
        fitted = fit_method(task, fresh, recipe, seed, meter, report_progress, create_trainer)
        validation_s = fitted.clock.seconds["evaluate"]
        test_score = fitted.score(test)
        fitted.clock.charge("evaluate")
        peaks = _read_peaks(meter)
    _verify_checksum(task, checksum)
    seconds, trainer = fitted.clock.seconds, fitted.trainer
    work, epochs, steps = (
        (trainer.work, trainer.epochs, trainer.steps) if trainer else (Work(), 0, 0)
    )
    result = Result(
        valid_score=fitted.valid_score,
        test_score=test_score,
        constant_valid_score=task.score_constant(task.valid),
        constant_test_score=task.score_constant(test),
        best_epoch=fitted.curve.epoch[fitted.selected_index],
        epochs=epochs,
        steps=steps,
        converged=fitted.converged,
        prepare_s=seconds["prepare"],
        sample_s=seconds["sample"],
        compute_s=seconds["compute"],
        eval_s=seconds["evaluate"],
        test_s=seconds["evaluate"] - validation_s,
        **peaks,
        nodes_per_step=work.nodes / max(steps, 1),
        edges_per_step=work.edges / max(steps, 1),
        empty_row_share=work.empty_rows / max(work.block_rows, 1),
        read_mib_per_step=trainer.reads.get_mib_per_step(max(steps, 1)) if trainer else None,
        curve=fitted.curve,
    )
    layer, protocol = trainer.model.layer_name if trainer else "none", task.get_protocol(method)
    if uses_sampled_inference(method, recipe.inference):
        protocol["inference"] = "sampled"
    settings = get_settings(fitted.method)
    return Measurement(result, layer, fitted.claim, settings, fitted.weights, protocol, trainer)


def _read_peaks(meter: RunMeter) -> dict[str, Any]:
    host_peaks, *device_peaks = (tracker.get_peaks_mib() for tracker in meter.trackers)
    return {
        "peak_host_mib": host_peaks[0],
        "train_host_mib": host_peaks[1],
        "peak_device_mib": device_peaks[0][0] if device_peaks else None,
        "train_device_mib": device_peaks[0][1] if device_peaks else None,
        "memory_meter": meter.trackers[0].gauge.name,
    }


def _verify_checksum(task: Task, checksum: int) -> None:
    if compute_checksum(task.train_view, task.full_view) != checksum:
        raise PluginError("a method must not change the graph or the features that it is given")


def compute_checksum(*views: GraphView) -> int:
    tensors: list[Tensor] = []
    for graph, x in {id(view): view for view in views}.values():
        rows = x.matrix
        tensors += [graph.indptr, graph.indices, graph.nodes, graph.degrees]
        if isinstance(rows, Csr):
            tensors += [rows.indptr, rows.indices, rows.values]
        elif isinstance(rows, Tensor):  # Features on disk give a method only copies of their rows.
            tensors.append(rows)
    checksum = 0
    for tensor in tensors:
        checksum = zlib.crc32(tensor.cpu().numpy().ravel().data, checksum)
    return checksum


class _WarmUpComplete(Exception):
    pass


def _warm_up(task: Task, method: Method, recipe: ResolvedProtocol) -> None:
    """Run a few steps, so that imports, compilation and first calls stay off the clock.

    On the CPU a small ring is enough. A GPU needs the real task, because torch selects and loads
    its kernels by the size of their inputs.
    """
    if task.device.type == "cpu" or not trains_network(method):
        try:
            ring, ring_recipe = task.create_warm_up_task(), replace(recipe, epochs=2)
            fit_method(ring, configure_method(method, recipe), ring_recipe, seed=0)
            return
        except UnsupportedError:
            raise
        except Exception:  # The settings may not suit a ring. A real fault is raised again later.
            if not trains_network(method):
                return
    trainer = Trainer(task, configure_method(method, recipe), recipe, seed=0)
    trainer.enable_cuda_graphs()

    def stop_when_complete() -> None:
        if trainer.steps >= _WARM_UP_STEPS:
            raise _WarmUpComplete

    try:
        for _ in range(_WARM_UP_STEPS):
            trainer.train_epoch(stop_when_complete)
    except _WarmUpComplete:
        trainer.synchronise()
