from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file
from sklearn.metrics import f1_score, roc_auc_score
from torch_geometric.data import Data
from typer.testing import CliRunner

import harness
from harness import Dataset, UsageError, predict
from harness.cli import app
from harness.data import make_split
from harness.plugin.registry import Registry
from harness.training.saved_model import read_model
from tests.data.helpers import adjacency
from tests.prediction.models import imported, tables, train
from tests.trainers import METHODS

VERSION1 = Path(__file__).with_name("version1")
VARIANTS = ["graphsage:aggregator=lstm", "graphsage:aggregator=max", "vrgcn:estimator=cvd"]


def accuracy(frame, dataset):
    test = make_split(dataset, "random").test
    right = frame["class"].to_numpy()[test] == np.array(dataset.class_names)[dataset.labels[test]]
    return 100 * int(right.sum()) / len(test)


@pytest.mark.parametrize("inductive", [False, True])
@pytest.mark.parametrize("spec", [*METHODS, *VARIANTS])
def test_every_method_gives_its_test_score_without_prepare(
    path, pets, spec, inductive, monkeypatch
):
    result = train(path, pets, spec, inductive, norm="batch" if inductive else "none")
    if spec != "shadow":  # It samples in evaluation too.
        monkeypatch.setattr(Registry().methods[spec.partition(":")[0]], "prepare", None)
    assert accuracy(predict(path, pets), pets) == result.test_score
    assert len(predict(path, pets, "embeddings")) == pets.num_nodes


def test_probabilities_give_the_records_roc_auc(path, pets):
    result = train(path, pets, metric="roc-auc")
    test = make_split(pets, "random").test
    chances = predict(path, pets, "probabilities").set_index("id").iloc[test]
    assert list(chances) == ["probability_=cat", "probability_NA", "probability_dog"]
    area = roc_auc_score(pets.labels[test], chances, multi_class="ovr")
    assert 100 * area == pytest.approx(result.test_score, abs=1e-9)


def test_embeddings_are_what_the_last_layer_reads(path, pets):
    for spec, width in ("mlp", 8), ("sgc", 5):
        train(path, pets, spec)
        embeddings = predict(path, pets, "embeddings").set_index("id").to_numpy()
        chances = predict(path, pets, "probabilities").set_index("id").to_numpy()
        (weight,) = (w for w in read_model(path).weights.values() if w.shape == (width, 3))
        logits = embeddings @ weight.numpy()
        bias = np.log(chances) - logits
        assert np.ptp(bias - bias[:, :1], axis=0) == pytest.approx(0, abs=1e-4)


def test_several_labels_are_joined_as_import_reads_them(path, tmp_path):
    nodes, edges = tables()
    nodes["label"] += np.where(nodes["weight"] > 1, "|heavy", "")
    graph = imported(tmp_path / "tagged", nodes, edges)
    result = train(path, graph, epochs=40)
    test = make_split(graph, "random").test
    cells = predict(path, graph)["classes"][test]
    marks = [[name in cell.split("|") for name in graph.class_names] for cell in cells]
    assert result.test_score > 0
    assert 100 * f1_score(graph.labels[test], marks, average="micro") == pytest.approx(
        result.test_score
    )


def test_a_data_object_needs_no_labels(path, pets):
    edges = np.array(adjacency(pets).nonzero())
    graph = Dataset.from_arrays("bare", x=pets.features, y=pets.labels, edge_index=edges)
    result = train(path, graph)
    frame = predict(path, Data(torch.tensor(pets.features), torch.tensor(edges)))
    assert accuracy(frame, graph) == result.test_score
    with pytest.raises(UsageError, match="'x' holds numbers of width 4"):
        predict(path, Data(torch.tensor(pets.features[:, :4]), torch.tensor(edges)))


@pytest.mark.parametrize("version", ["version1", "version2"])
def test_files_of_each_format_open_and_predict(version):
    directory = Path(__file__).with_name(version)
    graph = directory / "synthetic-pets"
    frame = predict(directory / "model.safetensors", graph, "probabilities")
    expected = pd.read_csv(directory / "probabilities.csv", dtype={"id": str})
    pd.testing.assert_frame_equal(frame, expected, atol=1e-5)
    assert harness.info(graph)[["nodes", "synthetic"]].values.tolist() == [[15, True]]


def test_a_format_1_model_predicts_on_a_new_import(tmp_path):
    old = harness.load_dataset(VERSION1 / "synthetic-pets")
    weight, age, *_ = old.features.T
    colour = np.array(["Blue", "grey", "red"])[old.features[:, 2:].argmax(axis=1)]
    nodes = pd.DataFrame({"id": old.node_ids, "colour": colour, "age": age, "weight": weight})
    edges = pd.DataFrame(old.node_ids[np.transpose(adjacency(old).nonzero())], columns=["a", "b"])
    new = imported(tmp_path / "new", nodes, edges, no_labels=True)
    frames = [
        predict(VERSION1 / "model.safetensors", graph, "probabilities") for graph in (new, old)
    ]
    pd.testing.assert_frame_equal(*frames, atol=1e-5)


def test_the_command_keeps_ids_and_guards_formulas():
    line = ["predict", VERSION1 / "model.safetensors", "--dataset", VERSION1 / "synthetic-pets"]
    rows = CliRunner().invoke(app, list(map(str, line))).stdout.splitlines()
    assert rows[0] == "id,class" and rows[1].startswith("000,")
    assert {row.split(",")[1] for row in rows[1:]} == {"'=cat", "NA", "dog"}


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: b"",
        lambda whole: whole[:-9],
        lambda whole: whole[:-1] + bytes([whole[-1] ^ 1]),
        lambda whole: whole.replace(b"dog", b"fog"),
    ],
)
def test_a_damaged_model_is_refused(model, path, pets, damage):
    path.write_bytes(damage(model.read_bytes()))
    with pytest.raises(UsageError, match="is damaged"):
        predict(path, pets)


@pytest.mark.parametrize(
    ("metadata", "message"), [({"format_version": "3"}, "format 3.*upgrade"), (None, "not written")]
)
def test_other_files_are_refused(path, pets, metadata, message):
    save_file({"w": torch.ones(1)}, path, metadata)
    with pytest.raises(UsageError, match=message):
        predict(path, pets)


def test_a_folder_gives_its_best_model_among_comparable_ones(tmp_path, pets):
    with pytest.raises(UsageError, match="--save-model"):
        predict(tmp_path, pets)
    poor, good = tmp_path / "z.safetensors", tmp_path / "a.safetensors"
    assert train(poor, pets, "mlp", lr=0).valid_score < train(good, pets, epochs=30).valid_score
    assert predict(tmp_path, pets).attrs["model"] == str(good)
    assert predict(tmp_path, pets, method="mlp").attrs["model"] == str(poor)
    train(poor, pets, metric="roc-auc")
    with pytest.raises(UsageError, match="name one file"):
        predict(tmp_path, pets)
