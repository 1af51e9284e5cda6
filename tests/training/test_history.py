import pytest
import torch

from harness import Batch, Block, Rng
from harness.kernels.autograd import apply_dropout
from tests.graphs import assert_close, assert_same_function, dense
from tests.oracles import affine, dense_layer
from tests.trainers import (
    compute_step_logits,
    create_trainer,
    draw_batches,
    infer_logits,
    perturb_weights,
    plugin,
    small,
)


def create_with_history(spec, dataset=None, **protocol):
    """A trainer whose history is filled and whose weights have not moved."""
    trainer = create_trainer(spec, dataset, lr=0, **protocol)
    trainer.train_epoch()
    return trainer


def compute_hidden(trainer):
    layer, p = trainer.model.layers[0], dense(trainer.method.exact)
    return dense_layer(layer, p, torch.tensor(trainer.inputs.to_numpy())).relu()


def copy_history(trainer):
    return trainer.loader.histories[1].matrix.clone()


@pytest.mark.parametrize(
    "spec", ["gas", "vrgcn", "vrgcn:precompute=false", "vrgcn:estimator=cvd,neighbours=1"]
)
@pytest.mark.parametrize(("sparse", "layers"), [(False, 2), (True, 3), (False, 4)])
def test_fresh_history_makes_the_forward_pass_exact(spec, sparse, layers):
    trainer = create_with_history(spec, small(sparse), layers=layers)
    exact = infer_logits(trainer, torch.arange(40))
    for batch in draw_batches(trainer):
        assert_close(compute_step_logits(trainer, batch), exact[batch.targets])


@pytest.mark.parametrize("spec", ["gas", "vrgcn", "vrgcn:precompute=false", "vrgcn:estimator=cvd"])
def test_stale_history_is_read_first_and_then_written(spec):
    trainer = perturb_weights(create_with_history(spec))
    p, output = dense(trainer.method.exact), trainer.model.layers[1].linear
    for batch in draw_batches(trainer):
        past, h = copy_history(trainer), compute_hidden(trainer)
        w = dense(batch.blocks[0].select_rows(batch.targets))
        expected = affine(output, w @ (h - past) + p[batch.targets] @ past)
        assert_same_function(
            compute_step_logits(trainer, batch), expected, trainer.model.parameters()
        )
        computed = batch.blocks[-1].rows if spec == "gas" else w.any(0).nonzero().flatten()
        assert_close(copy_history(trainer), past.index_copy(0, computed, h[computed]))


def test_cvd_scales_dropout_noise_by_root_r_and_keeps_the_mean():
    trainer = perturb_weights(create_with_history("vrgcn:estimator=cvd", input_dropout=0.5))
    batch, past, mean = draw_batches(trainer)[0], copy_history(trainer), compute_hidden(trainer)
    first, output = (layer.linear for layer in trainer.model.layers)
    h = affine(
        first, apply_dropout(trainer.inputs.matrix, torch.arange(40), 0.5, Rng(1).key())
    ).relu()
    p, w = dense(trainer.method.exact)[batch.targets], dense(batch.blocks[0])
    sampled, r = p * (w != 0), (p != 0).sum(1, True) / (w != 0).sum(1, True)
    z = r.sqrt() * sampled @ (h - mean) + r * sampled @ (mean - past) + p @ past
    logits = compute_step_logits(trainer, batch, Rng(1))
    assert_same_function(logits, affine(output, z), trainer.model.parameters())
    assert_close(copy_history(trainer), mean.where(w.any(0)[:, None], past))


def test_an_explicit_stale_block_multiplies_history():
    def batches(self, targets, rng):
        p = self.exact.to_scipy()
        yield Batch(targets, [Block(range(40), 0.25 * p, stale=2 * p)] * 2)

    trainer = perturb_weights(create_with_history(plugin(batches)))
    (batch,), past, p = draw_batches(trainer), copy_history(trainer), dense(trainer.method.exact)
    first, output = (layer.linear for layer in trainer.model.layers)
    h = affine(first, 2.25 * p @ trainer.inputs.matrix).relu()  # features are their own history
    expected = affine(output, 0.25 * p @ h + 2 * p @ past)[batch.targets]
    assert_same_function(compute_step_logits(trainer, batch), expected, trainer.model.parameters())


@pytest.mark.parametrize("layer", ["gcn", "sage"])
def test_sweeps_of_gas_refresh_every_node_even_in_batches_without_labels(layer):
    trainer = perturb_weights(
        create_with_history("gas:parts=20,q=1,partitioner=random", layers=3, layer=layer)
    )
    assert trainer.steps < len(draw_batches(trainer))
    for _ in range(2):
        trainer.train_epoch()
    h = compute_hidden(trainer)
    assert_close(copy_history(trainer), h)
    second = dense_layer(trainer.model.layers[1], dense(trainer.method.exact), h).relu()
    assert_close(trainer.loader.histories[2].matrix, second)
