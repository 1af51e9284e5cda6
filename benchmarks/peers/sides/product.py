"""The product's side, through its public calls."""

import os
import pickle
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import numpy as np
import torch

import harness
from benchmarks.peers.graphs import get_membership
from benchmarks.peers.rows import FEW_BATCHES, GROWTH, GROWTH_METHODS, Split
from benchmarks.peers.sides.meters import PeakMemoryMeter, compute_partition_quality, time_batches
from benchmarks.peers.sides.request import Request, get_derived_path
from harness.data.link_split import LinkSplit
from harness.kernels import backend
from harness.nn.binding import configure_method
from harness.prediction.registry import create_registry
from harness.records import Curve, Result, Store
from harness.sweep.fork_server import ForkServer
from harness.training.defaults import resolve_protocol
from harness.training.protocol import Protocol
from harness.training.task import create_link_task
from harness.training.trainer import Trainer


def measure(request: Request) -> dict[str, Any]:
    if request.name.startswith(GROWTH):
        return _growth(request)
    row = request.row
    if row.kind == "partition":
        return _partition(request)
    if row.kind == "loader":
        backend(torch.device("cpu")).set_threads(request.threads)
        loader = harness.create_loader(
            row.method_spec, request.directory, num_layers=row.layers, seed=int(row.split)
        )
        return {"seconds": time_batches(lambda: loader, request.repeats)}
    if row.task == "link":  # In the environment that a run has.
        call = pickle.dumps(partial(_time_link_steps, request))
        reply = ForkServer(request.threads).call(call, None, lambda fraction: None)
        if not isinstance(reply, bytes):
            raise RuntimeError(reply.message)
        return pickle.loads(reply)
    if row.kind == "step":
        epochs = row.epochs + request.repeats
        (result,) = _run(request, [row.split], epochs=epochs)
        measurement = _common(result) | {"seconds": get_step_seconds(result.curve, row.epochs)}
        if (
            request.scored and row.has_plain_model
        ):  # apart, since the test would be the peak of memory
            measurement["score"] = _run(request, [row.split + 1], epochs=epochs)[0].test_score
        return measurement
    results = _run(request, range(row.split, row.split + request.runs))
    seconds = [r.test_s if row.kind == "inference" else r.total_s for r in results]
    score = float(np.mean([result.test_score for result in results]))
    return _common(results[0]) | {"seconds": seconds, "score": score}


def get_step_seconds(curve: Curve, untimed: int) -> list[float]:
    """The training time a step, in each epoch after the first `untimed`."""
    if curve.epoch != list(range(1, len(curve.epoch) + 1)) or len(curve.epoch) <= untimed:
        raise RuntimeError(f"timing needs a validation after every epoch, not after {curve.epoch}")
    return (np.diff(curve.seconds) / np.diff(curve.steps))[untimed - 1 :].tolist()


def _common(result: Result) -> dict[str, Any]:
    phases = ("prepare_s", "sample_s", "compute_s", "eval_s", "steps")
    details = {name: getattr(result, name) for name in phases}
    return {"peak_mib": result.peak_host_mib, "loss": result.curve.loss[-1]} | details


def _run(request: Request, seeds: Iterable[int], **changes: Any) -> list[Result]:
    protocol, method = _get_protocol(request) | changes, request.row.method_spec
    if request.name == "clustergcn":  # Partitioning has a row of its own.
        method = method.replace("clustergcn", "stored-parts")
        protocol["plugins"] = Path(__file__).with_name("stored_parts.py")
        os.environ["PARTS_FILE"] = str(get_derived_path(request.directory, "parts"))
    return _results(request, [method], seeds, **protocol)


def _get_protocol(request: Request) -> dict[str, Any]:
    precision = "bfloat16" if request.side == "product-bfloat16" else "float32"
    return request.row.protocol | {"precision": precision, "residual": request.row.norm != "none"}


def _time_link_steps(request: Request, _: object) -> dict[str, Any]:
    """A link epoch has every edge, so this stops one after a few groups of FEW_BATCHES steps."""
    backend(torch.device("cpu")).set_threads(request.threads)
    row, dataset = request.row, harness.load_dataset(request.directory)
    protocol, registry = Protocol(**_get_protocol(request)), create_registry((), None)
    method = configure_method(registry.select([row.method_spec])[0], protocol, registry.layers)
    # One pair is held out, so the graph is the peers'.
    split = LinkSplit(*[np.array([[0, 1]])] * 4)
    task = create_link_task(dataset, split, "mrr", protocol)[0]
    peak, marks = PeakMemoryMeter(), list[float]()
    trainer = Trainer(task, method, resolve_protocol(protocol, method, task), seed=0)

    def mark_step() -> None:
        if trainer.steps % FEW_BATCHES == 0:
            marks.append(trainer.clock.get_training_seconds())
        if len(marks) == row.epochs + request.repeats:
            raise StopIteration

    with suppress(StopIteration):
        trainer.train_epoch(mark_step)
    seconds = np.diff(marks)[row.epochs - 1 :] / FEW_BATCHES
    return {"seconds": seconds.tolist(), "peak_mib": peak.mib()}


def _results(
    request: Request, methods: list[str], seeds: Iterable[int], **protocol: Any
) -> list[Result]:
    protocol["scaling"] = "none"
    with TemporaryDirectory() as out:
        harness.run(
            request.directory,
            methods,
            seeds=list(map(int, seeds)),
            device="cpu",
            threads=request.threads,
            out=out,
            progress=False,
            **protocol,
        )
        records = Store(out).load()  # which hold the curves
    if failed := next((record for record in records if record.result is None), None):
        raise RuntimeError(f"{failed.identity.method} {failed.status}: {failed.message}")
    names = [method.partition(":")[0] for method in methods]
    records.sort(key=lambda record: (names.index(record.identity.method), record.identity.seed))
    return [record.result for record in records if record.result]


def _growth(request: Request) -> dict[str, Any]:
    parts = len(request.array("labels")) // 160
    methods = [method.format(parts=parts) for method in GROWTH_METHODS.values()]
    epochs = 1 + request.repeats
    results = _results(
        request, methods, [Split.ALL_BATCHES], layers=2, hidden=128, epochs=epochs, validate_every=1
    )
    families = {
        family: {"seconds": get_step_seconds(result.curve, 1), "entries": result.edges_per_step}
        for family, result in zip(GROWTH_METHODS, results, strict=True)
    }
    return {"nodes": len(request.array("labels")), "families": families}


def _partition(request: Request) -> dict[str, Any]:
    def graph_of(indptr: np.ndarray, indices: np.ndarray) -> harness.Graph:
        return harness.Graph(torch.from_numpy(indptr), torch.from_numpy(indices))

    backend(torch.device("cpu")).set_threads(request.threads)
    demo = harness.load_dataset("demo")
    harness.partition(graph_of(demo.indptr, demo.indices), 10, harness.Rng(0))  # loads the kernels
    indptr, indices = request.array("indptr"), request.array("indices")
    graph = graph_of(indptr, indices)
    peak, start = PeakMemoryMeter(), perf_counter()
    clusters = harness.partition(graph, request.row.parts, harness.Rng(0))
    measurement = {"seconds": [perf_counter() - start], "peak_mib": peak.mib()}
    return measurement | compute_partition_quality(indptr, indices, get_membership(clusters))
