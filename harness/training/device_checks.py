"""The self-test's checks: every kernel and a short training run, compared with the CPU's."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from harness.data.synthetic import SYNTHETIC
from harness.kernels import Csr, backend, compute_indptr
from harness.kernels.attention import attend
from harness.kernels.normalisation import apply_norm_relu_dropout
from harness.nn.binding import configure_method
from harness.plugin.block import Batch
from harness.plugin.method import Method
from harness.plugin.rng import Rng
from harness.training.defaults import resolve_protocol
from harness.training.devices import CPU, configure_device, get_device
from harness.training.loop import fit_model
from harness.training.protocol import Protocol
from harness.training.task import create_task
from harness.training.trainer import Trainer

# Enough steps to record a CUDA graph and replay it.
NUM_STEPS = 6


@dataclass
class NeighbourSampler(Method):
    name = "self-test"
    claim = "unbiased"

    def batches(self, targets: Tensor, rng: Rng) -> Iterator[Batch]:
        for nodes in rng.minibatches(targets, len(targets) // NUM_STEPS):
            yield self.expand(nodes, lambda rows, hop: self.exact.sample(rows, 2, rng))


def check_kernels(device: torch.device) -> None:
    for (name, actual), (_, expected) in zip(
        _call_kernels(device), _call_kernels(CPU), strict=True
    ):
        _assert_close(name, actual, expected, tolerance=1e-4)


def check_training(device: torch.device) -> None:
    _assert_close("training", _train_model(device), _train_model(CPU), tolerance=1e-3)


def _call_kernels(device: torch.device) -> Iterator[tuple[str, Any]]:
    kernels, generator, key = backend(device), torch.Generator().manual_seed(0), 2**62 + 1

    def draw_normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    # Empty, short and long rows, in more than one tile.
    lengths = torch.tensor([0, 1, 70, *[3, 0, 5] * 6])
    num_nodes, nnz = len(lengths), int(lengths.sum())
    indices = torch.randint(num_nodes, (nnz,), generator=generator, dtype=torch.int32)
    matrix = Csr(
        compute_indptr(lengths).to(device), indices.to(device), draw_normal(nnz), num_nodes
    )
    ids = torch.randperm(num_nodes, generator=generator).to(device)
    yield "draw_uniform", kernels.draw_uniform(ids, key)
    for with_replacement in (False, True):
        yield "sample_entries", kernels.sample_entries(matrix, ids, 4, with_replacement, key)
    yield "restrict_columns", kernels.restrict_columns(matrix, ids, ids[:9])
    yield "draw_walks", kernels.draw_walks(matrix, ids, 3, 0.2, key)
    yield "relabel_columns", kernels.relabel_columns(matrix, ids[:3])
    yield "transpose", kernels.transpose(matrix)
    yield "drop_entries", kernels.drop_entries(matrix, ids, 0.5, key)
    for width in (7, 72):  # scalar and vectorised variants
        x = draw_normal(num_nodes, width)
        yield "aggregate", kernels.aggregate(matrix, x, draw_normal(width))
        yield "aggregate_maximum", kernels.aggregate_maximum(matrix, x)
        output, signs = kernels.apply_relu_dropout(x, ids, 0.5, key, False)
        yield "apply_relu_dropout", output
        yield "mask_gradient", kernels.mask_gradient(x, signs, 2.0, False)
        values = draw_normal(num_nodes, 2, width).requires_grad_()
        scores = draw_normal(2, num_nodes, 2).requires_grad_()
        output = attend(matrix, values, scores[0], scores[1])
        gradients = torch.autograd.grad(output, (values, scores), draw_normal(*output.shape))
        yield "attend", (output.detach(), *gradients)
        for norm in (nn.LayerNorm(width, device=device), nn.BatchNorm1d(width, device=device)):
            output = apply_norm_relu_dropout(norm, x.requires_grad_(), ids, 0.5, key, False)
            gradients = torch.autograd.grad(output, (x, *norm.parameters()), draw_normal(*x.shape))
            yield "normalise", (output.detach(), *gradients)


def _train_model(device: torch.device) -> Tensor:
    """Return the validation logits after NUM_STEPS steps on a small synthetic graph."""
    recipe = replace(SYNTHETIC["demo"], nodes=60, edges=200, train=24, valid=12, features=8)
    dataset = recipe.generate("self-test")
    assert dataset.public is not None
    configure_device(device, "float32")
    protocol = Protocol(hidden=8, epochs=1, lr=0.01, dropout=0.3, checkpoint="last")
    task = create_task(dataset, dataset.public, False, dataset.metric, protocol)[0].to(
        device, device
    )
    method = configure_method(NeighbourSampler(), protocol)
    trainer = Trainer(task, method, resolve_protocol(protocol, method, task), seed=0)
    return (
        fit_model(trainer).validator.evaluator.create_inference(task.valid.nodes).compute_logits()
    )


def _assert_close(name: str, actual: Any, expected: Any, tolerance: float) -> None:
    for left, right in zip(_list_tensors(actual), _list_tensors(expected), strict=True):
        if left.shape != right.shape or not torch.allclose(left.cpu(), right, 0, tolerance):
            raise ArithmeticError(f"the result of {name} differs from the CPU's")


def _list_tensors(result: Any) -> list[Tensor]:
    if isinstance(result, tuple):
        return [tensor for part in result for tensor in _list_tensors(part)]
    return [result.indptr, result.indices, result.values] if isinstance(result, Csr) else [result]


if __name__ == "__main__":
    check_kernels(get_device("cuda"))
    check_training(get_device("cuda"))
