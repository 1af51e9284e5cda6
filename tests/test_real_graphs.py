"""Default models on real graphs. The bounds catch a regression; results/ holds the figures."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import harness

pytestmark = pytest.mark.real_data
FAMILIES = ["graphsage", "fastgcn-is", "vrgcn", "clustergcn", "sgc"]


def test_every_method_and_the_scaffold_learn_cora(tmp_path):
    plugin = harness.new_method("scaffold", tmp_path)
    runs = harness.run("cora", "all", plugins=plugin, seeds=1, epochs=40, out=tmp_path)
    scores = runs.set_index("method").valid_score
    assert 50 < scores.pop("mlp") < 70
    assert 65 < scores.pop("label-propagation") < 75
    assert "scaffold" in scores and (scores > 76).all(), scores


def test_label_propagation_gives_the_leaderboards_score_on_arxiv(tmp_path):
    runs = harness.run("ogbn-arxiv-structure", "label-propagation", seeds=1, out=tmp_path)
    assert runs.test_score[0] == pytest.approx(68.32, abs=0.05)


def test_every_family_learns_facebook_whatever_the_units_of_its_columns(tmp_path):
    raw = Path(os.environ["GNN_HARNESS_DATA"], "plain/facebook_page_page")
    if not raw.is_dir():
        pytest.skip("the Facebook page-page files are absent")
    graph = harness.import_graph(
        tmp_path / "facebook",
        edges=raw / "facebook_edges.csv",
        nodes=raw / "facebook_target.csv",
        features=raw / "facebook.json",
    ).dataset
    units = 10 ** np.random.default_rng(0).uniform(-3, 3, graph.features.shape[1])
    features = scipy.sparse.csr_array(graph.features.multiply(units), dtype=np.float32)
    runs = harness.run(
        replace(graph, features=features), FAMILIES, seeds=1, epochs=10, out=tmp_path
    )
    majority = 100 * np.bincount(graph.labels).max() / graph.num_nodes
    assert (runs.valid_score > majority + 50).all(), runs.valid_score
