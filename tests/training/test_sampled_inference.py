import pytest
import torch
from torch.testing import assert_close

from harness import Rng, UnsupportedError
from harness.training.loop import fit_model
from tests.trainers import create_trainer, flatten_weights, infer_logits, perturb_weights

NODES = torch.arange(40).flip(0)


def infer_sampled_logits(spec, **options):
    torch.manual_seed(0)
    return infer_logits(perturb_weights(create_trainer(spec, **options)), NODES)


@pytest.mark.parametrize("layer", ["gcn", "sage", "gat", "gcnii"])
@pytest.mark.parametrize("inductive", [False, True])
def test_a_fanout_above_every_degree_gives_the_exact_logits(layer, inductive):
    options = {"layer": layer, "inductive": inductive, "hidden": 8, "norm": "batch"}
    exact = infer_sampled_logits("graphsage:fanouts=99", **options)
    assert_close(
        infer_sampled_logits("graphsage:fanouts=99", inference="sampled", **options), exact
    )


@pytest.mark.parametrize("spec", ["graphsage", "fastgcn-is", "ladies", "vrgcn:estimator=ns"])
def test_sampled_logits_differ_from_the_exact_and_repeat(spec):
    first, second = (infer_sampled_logits(spec, inference="sampled") for _ in range(2))
    assert torch.equal(first, second)
    assert not torch.allclose(first, infer_sampled_logits(spec), atol=1e-3)


def test_sampled_validation_changes_no_training_step():
    options = {"checkpoint": "last", "dropout": 0.3, "norm": "batch"}
    trainers = [create_trainer("labor", inference=x, **options) for x in ("exact", "sampled")]
    for trainer in trainers:
        fit_model(trainer)
    assert torch.equal(*map(flatten_weights, trainers))


@pytest.mark.parametrize(("spec", "reason"), [("clustergcn", "sample_batch"), ("vrgcn", "history")])
def test_a_method_that_cannot_sample_for_held_out_nodes_is_refused_before_training(spec, reason):
    trainer = create_trainer(spec, inference="sampled")
    with pytest.raises(UnsupportedError, match=reason):
        fit_model(trainer)
    assert trainer.steps == 0


@pytest.mark.parametrize(("batch_size", "expected"), [(8, [8, 8]), (10, [10, 10]), (32, [20])])
def test_drop_last_drops_only_an_incomplete_batch_that_follows_others(batch_size, expected):
    trainer = create_trainer(f"graphsage:batch_size={batch_size}", drop_last=True)
    assert [len(batch.targets) for batch in trainer.draw_batches(Rng(0))] == expected
    trainer.train_epoch()
    assert trainer.steps == len(expected)


def test_drop_last_keeps_every_subgraph():
    trainer = create_trainer("clustergcn", drop_last=True)
    for seed in range(5):
        assert sum(len(batch.targets) for batch in trainer.draw_batches(Rng(seed))) == 20
