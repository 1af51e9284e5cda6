"""`create_loader`, against the steps of a run, and the code of docs/your-own-code.md."""

import re
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch_geometric.nn import GATConv

from harness import Method, UnsupportedError, UsageError, create_loader, predict, register
from harness.kernels import Csr
from harness.loading import _convert_on_device, _convert_on_host
from harness.plugin.rng import Rng
from harness.training.trainer import Trainer
from tests.commands import ROOT
from tests.prediction.models import train
from tests.trainers import arrange_run, create_trainer, small

DATASET = small()
EXAMPLES = re.findall(
    r"(?s)```python\n(.*?)```", (ROOT / "docs/your-own-code.md").read_text("utf-8")
)


def record_steps(method, inductive, seed, layers, monkeypatch):
    """The steps of two epochs of real training."""
    task, _, method, recipe = arrange_run(method, DATASET, inductive, layers=layers)
    trainer, steps = Trainer(task, method, recipe, seed), []
    load_step = trainer.loader.load_step
    monkeypatch.setattr(
        trainer.loader, "load_step", lambda batch: steps.append(load_step(batch)) or steps[-1]
    )
    for _ in range(2):
        trainer.train_epoch()
    return trainer, [step for step in steps if len(step.targets)]


def to_dense(block):
    matrix = torch.zeros(block.num_nodes, block.num_nodes)
    matrix[block.rows] = torch.tensor(block.weights.to_scipy().toarray())
    return matrix


@pytest.mark.parametrize("inductive", [False, True])
@pytest.mark.parametrize(
    "spec",
    [
        *("gcn", "graphsage:replace=true", "graphsage-rwr", "labor", "ladies", "fastgcn-is"),
        *("fastgcn-uniform:precompute=false", "vrgcn:estimator=ns", "clustergcn", "graphsaint"),
    ],
)
def test_the_batches_are_those_of_a_run(spec, inductive, monkeypatch):
    method = arrange_run(spec, layers=3)[2]
    trainer, steps = record_steps(method, inductive, 3, 3, monkeypatch)
    loader = create_loader(method, DATASET, num_layers=3, seed=3, inductive=inductive)
    ids = torch.tensor(DATASET.public.train) if inductive else torch.arange(DATASET.num_nodes)
    x, exact = torch.rand(DATASET.num_nodes, 4), to_dense(trainer.method.exact.rows())
    for batch, step in zip([*loader, *loader], steps, strict=True):
        assert torch.equal(batch.output_nodes, ids[step.targets])
        assert torch.equal(batch.output_nodes, batch.input_nodes[: len(step.targets)])
        uniform = torch.full_like(batch.loss_weights, 1 / len(step.targets))
        weights = uniform if step.loss_weights is None else step.loss_weights
        assert torch.allclose(batch.loss_weights, weights)
        h, expected = x[batch.input_nodes], x[ids]
        matrices = [*map(to_dense, step.batch.blocks), *[exact] * trainer.method.precomputed]
        for adjacency, matrix in zip(batch.adjacencies, matrices[::-1], strict=True):
            parts = adjacency.crow_indices(), adjacency.col_indices(), adjacency.values()
            torch.sparse_csr_tensor(*parts, adjacency.shape, check_invariants=True)
            h, expected = torch.sparse.mm(adjacency, h), matrix @ expected
        assert len(matrices) == 3
        torch.testing.assert_close(h, expected[step.targets])


def test_another_seed_gives_other_batches_and_the_global_generator_is_untouched():
    state = torch.get_rng_state()
    first, second = (next(iter(create_loader("labor", DATASET, seed=seed))) for seed in (0, 1))
    assert not torch.equal(first.output_nodes, second.output_nodes)
    assert torch.equal(state, torch.get_rng_state())


def test_modifying_a_batch_does_not_change_the_next_epoch():
    loader = create_loader("gcn", DATASET)
    (batch,) = loader
    expected = batch.input_nodes.clone(), batch.adjacencies[0].to_dense()
    for tensor in (batch.input_nodes, batch.output_nodes, batch.adjacencies[0].values()):
        tensor.zero_()
    (batch,) = loader
    torch.testing.assert_close((batch.input_nodes, batch.adjacencies[0].to_dense()), expected)


