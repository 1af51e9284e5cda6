import pytest

from harness import UsageError
from tests.trainers import arrange_run, plugin


def test_the_user_overrides_the_method_and_the_method_the_shared_defaults():
    own = plugin(optimiser=lambda self, shared: {"lr": shared["lr"] / 7, "dropout": 0.125})
    shared, ours = (arrange_run(method, lr=None, dropout=0.0)[-1] for method in (plugin(), own))
    assert (ours.lr, ours.dropout) == (shared.lr / 7, 0)


@pytest.mark.parametrize(
    ("spec", "layer", "expected"),
    [
        ("graphsage", None, 0.8),
        ("labor", None, 0.8),
        ("gcn", "sage", 0.8),
        ("graphsage", "gcn", 0.5),
        ("vrgcn", None, 0.2),
        ("mlp", "sage", 0.5),
        (plugin(paper_layer="sage", network=lambda self, widths: []), None, 0.5),
    ],
)
def test_the_default_dropout_follows_the_model(spec, layer, expected):
    assert arrange_run(spec, layer=layer, dropout=None)[-1].dropout == expected


@pytest.mark.parametrize("own", [{"hidden": 512}, {"epochs": 9}, {"dropout": 1}])
def test_a_method_sets_only_valid_optimiser_settings(own):
    with pytest.raises(UsageError, match=next(iter(own))):
        arrange_run(plugin(optimiser=lambda self, shared: own))
