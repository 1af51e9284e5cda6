"""The least that a step could take: its dense products alone, or the memory that it must read."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from timeit import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

import harness
from benchmarks.peers.rows import Row
from benchmarks.peers.sides.request import Request
from harness.kernels import backend


class RequiredWork(NamedTuple):
    """What one step cannot do without."""

    # For each layer from the input, the rows that some target needs.
    rows: list[int]
    # The distinct feature rows that it reads.
    inputs: int
    # Entries of the graph that it must look at, and rows of history that it reads.
    entries: int = 0
    history: int = 0


def measure(request: Request) -> dict[str, Any]:
    backend(torch.device("cpu")).set_threads(request.threads)
    rates = _rates(1024 if request.quick else 2**15)
    dataset, row = harness.load_dataset(request.directory), request.row
    graph = harness.Graph(torch.from_numpy(dataset.indptr), torch.from_numpy(dataset.indices))
    need = count_required_work(row, graph, torch.from_numpy(request.array(f"train_{row.split:d}")))
    features = dataset.features.shape[1]
    flops = dense_flops(row, need.rows, features, dataset.num_classes)
    size = 4 * (need.inputs * features + need.entries + need.history * row.hidden)
    dense, memory = flops / max(rates["products"].values()), size / rates["bandwidth"]
    bound = "dense products" if dense >= memory else "memory"
    return {"seconds": [max(dense, memory)], "bound": bound, "flops": flops, "bytes": size} | rates


def dense_flops(row: Row, rows: list[int], features: int, classes: int) -> int:
    """The forward product and both gradients of each weight. The features need no gradient."""
    shapes = pairwise([features, *[row.hidden] * (row.layers - 1), classes])
    weights = 2 if row.method == "graphsage" else 1
    return sum(
        2 * count * in_width * out_width * weights * (3 if index else 2)
        for index, (count, (in_width, out_width)) in enumerate(zip(rows, shapes, strict=True))
    )


def count_required_work(row: Row, graph: harness.Graph, train: Tensor) -> RequiredWork:
    """Counted on one drawn batch."""
    rng, operator = harness.Rng(0), harness.Operator.symmetric(graph)
    targets = rng.minibatches(train, row.batch_size)[0]
    if row.method == "clustergcn":
        nodes = graph.num_nodes * row.q // row.parts
        entries = graph.num_entries * row.q // row.parts
        return RequiredWork([nodes, len(train) * row.q // row.parts], nodes, entries)
    if row.method in ("fastgcn-is", "vrgcn"):
        whole = operator.rows(targets).columns
        if row.method == "vrgcn":
            nodes = len(operator.sample(targets, row.neighbours, rng).columns.unique())
            return RequiredWork([nodes, len(targets)], nodes, len(whole), len(whole.unique()))
        drawn = rng.choice(harness.Distribution(operator.column_norms()), row.samples).unique()
        nodes = int(torch.isin(drawn, whole).sum())
        return RequiredWork(
            [nodes, len(targets)], nodes, min(len(whole), int(graph.degrees[drawn].sum()))
        )
    fields, operator = [targets if row.fanouts else train], harness.Operator.mean(graph)
    for hop in range(row.layers):
        rows = fields[0]
        block = operator.sample(rows, row.fanouts[hop], rng) if row.fanouts else operator.rows(rows)
        fields.insert(0, torch.cat([rows, block.columns]).unique())
    return RequiredWork([len(field) for field in fields[1:]], len(fields[0]))


@torch.no_grad()
def _rates(rows: int) -> dict[str, Any]:
    """The best float32 FLOP/s of each matrix product, and bytes a second read from memory."""

    def fastest(call: Callable[[], object]) -> float:
        return min(repeat(call, number=1, repeat=8))

    products: dict[str, float] = {}
    for count, width in ((rows // 8, 256), (rows // 4, 256), (rows // 8, 1024)):
        x, linear = torch.rand(count, width), harness.Linear(width, width, bias=False)
        # torch hands a channels-last 1x1 convolution to oneDNN.
        image = x.view(1, count, 1, width).permute(0, 3, 1, 2)
        calls = {
            "the product's kernel": partial(linear, x),
            "torch.mm": partial(torch.mm, x, linear.weight, out=torch.empty_like(x)),
            "oneDNN": partial(torch.conv2d, image, linear.weight[:, :, None, None]),
        }
        for name, call in calls.items():
            products[name] = max(products.get(name, 0), 2 * count * width**2 / fastest(call))
    beyond_cache = torch.ones(rows * 4096)
    return {"products": products, "bandwidth": beyond_cache.nbytes / fastest(beyond_cache.sum)}
