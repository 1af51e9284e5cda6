import numpy as np
import pytest
import torch
from torch.testing import assert_close

from harness import UnsupportedError
from tests.graphs import dense
from tests.trainers import NOISY, create_dataset, create_trainer, infer_logits, train_epoch

RNG = np.random.default_rng(0)
EDGES = [
    (u, v) for u in range(60) for v in range(u) if RNG.random() < (0.8 if u % 3 == v % 3 else 0.03)
]
SPARSE_X = RNG.random((60, 31)) * (RNG.random((60, 31)) < 0.06)


def test_the_shared_sums_give_the_operator_with_fewer_additions():
    method = create_trainer("hag:capacity=2", create_dataset(EDGES, 60)).method
    nodes = method.graph.nodes
    assert_close(method.sums.multiply(torch.eye(60), nodes, nodes, False), dense(method.exact))
    assert 60 < method.sums.num_sums <= 180
    assert method.sums.num_reads < 0.7 * int(method.exact.lengths.sum())


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (None, {}),
        (SPARSE_X, {"layers": 3, "norm": "batch", "inductive": True}),
        (None, {"linear_head": True, "layer": "sage", "residual": True}),
        (None, {"layer": "gcnii"}),
    ],
)
def test_training_equals_that_of_gcn(x, options, monkeypatch):
    dataset = create_dataset(EDGES, 60, x=x)
    hag, gcn = (create_trainer(name, dataset, **options, **NOISY) for name in ("hag", "gcn"))
    calls, multiply = [], hag.method.sums.multiply
    monkeypatch.setattr(hag.method.sums, "multiply", lambda *x: calls.append(x) or multiply(*x))
    for _ in range(5):
        assert train_epoch(hag) == pytest.approx(train_epoch(gcn), rel=1e-4)
    assert len(calls) >= 15
    if "norm" not in options:  # Under batch norm a bias has only rounding errors as its gradient.
        assert_close(*(infer_logits(x, torch.arange(60)) for x in (hag, gcn)), atol=1e-4, rtol=0)


def test_attention_is_refused():
    with pytest.raises(UnsupportedError, match="sum"):
        create_trainer("hag", layer="gat")
