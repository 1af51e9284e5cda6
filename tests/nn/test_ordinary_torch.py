"""Layers composed from common torch idioms equal the same code on dense float64 matrices."""

from copy import deepcopy

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from harness import Batch, Block, GCNLayer, Layer, Rng, SageLayer, affine
from harness.kernels import dense as dense_kernels
from harness.kernels.autograd import apply_dropout
from harness.kernels.cpu import buffers
from harness.training import inference_stage
from tests.graphs import assert_close, assert_same_function, dense
from tests.trainers import (
    compute_step_logits,
    create_trainer,
    draw_batches,
    infer_logits,
    plugin,
    small,
)

# Each maps the sources' rows to new ones of the same width.
SOURCE_IDIOMS = {
    "identity": lambda self, h, hop: h,
    "scale in place": lambda self, h, hop: h.mul_(0.5),
    "assign a slice": lambda self, h, hop: (h.__setitem__((slice(None), 0), 1), h)[1],
    "module per node": lambda self, h, hop: hop.per_node(self.square, h).mul_(0.5),
    "lambda per node": lambda self, h, hop: hop.per_node(lambda x: x.tanh() * 2, h),
    "column-major": lambda self, h, hop: h.T.contiguous().T,
    "matmul": lambda self, h, hop: h @ self.square.weight.T + h,
}
# Each maps the sources' rows to the destination rows.
AGGREGATION_IDIOMS = {
    "aggregate": lambda self, h, hop: hop.aggregate(h),
    "transposed": lambda self, h, hop: hop.aggregate(h, self.square.weight.T, self.square.bias),
    "slice": lambda self, h, hop: h[: len(hop.rows)] + hop.aggregate(h),
    "own in place": lambda self, h, hop: hop.aggregate(h).add_(hop.own(h)),
    "into own": lambda self, h, hop: hop.own(h).add_(hop.aggregate(h)),
    "affine": lambda self, h, hop: (
        affine(hop.aggregate(h), self.square.weight, hop.own(h)) + hop.own(h)
    ),
    "addmm": lambda self, h, hop: torch.addmm(hop.own(h), hop.aggregate(h), self.square.weight),
    "three dimensions": lambda self, h, hop: hop.aggregate(h[:, None].expand(-1, 2, -1)).sum(1),
    "gate": lambda self, h, hop: hop.aggregate(h) * hop.aggregate(h[:, 0]).sigmoid()[:, None],
    "double": lambda self, h, hop: hop.aggregate(h.double()).to(h.dtype),
}
OUTPUT_IDIOMS = {
    "identity": lambda z: z,
    "relu in place": lambda z: z.relu_(),
    "tanh": lambda z: z.tanh(),
    "view": lambda z: torch.cat([z, z], 1)[:, : z.shape[1]],
    "residual": lambda z: z + z.sin(),
}


class Composed(Layer):
    def __init__(self, in_width, out_width, idioms):
        super().__init__(in_width, out_width)
        self.square, self.linear = nn.Linear(in_width, in_width), nn.Linear(in_width, out_width)
        self.idioms, self.retained = idioms, []

    def forward(self, h, hop):
        source, aggregation, output = self.idioms
        z = AGGREGATION_IDIOMS[aggregation](self, SOURCE_IDIOMS[source](self, h, hop), hop)
        z = OUTPUT_IDIOMS[output](self.linear(z))
        self.retained += [(x.detach(), x.detach().clone()) for x in (h, z)]
        return z


class DenseHop:
    def __init__(self, p):
        self.p, self.rows = p, torch.arange(len(p))

    def aggregate(self, h, weight=None, bias=None):
        total = torch.tensordot(self.p, h, 1)
        return total if weight is None else total @ weight + (0 if bias is None else bias)

    def own(self, h):
        return h[: len(self.rows)]

    def per_node(self, function, h):
        return function(h)


def compute_dense_logits(layers, p, h, masks):
    for index, (layer, mask) in enumerate(zip(layers, masks, strict=True)):
        h = layer((h.relu() if index else h) * mask, DenseHop(p))
    return h


idioms = st.tuples(
    *map(st.sampled_from, map(list, (SOURCE_IDIOMS, AGGREGATION_IDIOMS, OUTPUT_IDIOMS)))
)
layer_kinds = st.lists(idioms | st.sampled_from([GCNLayer, SageLayer]), min_size=1, max_size=3)


def create_layer(kind, *widths):
    return Composed(*widths, kind) if isinstance(kind, tuple) else kind(*widths)


