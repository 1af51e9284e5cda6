from dataclasses import replace

import numpy as np
import pytest

from harness.data import compute_facts, list_catalogue, load_dataset
from harness.data.synthetic import SYNTHETIC
from harness.errors import UsageError
from tests.data.helpers import adjacency


def nearest_mean_accuracy(x, graph):
    train, test, y = graph.public.train, graph.public.test, graph.labels
    means = np.array([x[train][y[train] == c].mean(axis=0) for c in range(graph.num_classes)])
    return ((x[test] @ means.T - (means**2).sum(axis=1) / 2).argmax(axis=1) == y[test]).mean()


@pytest.mark.parametrize("name", SYNTHETIC)
def test_edges_matter_and_degrees_are_heavy_tailed(name):
    recipe = SYNTHETIC[name]
    shrink = max(1, recipe.nodes // 10_000)
    sizes = {size: getattr(recipe, size) // shrink for size in ("nodes", "edges", "train", "valid")}
    sizes["train"] = max(sizes["train"], 30 * recipe.classes if recipe.test else 0)
    sizes["edges"] = min(sizes["edges"], 300_000)
    graph = replace(recipe, **sizes).generate(name)
    facts = compute_facts(graph)
    assert facts["synthetic"] and "synthetic" in list_catalogue()[name]
    assert facts["edges"] == pytest.approx(sizes["edges"], rel=0.01)
    assert (facts["features"], facts["classes"]) == (recipe.features, recipe.classes)
    assert facts["max_degree"] > 10 * facts["median_degree"]
    assert np.mean(graph.labels[1:] == graph.labels[:-1]) < 0.25  # Ids are shuffled.

    edges, x = adjacency(graph), graph.features.astype(np.float32)
    smoothed = (edges @ x + x) / (edges.sum(axis=1) + 1)[:, None]
    assert nearest_mean_accuracy(x, graph) + 0.15 < nearest_mean_accuracy(smoothed, graph) < 0.97


def test_the_seed_fixes_the_graph():
    demo = SYNTHETIC["demo"]
    assert demo.generate("demo").digest == load_dataset("demo").digest
    assert replace(demo, seed=1).generate("demo").digest != load_dataset("demo").digest


def test_a_fraction_scales_the_nodes_the_edges_and_the_split():
    graph = load_dataset("Synthetic-Papers@1e-4")
    assert (graph.name, graph.num_nodes) == ("synthetic-papers@0.0001", 11_106)
    assert graph.num_edges == pytest.approx(161_569, rel=0.01)
    assert [len(ids) for ids in graph.public.parts.values()] == [121, 13, 22]
    assert (graph.labels >= 0).sum() == 156 and graph.synthetic
    assert (graph.features.dtype, graph.features.shape[1]) == (np.float16, 128)


@pytest.mark.parametrize(
    "name", ["cora@0.5", *(f"demo@{x}" for x in ("", "0", "2", "nan", "0.01"))]
)
def test_an_invalid_fraction_is_refused(name):
    with pytest.raises(UsageError, match="fraction"):
        load_dataset(name)
