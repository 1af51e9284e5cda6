"""Models whose logits are not those of one exact pass."""

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from harness import UsageError, load_model, predict
from harness.data import make_split
from tests.prediction.models import imported, tables, train
from tests.prediction.test_module import assert_matches_predict, get_edge_index


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        ("shadow:batch_size=16", {"inductive": True, "layer": "gat"}),
        ("asgcn:samples=20", {"inference": "sampled"}),
        ("fastgcn-is", {"inference": "sampled", "inductive": True}),
        ("mlp", {"correct_and_smooth": True, "inductive": True}),
        ("shadow", {"correct_and_smooth": True}),
        ("label-propagation", {"inductive": True}),
        ("label-propagation", {"correct_and_smooth": True}),
    ],
)
def test_predict_and_the_module_give_the_runs_probabilities(path, pets, spec, options):
    result = train(path, pets, spec, metric="roc-auc", epochs=2, **options)
    test = make_split(pets, "random").test
    probabilities = predict(path, pets, "probabilities").set_index("id").iloc[test]
    area = roc_auc_score(pets.labels[test], probabilities, multi_class="ovr")
    assert 100 * area == pytest.approx(result.test_score, abs=1e-9)
    if "correct_and_smooth" not in options and spec != "label-propagation":
        module, x = load_model(path, dataset=pets), torch.tensor(pets.features)
        assert_matches_predict(module, path, pets, x, get_edge_index(pets))


def test_a_model_that_reads_labels_refuses_another_graph_and_is_passed_over(tmp_path, pets):
    other = imported(tmp_path / "other", *tables(90))
    smoothed, plain = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    train(smoothed, pets, "gcn", correct_and_smooth=True)
    train(plain, pets, "mlp", epochs=1)
    with pytest.raises(UsageError, match="training labels"):
        predict(smoothed, other)
    assert predict(tmp_path, other).attrs["model"] == str(plain)
    assert predict(tmp_path, pets).attrs["model"] == str(smoothed)
    logits = load_model(smoothed, dataset=pets)(torch.tensor(pets.features), get_edge_index(pets))
    expected = predict(smoothed, pets, "probabilities").drop(columns="id")
    np.testing.assert_allclose(logits.softmax(1), expected, atol=1e-5)