@settings(max_examples=120, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(layer_kinds, st.sampled_from([0.0, 0.3]), st.booleans(), st.booleans())
def test_composed_layers_equal_dense_float64(monkeypatch, kinds, rate, is_sparse, is_subgraph):
    # Take the paths of large inputs: routed products, reused buffers, and several chunks.
    monkeypatch.setattr(dense_kernels, "_MIN_ROUTED_ELEMENTS", 0)
    monkeypatch.setattr(buffers, "_MIN_POOLED_BYTES", 1)
    monkeypatch.setattr(inference_stage, "CHUNK_ELEMENTS", 200)

    def network(self, widths):
        return [create_layer(kind, *widths[i : i + 2]) for i, kind in enumerate(kinds)]

    def prepare(self, graph):
        nodes = Rng(0).permutation(40)
        self.batch = self.expand(self.train[:7], lambda rows, hop: self.exact.rows(rows))
        if is_subgraph:
            self.batch = Batch(self.train, [self.exact.restrict(nodes, nodes)] * self.hops)

    method = plugin(lambda self, *args: [self.batch], network=network, prepare=prepare)
    options = {"layers": len(kinds), "dropout": rate, "input_dropout": rate}
    trainer = create_trainer(method, small(is_sparse), **options)
    layers, batch = trainer.model.layers, trainer.method.batch
    references = [deepcopy(layer).double() for layer in layers]
    p, x = dense(trainer.method.exact).double(), torch.tensor(trainer.inputs.to_numpy()).double()
    parameters = [list(nn.ModuleList(each).parameters()) for each in (layers, references)]
    for seed in range(2):  # The second step repeats the batch.
        rng = Rng(seed)
        masks = [
            apply_dropout(torch.ones(40, layer.in_width), torch.arange(40), rate, rng.key())
            for layer in layers
        ]
        actual = compute_step_logits(trainer, batch, Rng(seed))
        expected = compute_dense_logits(references, p, x, masks)[batch.targets]
        assert_close(actual, expected)
        gradients = (
            torch.autograd.grad(logits.sin().sum(), inputs, materialize_grads=True)
            for logits, inputs in zip((actual, expected), parameters, strict=True)
        )
        for pair in zip(*gradients, strict=True):
            assert_close(*pair)
    expected = compute_dense_logits(references, p, x, [1] * len(layers))
    for nodes in torch.arange(40), torch.tensor([33, 0, 21]):
        assert_close(infer_logits(trainer, nodes), expected[nodes])
    for tensor, copy in (pair for layer in layers for pair in getattr(layer, "retained", ())):
        assert torch.equal(tensor, copy)
    assert_close(torch.tensor(trainer.inputs.to_numpy()), x)


@pytest.mark.parametrize("hooks_child", [False, True])
def test_a_hook_on_a_built_in_layer_runs_and_may_keep_its_tensors(hooks_child):
    retained = []

    def retain(module, args, output):
        retained.append((output, output.detach().clone()))
        if output.requires_grad:
            output.register_hook(lambda gradient: retained.append((gradient, gradient.clone())))

    def network(self, widths):
        layers = [SageLayer(5, 6), SageLayer(6, 3)]
        (layers[0].linear if hooks_child else layers[0]).register_forward_hook(retain)
        return layers

    trainer = create_trainer(plugin(network=network), dropout=0.5)
    retained.clear()
    trainer.train_epoch()
    assert len(retained) == 2 and all(torch.equal(*pair) for pair in retained)


def test_a_layer_may_differentiate_its_own_output():
    class Penalised(Layer):
        def __init__(self):
            super().__init__(5, 3)
            self.weight = nn.Parameter(torch.randn(5, 3))

        def forward(self, h, hop):
            with torch.enable_grad():
                z = hop.aggregate(h := h.detach().requires_grad_(), self.weight)
                (gradient,) = torch.autograd.grad(z.square().sum(), h, create_graph=True)
            return z + gradient.square().sum()

    trainer = create_trainer(plugin(network=lambda self, widths: [Penalised()]))
    layer, (batch,) = trainer.model.layers[0], draw_batches(trainer)
    hop = DenseHop(dense(trainer.method.exact)[batch.targets])
    expected = layer(trainer.inputs.matrix, hop)
    assert_same_function(compute_step_logits(trainer, batch), expected, [layer.weight])


def test_a_lower_block_may_omit_the_rows_of_a_layer_that_does_not_ask_for_them():
    class Plain(GCNLayer):
        def forward(self, h, hop):
            return super().forward(h, hop)

    def batches(self, targets, rng):
        top = self.exact.restrict(targets, torch.arange(1, 40, 2))
        lower = top.columns.unique()
        yield Batch(targets, [top, Block(lower, self.exact.to_scipy()[lower.numpy()])])

    def compute_logits(kind):
        trainer = create_trainer(plugin(batches, network=lambda self, _: [kind(5, 6), kind(6, 3)]))
        return compute_step_logits(trainer, *draw_batches(trainer))

    assert_close(compute_logits(Plain), compute_logits(GCNLayer))


@pytest.mark.parametrize("options", [{"precision": "bfloat16"}, {"bias": False}])
def test_protocol_options_reach_torchs_modules(options):
    def train(**changes):
        kind = "identity", "aggregate", "identity"
        trainer = create_trainer(plugin(network=lambda *args: [Composed(5, 3, kind)]), **changes)
        trainer.train_epoch()
        return trainer.model.layers[0].linear.bias, trainer.get_epoch_loss()

    (bias, loss), (default_bias, default_loss) = train(**options), train()
    assert loss != default_loss and default_bias.all()
    assert bias.any() == ("bias" not in options)
