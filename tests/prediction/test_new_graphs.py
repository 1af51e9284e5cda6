import json

import numpy as np
import pandas as pd
import pytest

import harness
from harness import UsageError, predict
from tests.prediction.models import imported, tables, train


def chances(model, dataset):
    return predict(model, dataset, "probabilities").set_index("id").sort_index().to_numpy()


def test_rows_and_columns_may_come_in_another_order_without_labels(model, pets, tmp_path):
    nodes, edges = tables()
    nodes = nodes.assign(extra=1.5)[["id", "colour", "extra", "age", "weight"]][::-1]
    graph = imported(tmp_path / "new", nodes.rename(columns=str.upper), edges, no_labels=True)
    assert chances(model, graph) == pytest.approx(chances(model, pets), abs=1e-5)
    assert harness.info(graph)["labelled"].tolist() == [0]
    with pytest.raises(UsageError, match="new has no labels"):
        harness.run(graph, out=tmp_path / "runs")


@pytest.mark.parametrize("label", ["", "dog"])
def test_categories_and_classes_may_be_missing_or_new(path, pets, tmp_path, label, caplog):
    train(path, pets, "mlp")
    nodes, edges = tables()
    known = (nodes["colour"] != "blue").to_numpy()
    new = nodes.replace({"blue": "amber"}).assign(label=label)
    found = chances(path, imported(tmp_path / "new", new, edges))
    assert found[known] == pytest.approx(chances(path, pets)[known], abs=1e-5)
    assert "'amber'" in caplog.text
    blank = imported(tmp_path / "blank", nodes.replace({"blue": ""}), edges)
    assert found == pytest.approx(chances(path, blank), abs=1e-5)


@pytest.mark.parametrize("spell", [int, "word{}".format])
def test_feature_ids_are_matched_by_name(path, tmp_path, spell):
    nodes, edges = tables()

    def graph(name, words):
        file = tmp_path / f"{name}.json"
        file.write_text(json.dumps({id: list(map(spell, words(int(id)))) for id in nodes["id"]}))
        return imported(tmp_path / name, nodes[["id", "label"]], edges, features=file)

    old = graph("old", lambda n: [n % 30])
    train(path, old, "mlp")
    new = graph("new", lambda n: [n % 30, 100] if n % 30 > 4 else [])
    kept = np.arange(len(nodes)) % 30 > 4
    assert chances(path, new)[kept] == pytest.approx(chances(path, old)[kept], abs=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda nodes: nodes.drop(columns="age"), "needs the feature column 'age'"),
        (lambda nodes: nodes.assign(colour=0.5), "'colour', such as '0.5'"),
        (lambda nodes: nodes.assign(colour="pink"), "none of the categories in column 'colour'"),
        (lambda nodes: nodes.assign(Age=0.5), "two feature columns are named 'age'"),
    ],
)
def test_columns_that_cannot_be_matched_are_named(model, tmp_path, change, message):
    nodes, edges = tables()
    with pytest.raises(UsageError, match=message):
        predict(model, imported(tmp_path / "new", change(nodes), edges))


def test_a_featureless_model_serves_its_graph_grown_and_no_other(path, tmp_path):
    nodes, edges = tables()
    nodes = nodes[["id", "label"]]
    early = edges[(edges < "090").all(axis=1)]
    train(path, imported(tmp_path / "old", nodes[:90], early), inductive=True, epochs=40)
    grown = imported(tmp_path / "grown", nodes[["id"]][::-1], edges, no_labels=True)
    late = pd.merge(predict(path, grown), nodes[90:])
    assert (late["class"] == late["label"]).mean() > 0.7
    other = edges.assign(target=np.roll(edges["target"], 1))
    with pytest.raises(UsageError, match="lacks most of that graph's edges"):
        predict(path, imported(tmp_path / "other", nodes, other))


def build_mixed_tables():
    nodes, edges = tables()
    rows = np.arange(len(nodes))
    return nodes.assign(
        age=nodes["age"].where(rows % 10 > 0),
        seen=1_700_000_000 + rows**2,
        day=pd.Timestamp("2024-01-01") + pd.to_timedelta(rows, "D"),
        room=np.where(rows < 30, rows % 4, np.char.add("A", (rows % 5).astype(str))),
        bio=[
            f"likes {kind} and toy{row % 7} very much" for row, kind in enumerate(nodes["colour"])
        ],
    ), edges


@pytest.mark.parametrize("rows", [[1], [0], [7, 3, 20, 11], range(119, -1, -1)], ids=str)
def test_the_models_column_types_apply_whatever_a_new_table_suggests(path, tmp_path, rows):
    nodes, edges = build_mixed_tables()
    graph = imported(tmp_path / "old", nodes, edges)
    kinds = ["numbers", "numbers", "categories", "numbers", "dates", "categories", "text"]
    assert [column.kind for column in graph.columns] == kinds
    train(path, graph, "mlp")
    new = imported(tmp_path / "new", nodes.iloc[list(rows)], edges[:0], no_labels=True)
    assert chances(path, new) == pytest.approx(chances(path, graph)[sorted(rows)], abs=1e-5)


def test_a_number_that_is_first_missing_in_prediction_gets_the_training_mean(path, pets, tmp_path):
    train(path, pets, "mlp")
    nodes, edges = tables()
    mean = nodes["age"][harness.data.make_split(pets, "random").train].mean()
    filled, blank = (
        imported(
            tmp_path / name, nodes.assign(age=nodes["age"].where(nodes.index > 9, value)), edges
        )
        for name, value in (("filled", mean), ("blank", np.nan))
    )
    assert chances(path, blank) == pytest.approx(chances(path, filled), abs=1e-5)


@pytest.mark.parametrize("spec", ["graphsage-rwr", "graphsage:aggregator=lstm", "gcn"])
def test_a_prediction_does_not_depend_on_the_order_of_the_rows(spec, pets, tmp_path):
    train(path := tmp_path / "model.safetensors", pets, spec)
    shuffled = imported(
        tmp_path / "shuffled", *(x.sample(frac=1, random_state=0) for x in tables())
    )
    expected, actual = (
        harness.predict(path, graph, "probabilities").set_index("id").sort_index()
        for graph in (pets, shuffled)
    )
    pd.testing.assert_frame_equal(actual, expected, atol=1e-5)


def test_predict_computes_in_the_models_precision(pets, tmp_path):
    def predict_untrained(precision):
        train(path := tmp_path / f"{precision}.safetensors", pets, lr=0, precision=precision)
        return harness.predict(path, pets, "probabilities").drop(columns="id")

    difference = (predict_untrained("bfloat16") - predict_untrained("float32")).abs().max(axis=None)
    assert 1e-4 < difference < 0.05
