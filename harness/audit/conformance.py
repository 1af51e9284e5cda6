"""The rules of the contract that hold whatever the claim. Each check raises if it is broken."""

from typing import Any

import torch

from harness.audit.config import MethodConfig, iterate_epoch
from harness.audit.gradients import compute_loss, create_exact_batch
from harness.audit.graphs import GraphCase
from harness.errors import PluginError
from harness.kernels import Csr
from harness.plugin.layer import Layer
from harness.plugin.rng import Rng
from harness.training.evaluation import Evaluator
from harness.training.experiment import compute_checksum
from harness.training.inference import ExactInference
from harness.training.predictor import prepare_predictor
from harness.training.trainer import Trainer

# A sampler of subgraphs reaches each node only now and then.
COVERAGE_EPOCHS = 1000


def check_training(config: MethodConfig, case: GraphCase) -> None:
    """Valid batches, finite training and inference, and nothing changed that was given."""
    task = case.create_task().to(config.device, config.device)
    checksum = compute_checksum(task.train_view)
    trainer = config.create_trainer(task, norm=case.norm, hidden=8)
    operator = trainer.method.exact.to_scipy()
    _validate_epoch(trainer, Rng(config.seed, "audit/conformance", config.device))
    trainer.train_epoch()
    Evaluator(trainer).score(task.valid)
    if not all(weights.isfinite().all() for weights in trainer.model.parameters()):
        raise PluginError("a training step must leave the weights finite")
    if compute_checksum(task.train_view) != checksum:
        raise PluginError("a method must not change the graph or the features that it is given")
    if (trainer.method.exact.to_scipy() != operator).nnz:
        raise PluginError("a method must not change its operator once it is prepared")


def check_predictor(config: MethodConfig, case: GraphCase) -> None:
    """For a method without a network: valid logits that repeat, and an unchanged graph."""
    task = case.create_task().to(config.device, config.device)
    graph, checksum = task.full_view.graph, compute_checksum(task.full_view)
    first, second = (
        prepare_predictor(
            config.configure_method(), graph, task.get_training_labels(), config.seed
        )(graph.nodes.clone())
        for _ in range(2)
    )
    if not _is_equal_up_to_rounding(first, second):
        raise PluginError("the same seed must give the same logits; draw from `self.rng(purpose)`")
    if compute_checksum(task.full_view) != checksum:
        raise PluginError("a method must not change the graph or the features that it is given")


@torch.no_grad()
def check_inference(config: MethodConfig, case: GraphCase) -> None:
    """On whole neighbourhoods and without dropout, training and inference give equal logits."""
    trainer = config.create_trainer(case.create_task(), hidden=8)
    model, method = trainer.model, trainer.method
    with torch.enable_grad():
        trainer.train_epoch()  # Moves the biases away from zero.
    # Dropout and batch normalisation are meant to differ, and are not Layers.
    for module in model.modules():
        module.training = isinstance(module, Layer) or module is model
    targets = method.train[:5]
    first, second = (
        compute_loss(trainer, trainer.loader.load_step(create_exact_batch(method, targets)))[0]
        for _ in range(2)
    )
    if not _is_equal_up_to_rounding(first, second):
        return  # The layer applies a functional dropout, so it has no single output.
    inference = ExactInference(model, method.exact, trainer.features, method.graph.nodes)
    expected = inference.compute_logits()[targets]
    if (errors := (first - expected).abs().amax(1)).max() > 1e-3 * expected.abs().max():
        raise PluginError(
            "a layer must give the same output in training and in inference, but on whole "
            f"neighbourhoods the logits of node {int(targets[errors.argmax()])} differ"
        )


def check_coverage(config: MethodConfig, case: GraphCase) -> None:
    method = config.create_trainer(case.create_task()).method
    missed, rng = set(method.train.tolist()), Rng(config.seed, "audit/coverage", config.device)
    for _ in range(COVERAGE_EPOCHS):
        for batch in iterate_epoch(method, rng):
            missed -= set(torch.as_tensor(batch.targets).tolist())
        if not missed:
            return
    raise PluginError(
        f"every training node must be a target, but node {min(missed)} was none "
        f"in {COVERAGE_EPOCHS:,} epochs"
    )


def check_seeding(config: MethodConfig, case: GraphCase) -> None:
    def draw_tensors() -> list[torch.Tensor]:
        trainer = config.create_trainer(case.create_task())
        rng = Rng(config.seed, "audit/seeding", config.device)
        drawn = [part for _ in range(4) for part in _validate_epoch(trainer, rng)]
        return [torch.as_tensor(part).cpu() for part in (*drawn, *_get_prepared_tensors(trainer))]

    first, second = draw_tensors(), draw_tensors()
    if len(first) != len(second) or not all(map(_is_equal_up_to_rounding, first, second)):
        raise PluginError(
            "the same seed must give the same operator, inputs and batches; "
            "draw from `rng`, `rng.numpy()` or `self.rng(purpose)`"
        )


def _is_equal_up_to_rounding(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Indices must be equal. Floats may differ as sums do whose terms are added in any order."""
    if first.shape != second.shape or not first.is_floating_point() or not first.numel():
        return torch.equal(first, second)
    scale = float(first.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(first, second, rtol=1e-4, atol=1e-5 * scale, equal_nan=True)


def _get_prepared_tensors(trainer: Trainer) -> list[Any]:
    return [trainer.inputs.to_numpy(), *_get_csr_tensors(trainer.method.exact.rows().weights)]


def _validate_epoch(trainer: Trainer, rng: Rng) -> list[torch.Tensor]:
    """Checks each batch of an epoch, and returns all that they hold."""
    parts = []
    for batch in iterate_epoch(trainer.method, rng):
        step = trainer.loader.load_step(batch)
        tensors = [
            step.targets,
            *([] if step.loss_weights is None else [step.loss_weights]),
        ]
        for block in batch.blocks:
            tensors += [
                block.rows,
                *_get_csr_tensors(block.weights),
                *_get_csr_tensors(block.stale),
            ]
        if not all(part.isfinite().all() for part in tensors):
            raise PluginError("the weights of a block and of the loss must be finite")
        parts += [part.clone() for part in tensors]
    return parts


def _get_csr_tensors(matrix: object) -> list[torch.Tensor]:
    return [matrix.indptr, matrix.indices, matrix.values] if isinstance(matrix, Csr) else []
