"""Link prediction through the Python calls: splits, records, tuning and recommendations."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import harness
from harness import UsageError
from harness.data.link_split import make_link_split, read_link_split
from harness.plugin.registry import Registry
from harness.prediction import links
from harness.training.predictor import prepare_predictor
from harness.training.protocol import Protocol
from harness.training.saved_model import read_model
from harness.training.task import create_link_task
from tests.in_process import InProcess
from tests.links import DATASET, EDGES, FEATURES, NUM_NODES, SPLIT, create_link_dataset, to_pair_set

HEURISTICS = ["common-neighbours", "adamic-adar", "resource-allocation"]
NAMES = np.array([f"n{index}" for index in range(NUM_NODES)])


@pytest.fixture
def options(monkeypatch, tmp_path):
    InProcess(monkeypatch)
    monkeypatch.setattr("harness.training.experiment._warm_up", lambda *arguments: None)
    return {"task": "link", "seeds": 1, "epochs": 1, "out": tmp_path / "runs", "progress": False}


def test_the_random_split_is_seeded_and_its_negatives_are_non_edges():
    edges, parts = to_pair_set(EDGES), [to_pair_set(pairs) for pairs in vars(SPLIT).values()]
    assert list(map(len, parts)) == [len(edges) // 20] * 2 + [len(edges) // 10] * 2
    assert len(set.union(*parts)) == sum(map(len, parts))
    assert parts[0] | parts[2] <= edges and not (parts[1] | parts[3]) & edges
    assert np.array_equal(make_link_split(DATASET, "random", 0).test_neg, SPLIT.test_neg)
    assert to_pair_set(make_link_split(DATASET, "random", 1).test_pos) != parts[2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"test_neg": None}, "test_neg is absent"),
        ({"test_pos": SPLIT.valid_pos[:, ::-1]}, "must be disjoint"),
        ({"test_pos": SPLIT.test_pos.T}, "test_pos must have shape"),
        ({"valid_neg": np.ones((2, 5, 2), int)}, "valid_neg must have shape"),
        ({"valid_neg": np.array([[0, NUM_NODES]])}, "ids run from 0 to 59"),
        ({"valid_pos": np.array([[1, 1]])}, "holds a loop"),
        ({"valid_pos": np.array([None, 1])}, "plain arrays"),
    ],
)
def test_a_bad_split_file_is_refused(tmp_path, changes, message):
    arrays = {name: x for name, x in (vars(SPLIT) | changes).items() if x is not None}
    np.savez(tmp_path / "split.npz", **arrays)
    with pytest.raises(UsageError, match=f"split.npz: .*{message}"):
        read_link_split(tmp_path / "split.npz", DATASET)


def test_a_split_file_has_the_users_ids(tmp_path):
    np.savez(tmp_path / "split.npz", **{name: NAMES[x] for name, x in vars(SPLIT).items()})
    split = read_link_split(tmp_path / "split.npz", create_link_dataset(node_ids=NAMES))
    assert all(map(np.array_equal, vars(split).values(), vars(SPLIT).values()))


def test_an_imported_edge_table_is_split_by_each_edges_earliest_time(tmp_path, options):
    days = np.arange(len(EDGES))
    edges = pd.DataFrame({"a": NAMES[EDGES[:, 0]], "day": days, "b": NAMES[EDGES[:, 1]]})
    repeat = pd.DataFrame({"a": edges.b[:1], "day": len(EDGES), "b": edges.a[:1]})
    nodes = pd.DataFrame({"id": NAMES, "size": FEATURES[:, 0]})
    edges = pd.concat([repeat, edges], ignore_index=True)
    imported = harness.import_graph(
        tmp_path / "graph", edges=edges, nodes=nodes, no_labels=True, time_column="day"
    )
    split = imported.dataset.link_split
    train_end, valid_end = round(0.85 * len(EDGES)), round(0.9 * len(EDGES))
    assert to_pair_set(split.valid_pos) == to_pair_set(EDGES[train_end:valid_end])
    assert to_pair_set(split.test_pos) == to_pair_set(EDGES[valid_end:])
    runs = harness.run(imported.directory, "adamic-adar", **options)
    assert runs[["split", "status"]].values.tolist() == [["public", "ok"]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task": "links"}, "task"),
        ({"metric": "accuracy"}, "does not score links"),
        ({"metric": "hits@0"}, "does not score links"),
        ({"inductive": True}, "inductive needs --task node"),
        ({"split": "public"}, "has no link split"),
        ({"link_split": "absent.npz"}, "cannot read"),
        ({"task": "node", "metric": "mrr"}, "needs --task link"),
        ({"task": "node", "decoder_layers": 0}, "decoder_layers needs --task link"),
        ({"task": "node", "methods": "adamic-adar"}, "adamic-adar needs --task link"),
    ],
)
def test_a_mistaken_request_is_refused(options, changes, message):
    with pytest.raises(UsageError, match=message):
        harness.run(DATASET, **options | changes)


def test_the_heuristics_are_defaults_for_links_only():
    node, link = ({m.name for m in Registry(task=task).select()} for task in ("node", "link"))
    assert link - node == set(HEURISTICS) and node - link == {"label-propagation"}


def test_link_and_node_runs_have_separate_keys_and_sections(options):
    y = np.arange(NUM_NODES) % 2
    data = harness.Dataset.from_arrays("both", x=FEATURES, y=y, edge_index=EDGES.T, notes=[])
    link = harness.run(data, ["mlp", "adamic-adar"], metric="roc-auc", **options)
    node = harness.run(data, "mlp", metric="roc-auc", **options | {"task": "node"})
    assert list(link.task) == ["link"] * 2 and node.key[0] != link.key[0]
    assert set(link.status) == {"ok"} and link.constant_test_score[0] == 50
    assert list(harness.table(options["out"]).seeds) == [1] * 3
    assert len({key.records[0].identity.section for key in [*link.key, *node.key]}) == 2


def test_a_method_without_a_network_can_classify_nodes(options):
    @harness.register("parity", tasks=["node"])
    @dataclass
    class Parity(harness.Method):
        claim = "exact"

        def predict_targets(self, targets, train):
            assert torch.equal(train.nodes % 2, train.labels)
            return torch.eye(2)[targets % 2]

    y = np.arange(NUM_NODES) % 2
    data = harness.Dataset.from_arrays("parity", x=FEATURES, y=y, edge_index=EDGES.T, notes=[])
    assert harness.run(data, Parity, **options | {"task": "node"}).test_score[0] == 100


def test_tuning_keeps_the_task_and_the_split_in_its_winners(tmp_path, options):
    np.savez(tmp_path / "fixed.npz", **vars(SPLIT))
    search = {"trials": 2, "confirm_seeds": 0, "link_split": tmp_path / "fixed.npz"}
    tuned = harness.tune(DATASET, ["mlp", "adamic-adar"], **options | search)
    assert set(tuned.status) == {"ok"} and set(tuned.dataset) == {"links@links-fixed"}
    trials = pd.read_csv(options["out"] / "trials.csv")
    assert list(trials.method) == ["mlp", "mlp", "adamic-adar"]
    again = harness.run(
        experiment=options["out"] / "winners.toml", out=options["out"], dry_run=True
    )
    assert list(again.status) == ["ok"] * 2


@pytest.mark.parametrize(
    ("spec", "decoder_layers"), [("graphsage", 0), ("sgc", 2), ("common-neighbours", 0)]
)
def test_predict_recommends_the_best_non_neighbours(monkeypatch, options, spec, decoder_layers):
    monkeypatch.setattr(links, "MAX_CHUNK_PAIRS", 25 * NUM_NODES)
    data, out = create_link_dataset(node_ids=NAMES), options["out"]
    harness.run(data, spec, save_model=True, decoder_layers=decoder_layers, **options)
    adjacency = np.zeros((NUM_NODES, NUM_NODES))
    adjacency[*EDGES.T] = adjacency[*EDGES.T[::-1]] = 1
    if spec == "common-neighbours":
        scores = adjacency @ adjacency
    else:
        z = harness.predict(out, data, "embeddings").set_index("id").to_numpy()
        scores = z @ z.T
    frame = harness.predict(out, data, "links", top_k=3)
    if decoder_layers:
        weights = read_model(Path(frame.attrs["model"])).weights
        first, first_bias, last, last_bias = (
            weights[f"decoder.linears.{i}.{name}"].numpy()
            for i in "01"
            for name in ("weight", "bias")
        )
        scores = (((z[:, None] * z) @ first + first_bias).clip(min=0) @ last + last_bias)[..., 0]
    scores[adjacency + np.eye(NUM_NODES) > 0] = -np.inf
    assert list(frame.id) == list(NAMES.repeat(3)) and list(frame["rank"][:4]) == [1, 2, 3, 1]
    assert np.allclose(frame.score, -np.sort(-scores)[:, :3].ravel(), atol=1e-5)
    src, dst = (frame[column].str[1:].astype(int) for column in ("id", "neighbour"))
    assert np.allclose(frame.score, scores[src, dst], atol=1e-5)
    named = harness.predict(out, data, "links", top_k=1000, nodes=["n9", "n2"])
    assert list(named.id) == [f"n{i}" for i in (9, 2) for _ in range(np.isfinite(scores[i]).sum())]
    for arguments, message in [
        ({"output": "links", "nodes": "absent"}, "not a node id"),
        ({"output": "links", "top_k": 0}, "top_k"),
        ({"output": "classes"}, "--output links"),
    ]:
        with pytest.raises(UsageError, match=message):
            harness.predict(out, data, **arguments)


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("negatives", "metric", "expected"),
    [
        ("random", "mrr", [28.34, 29.37, 27.61]),
        ("random", "roc-auc", [67.49, 67.49, 67.48]),
        ("hard", "mrr", [8.42, 10.82, 10.84]),
        ("hard", "hits@10", [18.68, 22.20, 22.86]),
    ],
)
def test_the_heuristics_give_the_published_citeseer_scores(negatives, metric, expected):
    path = Path(os.environ["GNN_HARNESS_DATA"], "links", f"citeseer_{negatives}.npz")
    if not path.exists():
        pytest.skip(f"{path} is absent")
    data = harness.load_dataset("citeseer")
    task, test = create_link_task(data, read_link_split(path, data), metric, Protocol())
    methods = Registry(task="link").select(HEURISTICS)
    predictors = (prepare_predictor(m, task.full_view.graph, task.train, 0) for m in methods)
    assert [round(task.score_predictor(predict, test), 2) for predict in predictors] == expected
