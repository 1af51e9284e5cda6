import gzip
import io
import json
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest
import scipy.sparse as sp

from harness.data import import_graph, load_dataset
from harness.errors import UsageError
from tests.data.helpers import arcs, both_ways, dense, ids, real_data

NODES = "id,size,colour,label\n007,1.5,red,cat\n7,-2,blue,NA\nZoë,30,red,cat\n#x,4,blue,\n"
EDGES = "source,target\n007,7\n7,007\n7,Zoë\n7,Zoë\n#x,#x\n"
FEATURES = [[1.5, 0, 1], [-2, 1, 0], [30, 0, 1], [4, 1, 0]]


@pytest.fixture
def run(import_files):
    return partial(import_files, nodes=NODES, edges=EDGES)


def assert_is_the_sample(graph):
    assert graph.node_ids.tolist() == ["007", "7", "Zoë", "#x"]
    assert (graph.class_names, graph.labels.tolist()) == (("NA", "cat"), [1, 0, 1, -1])
    assert graph.features.tolist() == FEATURES
    assert arcs(graph) == both_ways([[0, 1], [1, 2]])


def remove_header(text):
    return text.split("\n", 1)[1]


def test_the_report_says_what_was_done(run):
    imported = run(edges=EDGES.replace("\n", ",2\n").replace("t,2", "t,weight"))
    assert_is_the_sample(load_dataset(imported.directory))
    report = "\n".join(imported.notes)
    for line in [
        "Numeric features: column 'size'",
        "One-hot features: column 'colour'",
        "no weight or attribute: column 'weight'",
        "loops dropped: 1; repeats merged: 1; given both ways: 1; given one way and symmetrised: 1",
        "Isolated nodes: 1; unlabelled nodes: 1",
        "The label 'NA' is a class",
    ]:
        assert line in report


