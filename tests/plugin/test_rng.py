import pytest
import torch

from harness import Distribution, Rng
from tests.graphs import fits

WEIGHTS = torch.tensor([0.0, 1, 2, 0, 5, 0])


def test_a_stream_depends_on_seed_purpose_and_call_alone():
    rng = Rng(0, "a")
    first = rng.uniform(4)
    assert torch.equal(first, Rng(0, "a").uniform(4))
    assert not any(torch.equal(first, r.uniform(4)) for r in (rng, Rng(1, "a"), Rng(0, "b")))
    assert Rng(0).numpy().random() == Rng(0).numpy().random() != Rng(1).numpy().random()


def test_equal_ids_get_equal_numbers():
    assert torch.equal(Rng(0).uniform_at(torch.tensor([3, 1, 3])), Rng(0).uniform(4)[[3, 1, 3]])


def test_integers_are_uniform():
    assert fits(Rng(0).integers(7, 7000).bincount(), [1] * 7)
    assert not fits((Rng(0).integers(8, 7000) % 7).bincount(), [1] * 7)


@pytest.mark.parametrize(("power", "right"), [(1, True), (0.8, False)])
def test_choices_follow_the_weights(power, right):
    drawn = Rng(0).choice(Distribution(WEIGHTS**power), 8000)
    assert fits(drawn.bincount(minlength=6), WEIGHTS) == right


@pytest.mark.parametrize(("power", "right"), [(1, True), (0.5, False)])
def test_a_subset_is_drawn_one_by_one_from_the_weights_left(power, right):
    rng, q = Rng(0), WEIGHTS / WEIGHTS.sum()
    first, second = torch.stack([rng.subset(WEIGHTS**power, 2) for _ in range(1500)]).T
    chances = ((q / (1 - q))[:, None] * q).fill_diagonal_(0)
    assert fits((6 * first + second).bincount(minlength=36), chances.flatten()) == right


def test_a_subset_never_holds_a_position_of_weight_zero():
    assert sorted(Rng(0).subset(WEIGHTS, 5).tolist()) == [1, 2, 4]


def test_minibatches_and_unions_hold_each_item_once_in_a_fresh_order():
    rng, items = Rng(0), torch.arange(100, 114)
    batches, unions = rng.minibatches(items, 4), list(rng.unions(items.split(2), 3))
    assert [len(batch) for batch in batches] == [4, 4, 4, 2]
    assert [len(union) for union in unions] == [6, 4, 4]
    for pieces in batches, unions:
        assert torch.equal(torch.cat(pieces).sort().values, items)
        assert not torch.equal(torch.cat(pieces), items)
