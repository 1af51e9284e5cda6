"""Any method runs with any registered layer and model option, or is refused with a reason."""

import pytest
import torch
from torch_geometric.nn import GATConv, GCN2Conv

from harness import Layer, Linear, UnsupportedError, UsageError, register
from harness.training import inference_stage
from harness.training.loop import fit_model
from tests.graphs import assert_close, assert_same_function, dense
from tests.trainers import (
    METHODS,
    NOISY,
    compute_step_logits,
    create_trainer,
    draw_batches,
    infer_logits,
    perturb_weights,
    plugin,
    small,
)

NODES = torch.arange(40)
SAMPLERS = [name for name in METHODS if name not in ("hag", "mlp", "sgc", "sign")]


@register("pyg-gat")
class PygAttention(Layer):
    def __init__(self, in_width, out_width, heads: int = 2):
        super().__init__(in_width, out_width)
        self.conv = GATConv(-1, out_width, heads, concat=False)

    def forward(self, h, hop):
        return self.conv(*hop.bipartite(h))


@register("twice")
class TwoAggregations(Layer):
    def __init__(self, in_width, out_width):
        super().__init__(in_width, out_width)
        self.linear = Linear(in_width, out_width)

    def forward(self, h, hop):
        return self.linear(hop.aggregate(h) + hop.aggregate(h.tanh()))


def create(spec, layer, dataset=None, **options):
    classes = PygAttention, TwoAggregations
    return create_trainer(spec, dataset, layer=layer, layer_classes=classes, **options)


def get_edges(trainer):
    return dense(trainer.method.graph).nonzero().T


@pytest.mark.parametrize("spec", SAMPLERS)
@pytest.mark.parametrize(
    ("layer", "options", "expected_label"),
    [
        ("gat:heads=2", {"residual": True, "activation": "elu"}, "gat:heads=2"),
        ("gcnii:alpha=0.1", {"layers": 3, "inductive": True}, "gcnii"),
        ("gcn", {"residual": True, "linear_head": True, "norm": "layer"}, "gcn"),
    ],
)
def test_every_sampler_trains_every_layer(spec, layer, options, expected_label):
    trainer = create(spec, layer, small(sparse=True), **options | NOISY)
    before = infer_logits(trainer, NODES)
    fit_model(trainer)
    assert trainer.model.layer_name == expected_label
    assert not torch.equal(infer_logits(trainer, NODES), before)


@pytest.mark.parametrize("spec", ["gcn", "gas", "vrgcn"])
@pytest.mark.parametrize("layer", ["gcn", "sage", "gat:heads=3", "gcnii", "pyg-gat", "twice"])
@pytest.mark.parametrize(
    "options", [{}, {"residual": True, "linear_head": True, "activation": "gelu"}]
)
def test_training_with_fresh_history_equals_chunked_inference(monkeypatch, spec, layer, options):
    monkeypatch.setattr(inference_stage, "CHUNK_ELEMENTS", 60)
    trainer = create(spec, layer, lr=0, layers=3, **options)
    trainer.train_epoch()
    assert bool(trainer.loader.histories) == (spec != "gcn")
    for batch in draw_batches(trainer):
        assert_close(compute_step_logits(trainer, batch), infer_logits(trainer, batch.targets))


def test_gas_substitutes_history_for_the_rows_outside_the_batch_under_attention():
    trainer = create("gas", "pyg-gat", lr=0)
    trainer.train_epoch()
    first, second = (layer.conv for layer in perturb_weights(trainer).model.layers)
    for batch in draw_batches(trainer):
        history, inside = trainer.loader.histories[1].matrix.clone(), batch.blocks[0].rows
        h = first(trainer.inputs.matrix, get_edges(trainer)).relu()
        expected = second(history.index_copy(0, inside, h[inside]), get_edges(trainer))
        actual = compute_step_logits(trainer, batch)
        assert_same_function(actual, expected[batch.targets], trainer.model.parameters())