FORMS = {
    "tabs": lambda text: text.replace(",", "\t"),
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "spaces": lambda text: text.replace(",\n", ',""\n').replace(",", "  ").replace("\n", " \n "),
    "spaces before quotes": lambda text: text.replace(",cat", ', "cat"').replace(",7", ', "7"'),
    "padded": lambda text: text.replace(",", " , "),
    "quoted": lambda text: '"' + text.strip().replace(",", '","').replace("\n", '"\n"') + '"',
    "bom and crlf": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n,,,\n  \n"),
    "comments": lambda text: "# made, today\n" + text.replace("\n", '\n# a, "b\n#note\n'),
    "upper-case header": lambda text: text.split("\n")[0].upper() + "\n" + remove_header(text),
    "title": lambda text: "Export of 3 May\n\n" + text,
    "title with a comma": lambda text: "Pets, by owner\n" + text,
    "title with a year": lambda text: "Pets, 2024\n" + text.replace("source,target", "u,v"),
    "padded title": lambda text: "Pets,,,\n" + text,
    "no header": remove_header,
    "title and no header": lambda text: "Pets\n" + remove_header(text),
    "header in a comment": lambda text: "# " + text,
    "delimiter after each row": lambda text: text.replace("\n", ",\n"),
    "unfamiliar header": lambda text: text.replace("id,", "pet,").replace("source,target", "a,b"),
    "carriage returns": lambda text: text.replace("\n", "\r"),
    "excel's separator line": lambda text: "sep=;\n" + text.replace(",", ";"),
    "group names above the header": lambda text: "Details,Values\n" + text,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_text_form_gives_the_same_graph(run, form):
    assert_is_the_sample(run(nodes=FORMS[form](NODES), edges=FORMS[form](EDGES)).dataset)


@pytest.mark.parametrize(
    ("suffix", "convert"),
    [
        (".csv.gz", lambda text: gzip.compress(text.encode())),
        (".parquet", lambda text: read_frame(text).to_parquet()),
        (".xlsx", lambda text: write_workbook(Notes=pd.DataFrame(["x"]), Data=read_frame(text))),
        (".parquet.gz", lambda text: gzip.compress(read_frame(text).to_parquet())),
    ],
)
def test_every_container_gives_the_same_graph(run, suffix, convert):
    assert_is_the_sample(run(nodes=convert(NODES), edges=convert(EDGES), suffix=suffix).dataset)


def read_frame(text):
    return pd.read_csv(io.StringIO(text), keep_default_na=False, na_values=[""])


def write_workbook(**sheets):
    with pd.ExcelWriter(file := io.BytesIO()) as writer:
        for name, frame in sheets.items():
            frame.to_excel(writer, sheet_name=name, index=False, startrow=1)
    return file.getvalue()


def test_sheets_are_found_by_name_or_chosen(tmp_path):
    path = tmp_path / "book.xlsx"
    path.write_bytes(write_workbook(Edges=read_frame(EDGES), Pets=read_frame(NODES)))
    with pytest.raises(UsageError, match=r"choose one as '.*book.xlsx#Edges'"):
        import_graph(tmp_path / "out", edges=path, nodes=path)
    assert_is_the_sample(import_graph(tmp_path / "out", edges=path, nodes=f"{path}#Pets").dataset)


@pytest.mark.parametrize("convert", [lambda frame: frame, lambda frame: frame.set_index("id")])
def test_data_frames_give_the_same_graph(run, convert):
    nodes = convert(read_frame(NODES).astype({"colour": "category"}))
    assert_is_the_sample(run(nodes=nodes, edges=read_frame(EDGES)[::-1]).dataset)


def test_row_numbers_count_skipped_rows(run):
    with pytest.raises(UsageError, match="row 307, column 'target': expected a node id"):
        run(edges=EDGES + "7,007\n\n#note\n" * 100 + "7,\n")


def test_padding_may_start_below_the_sample(run):
    edges = "007 7\n" * 300 + "7   Zoë\n" * 30
    assert_is_the_sample(run(edges=edges).dataset)


def test_parquet_types(run):
    columns = {"id": [10, 20, 30], "vector": [[1, 2], [3, 4], [5, 6]], "flag": [True, False, True]}
    nodes = pd.DataFrame(columns | {"labels": [["a", "b"], ["b"], None]})
    edges = pd.DataFrame({"u": [10.0], "v": [30]})
    graph = run(nodes=nodes.to_parquet(), edges=edges.to_parquet(), suffix=".parquet").dataset
    assert graph.features.tolist() == [[1, 2, 1], [3, 4, 0], [5, 6, 1]]
    np.testing.assert_array_equal(graph.labels, [[1, 1], [0, 1], [np.nan, np.nan]])
    assert arcs(graph) == {(0, 2), (2, 0)}


def test_a_nested_parquet_column_can_be_ignored(run):
    nodes = pd.DataFrame({"id": [1, 2], "more": [{"a": 1}, {"a": 2}], "label": [0, 1]}).to_parquet()
    edges = pd.DataFrame({"u": [1], "v": [2]}).to_parquet()
    with pytest.raises(UsageError, match=r"column 'more'.*flatten or --ignore"):
        run(nodes=nodes, edges=edges, suffix=".parquet")
    assert run(nodes=nodes, edges=edges, suffix=".parquet", ignore=["more"]).dataset.num_edges == 1


def test_ids_with_gaps_stay_aligned(run):
    graph = run(
        nodes="12 .5 10.0\n9 1 2\n7 2 2\n4 3 2\n3 4 10\n", edges="3 4\n7.0 3\n9 12\n"
    ).dataset
    assert graph.node_ids.tolist() == [12, 9, 7, 4, 3]
    assert arcs(graph) == both_ways([[4, 2, 1], [3, 4, 0]])
    assert (graph.class_names, graph.labels.tolist()) == (("2", "10"), [1, 0, 0, 0, 1])
    assert graph.features.ravel().tolist() == [0.5, 1, 2, 3, 4]


def test_columns_can_be_chosen(run):
    nodes = "kind,junk,key,fold,size\na,x,1,Train,5\nb,x,2,val,6\na,y,3,test,7\nb,y,4,,8\n"
    options = {"id": "KEY", "label": "1", "split_column": "fold", "ignore": ["junk"]}
    graph = run(nodes=nodes, edges="when,p,q\n9,1,4\n", source="p", target="q", **options).dataset
    assert graph.features.ravel().tolist() == [5, 6, 7, 8]
    assert ids(graph.public) == [[0], [1], [2]]
    assert arcs(graph) == {(0, 3), (3, 0)}


@pytest.mark.parametrize("name", ["x.npy", "dense.npz", "sparse.npz", "x.json", "x.csv"])
def test_features_from_a_file_follow_the_columns(run, tmp_path, name):
    x = np.array([[1, 0, 1], [0, 0, 0], [0, 1, 0], [0, 0, 1]])
    np.save(tmp_path / "x.npy", x)
    np.savez(tmp_path / "dense.npz", x)
    sp.save_npz(tmp_path / "sparse.npz", sp.csr_matrix(x))
    (tmp_path / "x.json").write_text(json.dumps({"#x": [2], "Zoë": [1, 1], "007": [2, 0]}))
    (tmp_path / "x.csv").write_bytes("Zoë,0,1,0\n#x,0,0,1\n7,0,0,0\n007,1,0,1\n".encode())
    graph = run(features=tmp_path / name).dataset
    np.testing.assert_array_equal(dense(graph.features), np.hstack([FEATURES, x]))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.json", '{"8": [1]}', "expected a node id in .*, got '8'"),
        ("x.json", '{"7": [1], "7": [2]}', "'7' is repeated"),
        ("x.json", '{"7": 0.5}', "not a list of features"),
        ("x.json", "{", "cannot read"),
        ("x.npy", np.ones((3, 2)), "3 rows, for 4 nodes"),
        ("x.npy", np.array([1, 2, np.inf, 4]), "inf in row 2"),
        ("x.npz", "text", "cannot read"),
        ("x.json", "[" * 200_000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_feature_file_is_named(run, tmp_path, name, content, message):
    file = tmp_path / name
    file.write_text(content) if isinstance(content, str) else np.save(file, content)
    with pytest.raises(UsageError, match=message) as error:
        run(features=file)
    assert name in str(error.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"edges": EDGES + "\n# note\n7,07\n"}, "edges.csv, row 9, column 'target': .*got '07'"),
        ({"edges": "7\n7,007\n007,7\n"}, "edges.csv, row 1: expected 2 cells"),
        ({"edges": 'from,to,note\n7,007,"a\n7,Zoë,b\n'}, "row 2: a quote is not closed"),
        ({"edges": ""}, "edges.csv has no rows"),
        ({"nodes": NODES + "7,1,red,cat\n"}, "row 6, column 'id': .*got '7'; it repeats row 3"),
        ({"nodes": NODES.replace("30", "about 30")}, "row 4, column 'size': expected a number"),
        ({"nodes": NODES.replace("30", "inf")}, "row 4, column 'size': expected a finite number"),
        ({"nodes": NODES.replace("1.5", '"1,500"')}, "got '1,500'.*give --decimal"),
        ({"nodes": NODES.replace("30", '"3,0"')}, "one decimal mark"),
        ({"nodes": NODES + "Total,33.5,,\n"}, "row 6, column 'id': .*remove the row of totals"),
        ({"nodes": NODES.encode("latin-1")}, "not UTF-8"),
        ({"nodes": NODES.replace("colour", "class")}, "choose with --label"),
        ({"nodes": NODES.replace("colour", "split")}, "row 2, column 'split': expected train"),
        (
            {"nodes": "id,train_mask,test_mask,y\n1,1,0,a\n2,1,1,b\n", "edges": "1,2\n"},
            "row 3.*expected 0 for a train node",
        ),
        ({"nodes": "who,team\na,x\nb,y\nc,x\n", "edges": "a,b\n"}, "'who'; it may be a header"),
        ({"label": "size"}, "got '1.5'; regression is not supported"),
        ({"edge_format": "graphm"}, "did you mean 'graphml'"),
        ({"text_column": "size", "numeric_column": "size"}, "two types"),
        ({"label": "lable"}, "did you mean 'label'"),
        ({"label": "id"}, "has another role"),
        ({"features": "absent.npy"}, "absent.npy does not exist"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(run, tmp_path, arguments, message):
    with pytest.raises(UsageError, match=message) as error:
        run(**arguments)
    assert "\n" not in str(error.value)
    assert {file.name for file in tmp_path.iterdir()} == {"nodes.csv", "edges.csv"}


def test_a_graph_too_large_is_refused_with_the_numbers(run, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=10_000))
    with pytest.raises(UsageError, match=r"edges.csv needs .* GiB"):
        run(edges="7,007\n" * 1000)


def test_only_an_earlier_import_is_replaced_and_only_on_success(run):
    directory = run(nodes=NODES.replace("30", "31")).directory
    assert_is_the_sample(run().dataset)
    with pytest.raises(UsageError, match="no rows"):
        run(edges="")
    (directory / "mine.txt").write_text("keep")
    with pytest.raises(UsageError, match="is in use"):
        run()
    assert_is_the_sample(load_dataset(directory))


@pytest.fixture
def run_arrays(tmp_path):
    def run_arrays(**arrays):
        np.savez(tmp_path / "g.npz", **{"x": np.eye(3), "y": [0, 1, 0]} | arrays)
        return import_graph(tmp_path / "out", arrays=tmp_path / "g.npz").dataset

    return run_arrays


def test_arrays_take_either_form_of_edges_and_splits(run_arrays):
    graph = run_arrays(edge_index=[[0, 1], [1, 2]], train=[0], valid=[1], test=[2])
    masks = dict(zip(("train", "val_mask", "test"), np.eye(3, dtype=bool), strict=True))
    assert run_arrays(indptr=[0, 1, 2, 2], indices=[1, 2], **masks).digest == graph.digest
    assert ids(graph.public) == [[0], [1], [2]] and graph.num_edges == 2


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({}, "needs x or y, and edge_index"),
        ({"indptr": [0, 2, 1, 2], "indices": [1, 2]}, "indptr must be 4 integers"),
        ({"indptr": [0, 1, 1, 1], "indices": [2**32]}, "node id 4294967296"),
        ({"edge_index": [[0], [1]], "train": [0], "test": [0]}, "node 0 is in both"),
        ({"edge_index": np.array([{}])}, "pickled objects"),
    ],
)
def test_bad_arrays_name_their_file(run_arrays, arrays, message):
    with pytest.raises(UsageError, match=rf"g\.npz.*{message}"):
        run_arrays(**arrays)


