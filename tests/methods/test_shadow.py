import pytest
import torch
from torch.testing import assert_close

from harness import Batch, Operator, PluginError, Rng, create_loader
from harness.kernels import Aggregation
from harness.nn.model import ModelInputs
from harness.plugin.hop import Hop
from tests.graphs import dense
from tests.trainers import compute_step_logits, create_trainer, infer_logits, perturb_weights, small


def compute_subgraph_logits(trainer, target, depth):
    """The model on the subgraph of the nodes within `depth` hops of `target`, and nothing else."""
    graph = trainer.task.full_view.graph
    reach = (dense(graph) + torch.eye(graph.num_nodes)).matrix_power(depth)[target]
    nodes = reach.nonzero().squeeze(1)
    block = Aggregation(trainer.method.operator(graph.subgraph(nodes)).rows().weights)
    hops = [Hop(nodes, nodes, block if x.aggregates else None) for x in trainer.model.layers]
    x = trainer.task.full_view.x.matrix[nodes]
    return trainer.model(ModelInputs(x, hops, {}))[0][nodes == target]


@pytest.mark.parametrize("layer", ["gcn", "sage", "gat", "gcnii"])
@pytest.mark.parametrize(("depth", "inductive"), [(1, False), (2, False), (1, True)])
def test_each_target_gets_the_logits_of_its_own_subgraph(layer, depth, inductive):
    options = {"layer": layer, "layers": 3, "hidden": 8, "inductive": inductive}
    trainer = perturb_weights(create_trainer(f"shadow:fanout=99,depth={depth}", **options))
    targets = torch.tensor([38, 4, 0, 2, 10])
    expected = torch.cat([compute_subgraph_logits(trainer, target, depth) for target in targets])
    assert_close(infer_logits(trainer, targets), expected)
    if not inductive:
        batch = trainer.method.sample_batch(targets, Rng(0))
        assert_close(compute_step_logits(trainer, batch), expected)
        assert_close(compute_step_logits(trainer, Batch(targets[2:], batch.blocks)), expected[2:])


def test_both_ways_of_joining_subgraphs_give_the_same_block(monkeypatch):
    method, blocks = create_trainer("shadow").method, []
    for threshold in 0, 10**9:
        monkeypatch.setattr("harness.plugin.copies._MIN_ENTRIES_PER_CALL", threshold)
        blocks.append(method.sample_batch(method.train.flip(0), Rng(0)).blocks[0].local.to_dense())
    assert torch.equal(*blocks) and blocks[0].any()


def test_a_loader_gives_each_copy_a_row():
    loader = create_loader("shadow:fanout=99,depth=1", small(), num_layers=3, layer="gcn")
    (batch,), graph = loader, create_trainer("gcn").method.graph
    h = batch.input_nodes[:, None].float()
    for adjacency in batch.adjacencies:
        h = torch.sparse.mm(adjacency, h)
    for target, actual in zip(batch.output_nodes, h, strict=True):
        nodes = torch.cat([target[None], dense(graph)[target].nonzero()[:, 0]])
        operator = dense(Operator.symmetric(graph.subgraph(nodes)))
        assert_close(actual[0], operator.matrix_power(3)[0] @ nodes.float())


def test_invalid_copies_are_refused():
    trainer = create_trainer("shadow")
    method, load = trainer.method, trainer.loader.load_step
    block = method.copy_subgraphs([0, 2, 2], [0, 0, 1])
    with pytest.raises(PluginError, match="twice"):
        method.copy_subgraphs([0, 2, 2], [0, 1, 1])
    with pytest.raises(PluginError, match="copy of the target 4"):
        load(Batch([0, 4], [block] * 2))
    with pytest.raises(PluginError, match="every hop"):
        load(Batch([0], [block, method.exact.rows()]))
