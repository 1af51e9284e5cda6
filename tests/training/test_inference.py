import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch_geometric.nn import GATConv

from harness import GCNLayer, Layer, Linear
from harness.plugin import operator
from harness.training import inference_stage
from tests.graphs import assert_close, assert_same_function, dense, row_mean, symmetric
from tests.oracles import dense_model
from tests.trainers import (
    METHODS,
    NOISY,
    VARIANTS,
    compute_step_logits,
    create_dataset,
    create_trainer,
    draw_batches,
    flatten_weights,
    infer_logits,
    perturb_weights,
    plugin,
    small,
)

OWN_MODELS = "mlp", "sgc", "sign", "graphsage:", "vrgcn:estimator=cvd"
EXACTLY_EVALUATED = [spec for spec in VARIANTS if spec != "shadow"]
SAMPLERS = [spec for spec in EXACTLY_EVALUATED if not spec.startswith(OWN_MODELS)]


def set_chunk_sizes(monkeypatch, entries, cells):
    for module in operator, inference_stage:
        monkeypatch.setattr(module, "CHUNK_ENTRIES", entries)
    monkeypatch.setattr(inference_stage, "CHUNK_ELEMENTS", cells)


def compute_dense_logits(trainer):
    graph, x = trainer.task.full_view
    p, x = dense(trainer.method.operator_on(graph)), trainer.method.inputs(graph, x).to_numpy()
    network = trainer.model.eval()
    return dense_model(network, [p] * len(network.layers), torch.tensor(x))


@pytest.mark.parametrize("spec", EXACTLY_EVALUATED)
@pytest.mark.parametrize(
    ("layers", "norm", "sparse", "inductive"),
    [(1, "none", False, False), (2, "batch", True, False), (4, "layer", False, True)],
)
def test_inference_equals_a_dense_pass_in_any_chunks(
    monkeypatch, spec, layers, norm, sparse, inductive
):
    layers = max(layers, 2) if spec == "sign" else layers
    trainer = create_trainer(spec, small(sparse), inductive, layers=layers, norm=norm, **NOISY)
    trainer.train_epoch()
    expected = compute_dense_logits(perturb_weights(trainer))
    trainer.model.train()
    for sizes in (2**21, 2**22), (30, 100), (8, 1):
        set_chunk_sizes(monkeypatch, *sizes)
        for nodes in [39], [33, 21], range(39, -1, -1):
            assert_close(infer_logits(trainer, torch.tensor(nodes)), expected[list(nodes)])
    assert trainer.model.training


@pytest.mark.parametrize("spec", SAMPLERS)
@pytest.mark.parametrize(("layer", "normalised"), [("gcn", symmetric), ("sage", row_mean)])
@pytest.mark.parametrize("layers", [1, 3])
def test_an_imposed_layer_gives_every_sampler_the_same_model(spec, layer, normalised, layers):
    ours, gcn = (create_trainer(name, layer=layer, layers=layers) for name in (spec, "gcn"))
    p = dense(ours.method.exact)
    if not spec.startswith(("graphsage-rwr", "clustergcn:diagonal")):
        assert_close(p, normalised(dense(ours.task.train_view.graph)))
    ours.model.sampler = None
    assert len(flatten_weights(ours)) == len(flatten_weights(gcn))
    for mine, theirs in zip(ours.model.layers, perturb_weights(gcn).model.layers, strict=True):
        state = theirs.state_dict()
        if "own.weight" in state and not mine.aggregates:  # precomputed, as [X ‖ P X]
            state["linear.weight"] = torch.cat([state.pop("own.weight"), state["linear.weight"]])
        mine.load_state_dict(state)
    expected = dense_model(gcn.model, [p] * layers, gcn.inputs.matrix)
    assert_close(infer_logits(ours, torch.arange(40)), expected)


class Attention(Layer):
    reads_self = True

    def __init__(self, *widths):
        super().__init__(*widths)
        self.conv = GATConv(*widths)

    def forward(self, h, hop):
        return self.conv(*hop.bipartite(h))


def test_a_pyg_layer_trains_and_infers_as_on_the_whole_graph(monkeypatch):
    trainer = create_trainer(
        plugin(network=lambda self, widths: [Attention(5, 7), Attention(7, 3)])
    )
    first, second = (layer.conv for layer in trainer.model.layers)
    edges, (batch,) = dense(trainer.task.train_view.graph).nonzero().T, draw_batches(trainer)
    expected = second(first(trainer.inputs.matrix, edges).relu(), edges)[batch.targets]
    assert_same_function(compute_step_logits(trainer, batch), expected, trainer.model.parameters())
    set_chunk_sizes(monkeypatch, 10, 50)
    assert_close(infer_logits(trainer, batch.targets), expected)


class LargestTensor(TorchDispatchMode):
    cells = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.cells = max(self.cells, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("spec", METHODS)
def test_a_star_of_10000_leaves_needs_no_array_of_edges_by_width(monkeypatch, spec):
    star = create_dataset([(0, leaf) for leaf in range(1, 10_001)], 10_001, train=[0, 1, 2])
    trainer, nodes = create_trainer(spec, star, True, layers=3, hidden=32), torch.arange(10_001)
    whole = infer_logits(trainer, nodes)
    set_chunk_sizes(monkeypatch, 4000, 2**16)
    with LargestTensor() as largest:
        logits = infer_logits(trainer, nodes)
    assert_close(logits, whole)
    first = trainer.model.layers[0]
    assert largest.cells <= 10_001 * max(first.in_width, first.out_width)


def test_chunks_bound_the_messages_of_a_custom_layer_that_narrows(monkeypatch):
    class Messages(Layer):
        def __init__(self):
            super().__init__(64, 3)
            self.linear = Linear(64, 3)

        def forward(self, h, hop):
            rows, sources, _ = hop.entries()
            return self.linear(h.new_zeros(len(hop.rows), 64).index_add_(0, rows, h[sources]))

    clique = create_dataset([(u, v) for u in range(50) for v in range(u)], 50, x=torch.ones(50, 64))
    trainer = create_trainer(plugin(network=lambda self, widths: [Messages()]), clique)
    set_chunk_sizes(monkeypatch, 2**21, 64 * 200)
    with LargestTensor() as largest:
        infer_logits(trainer, torch.arange(50))
    assert largest.cells <= 2 * 64 * 200


@pytest.mark.parametrize("spec", ["gcn", "graphsage", "graphsage:aggregator=sum", "vrgcn", "labor"])
def test_a_narrow_last_layer_never_holds_its_whole_input(monkeypatch, spec):
    trainer = perturb_weights(create_trainer(spec, hidden=32))
    expected = compute_dense_logits(trainer)
    set_chunk_sizes(monkeypatch, 30, 100)
    with LargestTensor() as largest:
        logits = infer_logits(trainer, torch.arange(40))
    assert_close(logits, expected)
    assert largest.cells < 40 * 32


def test_a_subclass_that_computes_more_is_not_fused():
    class Doubled(GCNLayer):
        def forward(self, h, hop):
            return 2 * super().forward(h, hop)

    trainer = create_trainer(plugin(network=lambda self, widths: [GCNLayer(5, 32), Doubled(32, 3)]))
    (batch,) = draw_batches(trainer)
    assert_close(infer_logits(trainer, batch.targets), compute_step_logits(trainer, batch))