@pytest.mark.parametrize("layer", ["gcn", "pyg-gat"])
def test_history_stores_activations_before_dropout(layer):
    trainer = create("gas", layer, lr=0, dropout=0.5)
    trainer.train_epoch()
    history = trainer.loader.histories[1].matrix
    undropped = create("gas", layer, lr=0)
    undropped.train_epoch()
    assert_close(history, undropped.loader.histories[1].matrix)


def test_gat_equals_pygs_layer():
    trainer = perturb_weights(create("gcn", "gat:heads=2,output_heads=3"))
    h, (batch,) = trainer.inputs.matrix, draw_batches(trainer)
    for layer in trainer.model.layers:
        conv = GATConv(layer.in_width, *layer.head_shape[::-1], concat=not layer.is_output)
        weights = {"lin.weight": layer.linear.weight.T, "bias": layer.bias}
        weights |= {"att_src": layer.src_attention[None], "att_dst": layer.dst_attention[None]}
        z = torch.func.functional_call(conv, weights, (h, get_edges(trainer)))
        h = z.relu()
    actual = compute_step_logits(trainer, batch)
    assert_same_function(actual, z[batch.targets], trainer.model.parameters())


def test_gcnii_equals_pygs_layer():
    trainer = perturb_weights(create("gcn", "gcnii:alpha=0.2,theta=0.7", layers=3))
    (first, *hidden, head), (batch,) = trainer.model.layers, draw_batches(trainer)
    h = initial = first.linear(trainer.inputs.matrix).relu()
    for depth, layer in enumerate(hidden, 1):
        conv, weights = GCN2Conv(6, 0.2, 0.7, depth), {"weight1": layer.linear.weight}
        h = torch.func.functional_call(conv, weights, (h, initial, get_edges(trainer))).relu()
    actual = compute_step_logits(trainer, batch)
    assert len(hidden) == 3
    assert_same_function(actual, head.linear(h)[batch.targets], trainer.model.parameters())


@pytest.mark.parametrize(
    ("spec", "layer", "expected"),
    [
        ("graphsage", "sage", "unbiased"),
        ("graphsage", "twice", "unbiased"),
        ("graphsage", "gat:heads=2", "biased"),
        ("vrgcn", "pyg-gat", "biased"),
        ("gcn", "pyg-gat", "exact"),
    ],
)
def test_only_a_linear_layer_keeps_the_claim_unbiased(spec, layer, expected):
    assert create(spec, layer).claim == expected


@pytest.mark.parametrize(
    ("spec", "layer", "options", "reason"),
    [
        ("sgc", "gat", {}, "cannot be precomputed"),
        ("fastgcn-is:precompute=true", "gcnii", {}, "cannot be precomputed"),
        ("vrgcn:precompute=true", None, {"residual": True}, "with a residual term"),
        ("graphsage:aggregator=max", "gcn", {}, "cannot take --layer"),
        ("clustergcn:diagonal=1", "gat", {}, "edge weights"),
        (plugin(network=lambda self, widths: [PygAttention(5, 3)]), "gcn", {}, "its own layer"),
    ],
)
def test_an_invalid_pair_is_refused_and_not_substituted(spec, layer, options, reason):
    with pytest.raises(UnsupportedError, match=reason):
        create(spec, layer, **options)


def test_an_imposed_layer_keeps_a_methods_own_operator():
    imposed, default = (create("clustergcn:diagonal=1", layer) for layer in ("sage", None))
    assert_close(dense(imposed.method.exact), dense(default.method.exact))


@pytest.mark.parametrize(
    ("layer", "message"),
    [("gta", "did you mean 'gat'"), ("gat:head=2", "'heads'"), ("gat:heads=4", "must divide")],
)
def test_a_mistake_in_a_layer_is_named(layer, message):
    with pytest.raises(UsageError, match=message):
        create("gcn", layer)


def test_the_record_names_every_layer_of_a_mixed_model():
    method = plugin(network=lambda self, widths: [PygAttention(5, 4), TwoAggregations(4, 3)])
    assert create_trainer(method).model.layer_name == "pyg-gat+twice"
    assert create_trainer("vrgcn").model.layer_name == "gcn:late_dropout=true"
