"""Labels and splits are inferred with certainty, or import asks."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from harness.errors import UsageError
from tests.data.helpers import ids

SIZE = 60
NODES = np.arange(SIZE)
CLASSES = NODES % 3
NAN = np.nan


@pytest.fixture
def run(import_files):
    """Imports a ring whose node table has `columns`, each repeated to fill it."""

    def run(columns, **options):
        table = {"id": NODES, "noise": np.sin(NODES)}
        table |= {name: np.resize(np.array(cells, object), SIZE) for name, cells in columns.items()}
        edges = pd.DataFrame({"source": NODES, "target": np.roll(NODES, 1)})
        return import_files(nodes=pd.DataFrame(table).to_csv(index=False), edges=edges, **options)

    return run


@pytest.mark.parametrize("value", ["-1", "unknown", "NA", "?"])
def test_a_label_that_may_mean_unlabelled_is_asked_about(run, value):
    columns = {"label": ["0", "1", value]}
    with pytest.raises(UsageError, match=r"\(20 of 60 rows\).*--missing-label"):
        run(columns)
    assert run(columns, missing_label=value).dataset.labels[:3].tolist() == [0, 1, -1]
    assert run(columns, missing_label="").dataset.num_classes == 3


@pytest.mark.parametrize(
    ("cells", "names"),
    [
        ([-1, 1], ("-1", "1")),
        (["Paris", "Paris, Texas", "Rome"], ("Paris", "Paris, Texas", "Rome")),
        (["Paris, France", "Lyon, France"], ("Lyon, France", "Paris, France")),
        (["R&amp;D", "Sales"], ("R&amp;D", "Sales")),
        (
            ["Café bar", "cafe\u0301  Bar", "Café bar", "ｏｋ", "ok", "ok", "ok."],
            ("Café bar", "ok"),
        ),
        (["[1, 0]", "[0, 1]"], ("0", "1")),
    ],
)
def test_each_cell_is_one_class(run, cells, names):
    graph = run({"label": cells}).dataset
    assert graph.class_names == names and not graph.multilabel and graph.labels.min() == 0


@pytest.mark.parametrize("cell", ["a|b", "a; b", "a,b", "['a', 'b']"])
def test_a_cell_may_hold_several_labels(run, cell):
    graph = run({"label": [cell, "[b]" if "[" in cell else "b", ""]}).dataset
    np.testing.assert_array_equal(graph.labels[:3], [[1, 1], [0, 1], [NAN, NAN]])


def test_an_uncertain_separator_is_asked_about(run):
    columns = {"label": ["a;b", "c;d"]}
    with pytest.raises(UsageError, match="--label-separator"):
        run(columns)
    assert run(columns, label_separator="").dataset.class_names == ("a;b", "c;d")
    assert run(columns, label_separator=";").dataset.labels.shape == (SIZE, 4)


def test_one_hot_columns_are_one_label_and_no_features(run):
    columns = {f"label_{name}": index == CLASSES for index, name in enumerate("abc")}
    graph = run(columns).dataset
    assert (graph.class_names, graph.features.shape[1]) == (("a", "b", "c"), 1)
    assert graph.labels.tolist() == CLASSES.tolist()
    assert run(columns, multilabel=True).dataset.multilabel
    columns = {name.replace("label", "is"): cells for name, cells in columns.items()}
    assert run(columns, label="is_c").dataset.features.shape[1] == 1
    assert run(columns, label="is_b").dataset.features.shape[1] == 1
    assert run(columns, label="is_*").dataset.labels.tolist() == CLASSES.tolist()


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"churned": [0, 1], "age": range(20, 45)}, "--label among column 'churned'"),
        ({"churned": [0, 1], "country": list("abc")}, "--label among columns 'churned', 'country'"),
        ({"age": range(20, 35)}, "choose with --label"),
        ({"label": ["Arts, Music", "Music", "Sport"]}, "--label-separator"),
        ({"Label": [f"Stop {node}" for node in NODES]}, "60 different values in 60"),
        ({"target": range(25)}, "like a regression target"),
        ({"target": NODES / 7}, "regression is not supported"),
    ],
)
def test_an_uncertain_label_is_refused(run, columns, message):
    with pytest.raises(UsageError, match=message):
        run(columns)


def test_dummies_of_the_label_are_no_features(run, import_files):
    assert run({"label": list("abc"), "label_a": [1, 0, 0]}).dataset.features.shape[1] == 1
    rows = np.column_stack([NODES, NODES**2, np.eye(3, dtype=int)[CLASSES]])
    graph = import_files(nodes=pd.DataFrame(rows).to_csv(index=False, header=False), edges="2,3\n")
    assert graph.dataset.labels.tolist() == CLASSES.tolist()


def test_the_label_may_be_unnamed_or_confirmed(run):
    assert run({"kind": list("abc")}).dataset.num_classes == 3
    assert run({"target": range(25)}, categorical_column="target").dataset.num_classes == 25


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("id,label\n2,b\n0,a\n", [0, -1, 1]),
        ("2 b\n0 a\n", [0, -1, 1]),
        (("y.json", '{"2": "b", "0": "a"}'), [0, -1, 1]),
        (pd.Series(["b", "a"], index=[2, 0]), [0, -1, 1]),
        ("id,tag\n0,a\n2,b\n0,b\n", [[1, 1], [NAN, NAN], [0, 1]]),
        ("id,a,b\n0,1,1\n2,,0\n", [[1, 1], [NAN, NAN], [NAN, 0]]),
        (sp.csr_array(np.resize([[1, 1], [0, 0], [0, 1]], (SIZE, 2))), [[1, 1], [0, 0], [0, 1]]),
    ],
    ids=range(7),
)
def test_labels_may_have_their_own_file(run, labels, expected):
    graph = run({"colour": list("xy")}, labels=labels).dataset
    np.testing.assert_array_equal(graph.labels[:3], expected)
    assert graph.features.shape[1] == 3


def test_a_value_may_mark_unknown_entries_of_a_matrix(run):
    labels = np.resize([[1, -1], [1, 1]], (SIZE, 2))
    graph = run({}, labels=labels, missing_label=-1).dataset
    np.testing.assert_array_equal(graph.labels[:2], [[1, NAN], [1, 1]])


def test_a_row_for_each_label(import_files):
    graph = import_files(nodes="id,label\n0,a\n1,b\n0,b\n", edges="0,1\n").dataset
    assert graph.labels.tolist() == [[1, 1], [0, 1]]
    files = {"nodes": "id,size,label\n0,.5,a\n1,.7,b\n0,.5,b\n", "edges": "0,1\n"}
    with pytest.raises(UsageError, match="give --multilabel"):
        import_files(**files)
    assert import_files(**files, multilabel=True).dataset.labels.tolist() == [[1, 1], [0, 1]]


def test_a_temporal_split_keeps_equal_times_together(run):
    days = pd.Timestamp("2024-01-31") - pd.to_timedelta(NODES // 2, "D")
    imported = run({"day": days.strftime("%d/%m/%Y"), "label": CLASSES}, time_column="day")
    assert ids(imported.dataset.public) == [[*range(24, 60)], [*range(12, 24)], [*range(12)]]
    assert imported.dataset.features.shape[1] == 1


def test_validation_nodes_are_taken_from_training(run):
    imported = run({"subset": np.where(NODES < 45, "train", "test"), "label": CLASSES})
    train, valid, test = ids(imported.dataset.public)
    assert test == [*range(45, 60)] and sorted(train + valid) == [*range(45)]
    assert np.bincount(CLASSES[valid]).tolist() == [3, 3, 3]


def test_classes_that_a_split_leaves_out_are_reported(run):
    notes = run({"split": ["train", "valid", "test", "test"], "label": list("abba")}).notes
    assert "Classes with no training node in the split: 'b'" in notes
    notes = run({"label": ["rare", *["a", "b"] * 30]}).notes
    assert "Classes with no test node in the split: 'rare'" in notes
