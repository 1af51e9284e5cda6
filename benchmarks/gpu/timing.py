"""Training times on synthetic graphs: GraphSAGE's epochs, and each family beside its baseline."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from statistics import mean, median, stdev
from time import perf_counter
from typing import Any, NamedTuple

import torch

from benchmarks.gpu import baselines
from benchmarks.tables import print_table
from harness.data import load_dataset
from harness.nn.binding import configure_method
from harness.plugin.method import Method
from harness.plugin.registry import Registry
from harness.tasks.metrics import compute_score
from harness.tasks.node import NodeTask
from harness.training.defaults import ResolvedProtocol, resolve_protocol
from harness.training.devices import CPU, configure_device, get_device
from harness.training.evaluation import Evaluator
from harness.training.protocol import Protocol
from harness.training.task import create_task
from harness.training.trainer import Trainer

PRODUCTS, REDDIT = "synthetic-products", "synthetic-reddit"
SEEDS = range(3)
WIDTH = 256


class Case(NamedTuple):
    dataset: str
    method: str
    layers: int
    epochs: int
    inductive: bool = False
    placement: str = "device"


class Timing(NamedTuple):
    prepare_s: float
    train_s: float
    valid_score: float  # after the last epoch
    peak_mib: float


_SAGE = Case(PRODUCTS, "graphsage:fanouts=10/10/10,batch_size=1024", 3, 3)
EPOCH_CASES = [
    _SAGE,
    Case(REDDIT, "graphsage:fanouts=25/10,batch_size=1024", 2, 3, inductive=True),
    _SAGE._replace(placement="host"),
]
_WALKS = "graphsaint:budget=3000,normalisation=none"
FAMILIES: dict[str, tuple[Case, type[baselines.Baseline]]] = {
    "full batch": (Case(PRODUCTS, "gcn", 3, 10), baselines.FullBatch),
    "neighbour": (_SAGE._replace(method=f"{_SAGE.method},replace=true"), baselines.Neighbour),
    "layer": (Case(REDDIT, "fastgcn-is:samples=1600", 2, 10), baselines.LayerWise),
    "history": (Case(REDDIT, "vrgcn", 2, 10), baselines.Historical),
    "subgraph": (Case(PRODUCTS, _WALKS, 3, 4), baselines.Subgraph),
    "precomputed": (Case(REDDIT, "sgc", 2, 50), baselines.Precomputed),
}


@cache
def load_host_task(name: str, inductive: bool) -> NodeTask:
    data = load_dataset(name)
    assert data.public is not None
    return create_task(data, data.public, inductive, data.metric, Protocol())[0]


def prepare_case(case: Case, device: torch.device) -> tuple[NodeTask, Method, ResolvedProtocol]:
    configure_device(device, "float32")
    data = device if case.placement == "device" else CPU
    task = load_host_task(case.dataset, case.inductive).to(data, device)
    protocol = Protocol(layers=case.layers, hidden=WIDTH, epochs=case.epochs)
    method = configure_method(Registry().select([case.method])[0], protocol)
    return task, method, resolve_protocol(protocol, method, task)


def time_harness(task: NodeTask, method: Method, recipe: ResolvedProtocol, seed: int) -> Timing:
    """By the wall clock, as the baselines are, so the harness's bookkeeping counts too."""
    start = _start_measurement(task)
    trainer = Trainer(task, configure_method(method, recipe), recipe, seed)
    prepared = _read_clock(task)
    trainer.enable_cuda_graphs()
    for _ in range(recipe.epochs or 1):
        trainer.train_epoch()
    trained, peak = _read_clock(task), _get_peak_mib(task)
    return Timing(prepared - start, trained - prepared, Evaluator(trainer).score(task.valid), peak)


def time_baseline(
    kind: Any, task: NodeTask, method: Method, recipe: ResolvedProtocol, seed: int
) -> Timing:
    torch.manual_seed(seed)
    start = _start_measurement(task)
    baseline = kind(task, recipe, method)
    prepared = _read_clock(task)
    for _ in range(recipe.epochs or 1):
        baseline.train_epoch()
    trained, peak = _read_clock(task), _get_peak_mib(task)
    with torch.no_grad():
        valid = compute_score(
            task.metric, baseline.compute_exact_logits()[task.valid.nodes], task.valid.labels
        )
    return Timing(prepared - start, trained - prepared, valid, peak)


def measure_epochs(device: torch.device) -> Iterator[dict[str, str]]:
    for case in EPOCH_CASES:
        task, method, recipe = prepare_case(case, device)
        time_harness(task, method, replace(recipe, epochs=1), 0)
        runs = [time_harness(task, method, recipe, seed) for seed in SEEDS]
        epochs = [run.train_s / case.epochs for run in runs]
        yield {
            "Graph": case.dataset,
            "Method": f"`{case.method}`",
            "Placement": case.placement,
            "Epoch (s)": f"{median(epochs):.2f} ({min(epochs):.2f} to {max(epochs):.2f})",
            "Device MiB": f"{max(run.peak_mib for run in runs):,.0f}",
            "Score": _format_scores(runs),
        }


def measure_families(device: torch.device) -> Iterator[dict[str, str]]:
    for family, (case, kind) in FAMILIES.items():
        task, method, recipe = prepare_case(case, device)
        time_harness(task, method, replace(recipe, epochs=1), 0)
        time_baseline(kind, task, method, replace(recipe, epochs=1), 0)
        harness_runs, baseline_runs = [], []
        for seed in SEEDS:  # interleaved, so that a drift in machine speed affects both
            harness_runs.append(time_harness(task, method, recipe, seed))
            baseline_runs.append(time_baseline(kind, task, method, recipe, seed))
        ratio = _get_median_total(baseline_runs) / _get_median_total(harness_runs)
        yield {
            "Family": family,
            "Graph": case.dataset,
            "Method": f"`{case.method}`",
            "Layers": str(case.layers),
            "Epochs": str(case.epochs),
            "Harness (s)": _format_seconds(harness_runs),
            "Baseline (s)": _format_seconds(baseline_runs),
            "Ratio": f"{ratio:.2f}",
            "Score": _format_scores(harness_runs),
            "Baseline's score": _format_scores(baseline_runs),
        }


def _get_median_total(runs: list[Timing]) -> float:
    return median(run.prepare_s + run.train_s for run in runs)


def _format_seconds(runs: list[Timing]) -> str:
    return f"{median(r.prepare_s for r in runs):.2f} + {median(r.train_s for r in runs):.2f}"


def _format_scores(runs: list[Timing]) -> str:
    scores = [run.valid_score for run in runs]
    return f"{mean(scores):.1f} ± {stdev(scores):.1f}"


def _start_measurement(task: NodeTask) -> float:
    torch.get_device_module(task.device).reset_peak_memory_stats()
    return _read_clock(task)


def _read_clock(task: NodeTask) -> float:
    torch.get_device_module(task.device).synchronize()
    return perf_counter()


def _get_peak_mib(task: NodeTask) -> float:
    return torch.get_device_module(task.device).max_memory_allocated() / 2**20


if __name__ == "__main__":
    print_table(measure_epochs(get_device("cuda")))
    print_table(measure_families(get_device("cuda")))
