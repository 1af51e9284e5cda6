import pytest
import torch
from torch.testing import assert_close

from harness import Batch, Block, Rng, UnsupportedError, create_loader
from harness.kernels import Aggregation
from harness.training.evaluation import Evaluator
from tests.oracles import dense_model
from tests.trainers import compute_step_logits, create_trainer, perturb_weights, plugin, small


def densify_block(block):
    rows = block.per_entry(block.rows)
    zeros = torch.zeros(block.num_nodes, block.num_nodes)
    return zeros.index_put((rows, block.columns), block.values, accumulate=True)


@pytest.mark.parametrize(("layer", "sparse"), [("gcn", False), ("sage", False), ("gcn", True)])
def test_the_loss_reaches_the_sampler_through_the_weights_of_the_blocks(layer, sparse):
    trainer = perturb_weights(create_trainer("asgcn:samples=6", small(sparse), layer=layer))
    batch = trainer.method.sample_batch(trainer.method.train[:8], Rng(0))
    x = torch.from_numpy(trainer.inputs.to_numpy())
    expected = dense_model(trainer.model, [densify_block(b) for b in batch.blocks[::-1]], x)
    parameters = list(trainer.model.parameters())
    gradients = [
        torch.autograd.grad(logits.square().sum(), parameters, retain_graph=True)
        for logits in (compute_step_logits(trainer, batch), expected[batch.targets])
    ]
    assert_close(*gradients, atol=1e-4, rtol=1e-4)
    assert parameters[-1] is trainer.method.g.weight
    assert gradients[0][-1].abs().max() > 1e-3


@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.where(block.columns % 3 > 0),
        lambda block: block.restrict([5, 0, 7], torch.tensor([2.0, 3, 4])),
        lambda block: block.row_normalised(),
        lambda block: block + Block.diagonal(block.rows, 40),
        lambda block: block.select_rows(torch.tensor([39, 7, 0]), num_optional=1),
    ],
)
def test_each_change_of_a_block_keeps_the_gradient(change):
    whole = create_trainer("gcn").method.exact.rows(range(10))
    values, direction = whole.values.clone().requires_grad_(), torch.rand(len(whole.values))
    weights = torch.rand(40, 40)

    def compute_sum(values):
        return (densify_block(change(whole.with_values(values))) * weights).sum()

    (gradient,) = torch.autograd.grad(compute_sum(values), values)
    above, below = (compute_sum(values.detach() + step * direction) for step in (2e-3, -2e-3))
    assert_close(gradient @ direction, (above - below) / 4e-3, atol=1e-2, rtol=1e-2)


def test_the_penalty_alone_lowers_the_variance():
    """The weights are the sampler's only effect, and `gat` ignores them."""
    trainer = create_trainer("asgcn:samples=5,batch_size=20", layer="gat", layers=1, lr=0.05)
    method, x = trainer.method, trainer.inputs.matrix
    x[:, 0] *= 10
    exact = method.exact.rows(method.train)

    @torch.no_grad()
    def estimate_variance():
        rng, expected = Rng(1), Aggregation(exact.weights)(x)
        blocks = [method.sample_batch(method.train, rng).blocks[0] for _ in range(400)]
        return sum((Aggregation(b.weights)(x) - expected).square().sum() for b in blocks)

    with torch.no_grad():
        method.g.weight[:] = torch.tensor([0.001, 0.1, 0.1, 0.1, 0.1])[:, None]
    initial = estimate_variance()
    for _ in range(20):
        trainer.train_epoch()
    assert estimate_variance() < 0.9 * initial


def test_evaluation_samples_with_the_trained_sampler():
    trainer = create_trainer("asgcn:samples=4", inductive=True, inference="sampled", lr=0.3)
    nodes = torch.arange(40)
    early = Evaluator(trainer).create_inference(nodes)
    trainer.train_epoch()
    late = Evaluator(trainer).create_inference(nodes)
    assert torch.equal(early.compute_logits(), late.compute_logits())


def test_a_loader_refuses_a_sampler_that_learns():
    with pytest.raises(UnsupportedError, match="learns"):
        create_loader("asgcn", small())


def test_weights_from_parameters_outside_the_model_get_no_gradient():
    scale = torch.ones(1, requires_grad=True)

    def batches(self, targets, rng):
        block = self.exact.rows()
        yield Batch(targets, [block.with_values(block.values * scale)] * 2)

    create_trainer(plugin(batches)).train_epoch()
    assert scale.grad is None
