import numpy as np
import pytest
import torch

from harness import predict
from harness.training.saved_model import read_model
from tests.prediction.models import imported, tables, train


@pytest.mark.parametrize("inductive", [True, False])
def test_held_out_edges_reach_the_weights_only_in_a_transductive_run(path, tmp_path, inductive):
    nodes, edges = tables()
    nodes = nodes[["id", "label"]].assign(split=np.repeat(["train", "valid", "test"], [80, 20, 20]))
    weights = []
    for name, kept in ("all", edges), ("inner", edges[(edges < "080").all(axis=1)]):
        graph = imported(tmp_path / name, nodes, kept)
        # The last weights, since validation may rightly choose other best ones.
        result = train(
            path, graph, "graphsage:batch_size=8", inductive, epochs=1, checkpoint="last"
        )
        weights.append(torch.cat([w.flatten() for w in read_model(path).weights.values()]))
        right = (predict(path, graph)["class"] == nodes["label"])[100:]
        assert graph.structural and 100 * right.mean() == pytest.approx(result.test_score)
    assert torch.equal(*weights) == inductive