@pytest.mark.parametrize("length", [0, 5, 64, 65, 200])
@pytest.mark.parametrize("has_duplicate", [False, True])
def test_the_host_conversion_sorts_and_merges_rows_of_any_length(length, has_duplicate):
    columns = torch.randperm(300)[: length + 3].int()
    columns[1] = columns[0] if has_duplicate else columns[1]
    matrix = Csr(torch.tensor([0, 3, 3, length + 3]), columns, torch.rand(length + 3), 300)
    converted = _convert_on_host(matrix)
    parts = converted.crow_indices(), converted.col_indices(), converted.values()
    checked = torch.sparse_csr_tensor(*parts, matrix.shape, check_invariants=True)
    assert torch.equal(checked.to_dense(), matrix.to_dense())


def test_both_conversions_give_the_same_tensor():
    block = create_trainer("gcn").method.exact.sample(torch.arange(40), 4, Rng(0), replace=True)
    weights = block.relabel(rows_first=True)[1]
    torch.testing.assert_close(_convert_on_device(weights), _convert_on_host(weights))


@pytest.mark.parametrize("spec", ["vrgcn", "gas"])
def test_a_method_with_history_is_refused_at_once(spec):
    with pytest.raises(UnsupportedError, match="history"):
        create_loader(spec, DATASET)


@pytest.mark.parametrize(
    "options", [{"num_layers": 0}, {"seed": -1}, {"device": "tpu"}, {"layer": "absent"}]
)
def test_a_bad_argument_is_a_usage_error(options):
    with pytest.raises(UsageError):
        create_loader("labor", DATASET, **options)


def test_a_method_with_its_own_inputs_serves_them_as_features():
    plain, propagated = (create_loader(spec, DATASET) for spec in ("gcn", "sgc:k=2"))
    ((exact,), (batch,)) = plain, propagated
    first, second = exact.adjacencies
    expected = second @ (first @ plain.features[exact.input_nodes])
    assert batch.adjacencies == []
    torch.testing.assert_close(propagated.features[exact.output_nodes], expected)


def test_a_budget_calibrates_the_loader():
    loader = create_loader("labor", "demo", nodes_per_step=1500)
    counts = [len(batch.input_nodes) for _ in range(10) for batch in loader]
    assert np.mean(counts) == pytest.approx(1500, rel=0.03)
    assert loader.settings["fanout"] != 10


def test_an_adaptive_method_must_be_given_its_observations():
    observed = []

    @register("adaptive")
    @dataclass
    class Adaptive(Method):
        claim = "exact"

        def sample_batch(self, targets, rng):
            return self.expand(targets, lambda rows, hop: self.exact.rows(rows))

        def observe(self, batch, losses, outputs):
            observed.append((batch.targets, outputs[-1][0]))

    loader = create_loader(Adaptive, DATASET)
    for batch in loader:
        loader.observe(batch.loss_weights, [torch.ones(len(a), 2) for a in batch.adjacencies])
    assert torch.equal(*observed.pop())
    with pytest.raises(UsageError, match=r"loader\.observe"):
        list(loader)


def test_pygs_attention_layer_takes_the_matrices():
    loader = create_loader("graphsage", DATASET, num_layers=1)
    (batch,) = loader
    h, (adjacency,) = loader.features[batch.input_nodes], batch.adjacencies
    output = GATConv(5, 3, add_self_loops=False)((h, h[: len(adjacency)]), adjacency)
    assert output.shape == (len(batch.output_nodes), 3)


@pytest.mark.parametrize("code", EXAMPLES[:2], ids=["torch", "pyg"])
def test_the_manuals_training_loops_learn(code):
    torch.manual_seed(0)
    namespace = {}
    exec(code, namespace)
    h, y, batch = (namespace[name] for name in ("h", "y", "batch"))
    assert (h.argmax(1) == y[batch.output_nodes]).float().mean() > 0.6
    assert len(code.splitlines()) < 30


def test_the_manuals_model_predicts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    train(tmp_path / "runs/gcn.safetensors", "demo")
    namespace = {}
    exec(EXAMPLES[2], namespace)
    assert namespace["classes"] == list(predict("runs", "demo")["class"])
