"""SGC, SIGN, and the first layer that FastGCN and VR-GCN precompute."""

import pytest
import torch
from torch_geometric.nn import SGConv

from tests.graphs import assert_close, assert_same_function, dense, row_mean, symmetric
from tests.trainers import (
    compute_step_logits,
    create_trainer,
    draw_batches,
    infer_logits,
    perturb_weights,
    small,
)

either_storage = pytest.mark.parametrize("sparse", [False, True])


def parts_of(trainer):
    graph, x = trainer.task.train_view
    return dense(graph), torch.tensor(x.to_numpy()), torch.tensor(trainer.inputs.to_numpy())


@either_storage
@pytest.mark.parametrize("k", [0, 1, 3])
def test_sgc_matches_sgconv(sparse, k):
    trainer = perturb_weights(
        create_trainer(f"sgc:k={k},normalisation=symmetric", small(sparse), layer="sage")
    )
    (a, x, _), (layer,), batch = parts_of(trainer), trainer.model.layers, draw_batches(trainer)[0]
    weights = {"lin.weight": layer.linear.weight.T, "lin.bias": layer.linear.bias}
    expected = torch.func.functional_call(SGConv(x.shape[1], 3, k), weights, (x, a.nonzero().T))
    assert_same_function(
        compute_step_logits(trainer, batch), expected[batch.targets], layer.parameters()
    )


def test_sgc_can_normalise_by_row():
    a, x, inputs = parts_of(create_trainer("sgc:k=2,normalisation=row"))
    assert_close(inputs, row_mean(a + torch.eye(40)).matrix_power(2) @ x)


@either_storage
def test_sign_holds_every_power_side_by_side(sparse):
    a, x, inputs = parts_of(create_trainer("sign:r=2", small(sparse)))
    assert_close(inputs, torch.cat([symmetric(a).matrix_power(k) @ x for k in range(3)], 1))


@either_storage
@pytest.mark.parametrize("name", ["fastgcn-uniform", "fastgcn-is", "vrgcn", "gcn-batched"])
def test_precomputing_saves_one_hop_and_keeps_the_model(name, sparse):
    on, off = (create_trainer(f"{name}:precompute={flag}", small(sparse)) for flag in (True, False))
    assert (on.method.hops, off.method.hops) == (1, 2)
    assert_close(infer_logits(on, torch.arange(40)), infer_logits(off, torch.arange(40)))
