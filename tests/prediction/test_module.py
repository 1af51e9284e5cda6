"""`load_model`, against `predict`."""

import copy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.data import Data

from harness import UsageError, load_dataset, load_model, predict
from harness.data import make_split
from tests.data.helpers import adjacency
from tests.prediction.models import imported, tables, train


def get_edge_index(dataset):
    return torch.tensor(np.array(adjacency(dataset).nonzero()))


def assert_matches_predict(module, path, dataset, x, edge_index):
    expected = predict(path, dataset, "probabilities").drop(columns="id").to_numpy()
    for has_gradients in (False, True):
        with torch.set_grad_enabled(has_gradients):
            logits = module(x, edge_index)
        assert logits.requires_grad == has_gradients
        np.testing.assert_allclose(logits.detach().softmax(1), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("spec", "protocol"),
    [
        ("gcn", {"norm": "batch", "residual": True}),
        ("labor", {"layer": "gat"}),
        ("clustergcn", {"layer": "gcnii"}),
        ("graphsage-rwr", {"edges_per_step": 400}),
        *((spec, {}) for spec in ("graphsage:aggregator=lstm", "vrgcn:estimator=cvd")),
        *((spec, {}) for spec in ("fastgcn-is", "sign", "mlp")),
    ],
)
def test_the_module_gives_the_logits_of_predict(path, pets, spec, protocol):
    result = train(path, pets, spec, **protocol)
    module, x = load_model(path, dataset=pets), torch.tensor(pets.features)
    assert_matches_predict(module, path, pets, x, get_edge_index(pets))
    test = make_split(pets, "random").test
    is_right = module(x, get_edge_index(pets)).argmax(1).numpy()[test] == pets.labels[test]
    assert 100 * is_right.mean() == pytest.approx(result.test_score)


@pytest.mark.parametrize("version", ["version1", "version2"])
def test_a_model_of_each_format_loads(version):
    directory = Path(__file__).with_name(version)
    path, dataset = directory / "model.safetensors", load_dataset(directory / "synthetic-pets")
    logits = load_model(path)(torch.tensor(dataset.features), get_edge_index(dataset))
    expected = pd.read_csv(directory / "probabilities.csv").drop(columns="id")
    np.testing.assert_allclose(logits.detach().softmax(1), expected, atol=1e-5)


def test_a_dataframe_is_matched_by_column_name(model, pets):
    frame = tables()[0].set_index("id").loc[pets.node_ids, ["colour", "age", "weight"]]
    assert_matches_predict(load_model(model), model, pets, frame, get_edge_index(pets))


def test_raw_numbers_may_be_missing_or_large_and_edges_directed(path):
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(60, 3, dtype=torch.float64, generator=generator), torch.arange(60) % 3
    x[::7, 0], x[:, 1] = torch.nan, x[:, 1] + 1e9
    data = Data(x, torch.randint(60, (2, 200), generator=generator), y=y)
    train(path, data)
    assert_matches_predict(load_model(path), path, data, x, data.edge_index)


def test_structural_features_are_computed_from_the_edges(path, tmp_path):
    nodes, edges = tables()
    dataset = imported(tmp_path / "plain", nodes[["id", "label"]], edges)
    train(path, dataset)
    module = load_model(path, dataset=dataset)
    assert_matches_predict(module, path, dataset, None, get_edge_index(dataset))


def test_the_module_can_be_copied_and_fine_tuned(model, pets):
    original = load_model(model)
    module, inputs = copy.deepcopy(original), (torch.tensor(pets.features), get_edge_index(pets))
    frozen = next(module.parameters()).requires_grad_(False)
    optimiser, labels = torch.optim.Adam(module.parameters(), 0.05), torch.tensor(pets.labels)
    for _ in range(20):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(module.train()(*inputs), labels).backward()
        optimiser.step()
    assert not torch.equal(module(*inputs), module(*inputs))  # Dropout is on.
    with torch.no_grad():
        before, after = (
            torch.nn.functional.cross_entropy(each.eval()(*inputs), labels)
            for each in (original, module)
        )
    assert after < before
    assert torch.equal(frozen, next(original.parameters()))


def test_mistakes_are_usage_errors(model, pets):
    module, edge_index = load_model(model), get_edge_index(pets)
    x = torch.tensor(pets.features)
    for arguments, message in [
        ((x[:, :2], edge_index), "2 columns"),
        ((x[:10], edge_index), "node id"),
        ((None, edge_index), "trained on features"),
        ((x.clone().requires_grad_(), edge_index), "detach"),
    ]:
        with pytest.raises(UsageError, match=message):
            module(*arguments)
    with pytest.raises(UsageError, match="was trained on"):
        load_model(model, dataset="demo")
    with pytest.raises(UsageError, match="no labor model"):
        load_model(model, method="labor")