def test_a_graphsaint_directory_is_read_whole(tmp_path):
    sp.save_npz(tmp_path / "adj_full.npz", sp.csr_array(np.eye(4, k=1)))
    np.save(tmp_path / "feats.npy", np.arange(8.0).reshape(4, 2))
    (tmp_path / "class_map.json").write_text('{"3": 1, "0": 0, "1": 1, "2": 0}')
    with pytest.raises(UsageError, match=r"lacks role\.json"):
        import_graph(tmp_path / "out", arrays=tmp_path)
    with pytest.raises(UsageError, match="GraphSAINT's layout"):
        import_graph(tmp_path / "out", arrays=tmp_path / "adj_full.npz")
    (tmp_path / "role.json").write_text('{"tr": [0, 1], "va": [3], "te": [2]}')
    graph = import_graph(tmp_path / "out", arrays=tmp_path).dataset
    assert (graph.labels.tolist(), ids(graph.public)) == ([0, 1, 0, 1], [[0, 1], [3], [2]])
    assert graph.features[3].tolist() == [6, 7] and graph.num_edges == 3


@pytest.mark.parametrize(
    ("directory", "files", "sizes"),
    [
        ("cora_linqs", {"edges": "cora.cites", "nodes": "cora.content"}, (2_708, 5_278, 1_433, 7)),
        (
            "facebook_page_page",
            {
                "edges": "facebook_edges.csv",
                "nodes": "facebook_target.csv",
                "features": "facebook.json",
            },
            (22_470, 170_823, 4_714 + 6_533, 4),
        ),
    ],
)
def test_real_files_need_no_option(tmp_path, directory, files, sizes):
    paths = {role: real_data(f"plain/{directory}/{file}") for role, file in files.items()}
    graph = import_graph(tmp_path / "out", **paths).dataset
    assert (graph.num_nodes, graph.num_edges, graph.features.shape[1], graph.num_classes) == sizes
