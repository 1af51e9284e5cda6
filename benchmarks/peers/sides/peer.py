"""A peer's side: its loop, on the same clock as the product's."""

from importlib import import_module
from time import perf_counter
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from benchmarks.peers.sides.exact import compute_exact_logits
from benchmarks.peers.sides.library import Library
from benchmarks.peers.sides.meters import PeakMemoryMeter, compute_partition_quality, time_batches
from benchmarks.peers.sides.model import Model, adam
from benchmarks.peers.sides.request import Request
from benchmarks.peers.sides.runs import RUNS, Run
from benchmarks.peers.sides.steps import STEPS, Workload, load_graph


def measure(request: Request) -> dict[str, Any]:
    module = import_module(f"benchmarks.peers.sides.on_{request.side.removesuffix('-tuned')}")
    library = cast(Library, module)
    torch.set_num_threads(request.threads)
    library.set_threads(request.threads)
    return measure_on(library, request)


def measure_on(library: Library, request: Request) -> dict[str, Any]:
    row = request.row
    torch.manual_seed(0)
    if row.kind == "partition":
        return _partition(library, request)
    if row.kind == "loader":
        train = torch.from_numpy(request.array(f"train_{row.split:d}"))
        draw_epoch = library.neighbour_sampler(load_graph(request), train, row)
        return {"seconds": time_batches(draw_epoch, request.repeats)}
    work = (RUNS if row.kind == "run" else STEPS)["link" if row.task == "link" else row.method](
        library, request
    )
    _warm_up(work)
    if isinstance(work, Run):
        return _runs(work)
    return _steps(work) if row.kind == "step" else _inference(work)


def _warm_up(work: Workload) -> None:
    """The first optimiser imports much of torch, which must count as neither time nor memory."""
    model = work.new_model()
    optimiser = adam(model, work.row)
    model.layers[0](torch.ones(1, work.x.shape[1])).sum().backward()
    optimiser.step()


def _epoch(work: Workload, model: Model, optimiser: torch.optim.Optimizer) -> list[float]:
    losses = []
    for loss in work.losses(model.train()):
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    return losses


def _create_model_and_optimiser(work: Workload) -> tuple[Model, torch.optim.Optimizer]:
    model = work.new_model()
    work.prepare(model)
    return model, adam(model, work.row)


def _steps(work: Workload) -> dict[str, Any]:
    peak, seconds = PeakMemoryMeter(), []
    model, optimiser = _create_model_and_optimiser(work)
    for _ in range(work.row.epochs):
        _epoch(work, model, optimiser)
    for _ in range(work.request.repeats):
        start = perf_counter()
        losses = _epoch(work, model, optimiser)
        seconds.append((perf_counter() - start) / len(losses))
    measurement = {"seconds": seconds, "peak_mib": peak.mib(), "loss": float(np.mean(losses))}
    is_scored = work.request.scored and work.row.has_plain_model
    if is_scored and np.median(seconds) < (work.request.best_peer_seconds or np.inf):
        measurement["score"] = _exact_score(work, model, work.nodes("test", work.row.split + 1))
    return measurement


def _inference(work: Workload) -> dict[str, Any]:
    test, peak = work.nodes("test", work.row.split), PeakMemoryMeter()
    model, optimiser = _create_model_and_optimiser(work)
    loss = float(np.mean(_epoch(work, model, optimiser)))
    start = perf_counter()
    score = _exact_score(work, model, test)
    seconds = [perf_counter() - start]
    return {"seconds": seconds, "peak_mib": peak.mib(), "loss": loss, "score": score}


def _runs(work: Run) -> dict[str, Any]:
    peak, runs = PeakMemoryMeter(), []
    for _ in range(work.request.runs):
        start = perf_counter()
        loss, score = train_and_test(work)
        runs.append((perf_counter() - start, peak.mib(), loss, score))
    seconds, peaks, losses, scores = zip(*runs, strict=True)
    score = float(np.mean(scores))
    return {"seconds": seconds, "peak_mib": peaks[0], "loss": losses[0], "score": score}


def train_and_test(work: Run) -> tuple[float, float]:
    """The last epoch's loss, and the test score."""
    valid, test = (work.nodes(part, work.row.split) for part in ("valid", "test"))

    @torch.no_grad()
    def score_on(nodes: Tensor) -> float:
        return _accuracy(work.logits(model.eval(), nodes), work.labels[nodes])

    model, optimiser = _create_model_and_optimiser(work)
    best, weights = -1.0, {}
    for _ in range(work.row.epochs):
        losses = _epoch(work, model, optimiser)
        if (score := score_on(valid)) > best:
            best, weights = score, {name: x.clone() for name, x in model.state_dict().items()}
    model.load_state_dict(weights)
    return float(np.mean(losses)), score_on(test)


def _partition(library: Library, request: Request) -> dict[str, Any]:
    graph = load_graph(request)
    cut = library.partitioner(graph)
    peak, start = PeakMemoryMeter(), perf_counter()
    part = cut(request.row.parts).numpy()
    measurement = {"seconds": [perf_counter() - start], "peak_mib": peak.mib()}
    return measurement | compute_partition_quality(graph.indptr, graph.indices, part)


def _exact_score(work: Workload, model: Model, nodes: Tensor) -> float:
    logits = compute_exact_logits(work.library, model, work.graph, work.x, nodes, work.precomputed)
    return _accuracy(logits, work.labels[nodes])


def _accuracy(logits: Tensor, labels: Tensor) -> float:
    return 100 * (logits.argmax(dim=1) == labels).float().mean().item()
