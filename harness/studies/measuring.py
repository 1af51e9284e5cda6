"""What a study measures beside its records: gradients, batches' labels, and predictions."""

import hashlib
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import numpy as np
import torch
from rich.console import Console
from rich.progress import track
from scipy.stats import entropy

from harness.audit import gradients, measuring, moments, reference
from harness.audit.config import MethodConfig, iterate_epoch
from harness.data import Dataset, Split, make_split, open_stored
from harness.data.derived import induce_subgraph
from harness.data.store import write_stored
from harness.errors import UsageError
from harness.nn.binding import get_layer_classes
from harness.plugin.rng import Rng
from harness.prediction import predict
from harness.records import Record
from harness.studies.storage import MEASUREMENTS_FILE, read_json, write_json
from harness.sweep.job import RunSpec, execute
from harness.tasks.metrics import compute_score
from harness.tasks.node import NodeTask
from harness.training.saved_model import SUFFIX
from harness.training.task import create_task

# A study's intervals come from its seeds, so each seed needs few draws.
_GRADIENT_DRAWS, _TRAINING_STEPS = 48, 20
_GRADIENT_QUANTITIES = "gradient_bias", "gradient_variance", "sampling_variance", "logit_variance"


def measure_missing_quantities(
    directory: Path, requests: Sequence[tuple[RunSpec, Record, str]], progress: bool
) -> None:
    """Measures each quantity of a run that the directory lacks, in this process and on the CPU."""
    modules = gradients, measuring, moments, reference, sys.modules[__name__]
    source = "".join(map(inspect.getsource, modules))
    digest = hashlib.sha256(source.encode()).hexdigest()[:16]
    stored = read_json(directory / MEASUREMENTS_FILE)
    runs = stored["runs"] if stored.get("source") == digest else {}
    console = Console(stderr=True)
    hidden = not (progress and console.is_terminal)
    for spec, record, quantity in track(
        requests, "measuring", console=console, transient=True, disable=hidden
    ):
        if quantity not in (values := runs.setdefault(record.identity.key, {})):
            with torch.random.fork_rng(devices=[]):  # leaves the caller's random numbers alone
                measured = _MEASURES[quantity](spec)
            values |= {name: float(f"{value:.6g}") for name, value in measured.items()}
            write_json(directory / MEASUREMENTS_FILE, {"source": digest, "runs": runs})


def measure_gradient_errors(spec: RunSpec) -> dict[str, float]:
    task = _load_task(spec)
    config = _create_config(spec)
    if spec.protocol.nodes_per_step or spec.protocol.edges_per_step:
        config = config.calibrate(task)
    errors = measuring.measure_errors(
        config, task, _GRADIENT_DRAWS, _TRAINING_STEPS, include_initial=False
    )
    return {name: errors[name] for name in _GRADIENT_QUANTITIES}


def measure_label_entropy(spec: RunSpec) -> dict[str, float]:
    """The mean, over the first epoch's batches, of the entropy of their targets' classes."""
    task = _load_task(spec)
    if task.train.labels.ndim > 1:
        raise UsageError(f"{spec.identity.dataset} has several labels a node, so no label_entropy")
    labels = torch.zeros_like(task.train_view.graph.nodes).index_put_(
        (task.train.nodes,), task.train.labels
    )
    batches = iterate_epoch(
        _create_config(spec).create_trainer(task).method, Rng(spec.identity.seed, "batches")
    )
    counts = [labels[batch.targets].bincount() for batch in batches if len(batch.targets)]
    return {"label_entropy": fmean(entropy(count.numpy(), base=2) for count in counts)}


def measure_predicted_score(spec: RunSpec) -> dict[str, float]:
    """Trains with the test nodes deleted, then scores `predict` on the whole, unlabelled graph."""
    dataset, split = _load_data(spec)
    kept = np.setdiff1d(np.arange(dataset.num_nodes), split.test)
    train, valid = (np.searchsorted(kept, ids) for ids in (split.train, split.valid))
    reduced = replace(
        induce_subgraph(dataset, kept), public=Split(train, valid, valid), more_public=()
    )
    on_cpu = replace(spec.identity.hardware, device="cpu", threads=torch.get_num_threads())
    identity = replace(spec.identity, split="public", hardware=on_cpu, data_digest=reduced.digest)
    with TemporaryDirectory() as temporary_directory:
        write_stored(reduced, graph_directory := Path(temporary_directory, "graph"))
        reduced_spec = replace(
            spec, identity=identity, data_directory=graph_directory, method_digest=spec.code.digest
        )
        record, model = execute(reduced_spec, lambda fraction: None)
        if model is None:
            raise UsageError(f"{identity.method} fails without its test nodes: {record.message}")
        (file := Path(temporary_directory, f"model{SUFFIX}")).write_bytes(model)
        unlabelled = replace(dataset, labels=np.full_like(dataset.labels, -1), public=None)
        probabilities = predict(file, unlabelled, "probabilities", method=type(spec.method))
    logits = torch.tensor(probabilities.drop(columns="id").to_numpy()[split.test]).logit(1e-12)
    labels = torch.tensor(dataset.labels[split.test])
    return {"predicted_score": compute_score(identity.metric, logits, labels)}


_MEASURES: dict[str, Callable[[RunSpec], dict[str, float]]] = {
    **dict.fromkeys(_GRADIENT_QUANTITIES, measure_gradient_errors),
    "label_entropy": measure_label_entropy,
    "predicted_score": measure_predicted_score,
}


def _create_config(spec: RunSpec) -> MethodConfig:
    return MethodConfig(
        spec.method, spec.protocol, spec.identity.seed, layer_classes=get_layer_classes(spec.method)
    )


def _load_data(spec: RunSpec) -> tuple[Dataset, Split]:
    dataset = open_stored(spec.data_directory)
    return dataset, make_split(dataset, spec.identity.split, spec.identity.seed)


def _load_task(spec: RunSpec) -> NodeTask:
    run = spec.identity
    return create_task(*_load_data(spec), run.inductive, run.metric, spec.protocol)[0]
