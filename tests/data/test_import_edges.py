"""Ids and endpoints are inferred with certainty, or import asks."""

import io
import json

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.io

from harness.errors import UsageError
from tests.data.helpers import arcs, both_ways

SIZE = 12
PAIRS = np.array([(node, (node + 5) % SIZE) for node in range(SIZE)])
GRAPH = nx.empty_graph(SIZE)
GRAPH.add_edges_from(PAIRS.tolist(), weight=2.5)
EDGES = pd.DataFrame(PAIRS, columns=["source", "target"])
NODES = pd.DataFrame({"id": range(SIZE), "size": np.arange(SIZE) / 4, "label": ["a", "b"] * 6})


def capture(write, *arguments, **options):
    write(file := io.BytesIO(), *arguments, **options)
    return file.getvalue()


def write_networkx(write):
    return capture(lambda file: write(GRAPH, file))


FORMATS = {
    "index.csv": EDGES.set_axis(["u", "v"], axis=1).to_csv(),
    "index-read-back.csv": EDGES.set_axis(["u", "v"], axis=1).to_csv(index_label="Unnamed: 0"),
    "default-header.csv": pd.DataFrame(PAIRS).to_csv(index=False),
    "index-and-default-header.csv": pd.DataFrame(PAIRS).to_csv(),
    "attributes-first.csv": EDGES.assign(w=1, n=range(100, 112))[["n", "w", "source", "target"]]
    .set_axis(["n", "kind", "payer", "payee"], axis=1)
    .to_csv(index=False),
    "gephi.csv": EDGES.rename(columns=str.title).assign(Id=range(SIZE)).to_csv(index=False),
    "neo4j.csv": EDGES.set_axis([":START_ID(P)", ":END_ID(P)"], axis=1).to_csv(index=False),
    "snap.txt": "# A graph\n# FromNodeId\tToNodeId\n"
    + EDGES.to_csv(sep="\t", index=False, header=False),
    "weighted.txt": "".join(f"{u} {v} {1 + u % 2}\n" for u, v in PAIRS),
    "savetxt.txt": capture(np.savetxt, PAIRS),
    "edge-index.csv": capture(np.savetxt, PAIRS.T, "%d", ","),
    "edge-index-frame.csv": pd.DataFrame(PAIRS.T).to_csv(),
    "edge-index.npy": capture(np.save, PAIRS.T),
    "edge-index-named.csv": EDGES.T.to_csv(header=False),
    "counts-first.txt": f"{SIZE} {SIZE}\n" + EDGES.to_csv(sep=" ", index=False, header=False),
    "matrix-of-booleans.csv": (nx.to_pandas_adjacency(GRAPH) > 0).to_csv(index=False, header=False),
    "matrix.txt": capture(np.savetxt, nx.to_numpy_array(GRAPH)),
    "matrix-named.csv": nx.to_pandas_adjacency(GRAPH).iloc[::-1, ::-1].to_csv(),
    "matrix-header.csv": nx.to_pandas_adjacency(GRAPH).to_csv(index=False),
    "matrix.mtx": capture(scipy.io.mmwrite, nx.to_scipy_sparse_array(GRAPH)),
    "networkx-edges.txt": write_networkx(nx.write_edgelist),
    "networkx-adjacency.txt": write_networkx(nx.write_adjlist),
    "graph.graphml": write_networkx(nx.write_graphml),
    "graph.gexf": write_networkx(nx.write_gexf),
    "links.json": json.dumps(nx.node_link_data(GRAPH, edges="links")),
    "edges.json": json.dumps(nx.node_link_data(GRAPH, edges="edges"), indent=2),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_edge_format_gives_the_same_graph(import_files, name):
    graph = import_files(nodes=NODES, edges=(name, FORMATS[name])).dataset
    assert arcs(graph) == both_ways(PAIRS.T) and graph.num_nodes == SIZE


@pytest.mark.parametrize("ids", [np.arange(SIZE) + 1, [f"n{9 - i}" for i in range(SIZE)]])
def test_matrix_rows_are_numbered_from_one_or_follow_the_table(import_files, ids):
    edges = ("matrix.mtx", FORMATS["matrix.mtx"])
    assert arcs(import_files(nodes=NODES.assign(id=ids), edges=edges).dataset) == both_ways(PAIRS.T)


@pytest.mark.parametrize(
    ("text", "edge_count"),
    [("0 1 2 3\n1 2\n2 3\n4 5\n", 6), ("".join(f"{i} {i + 1} {i + 2}\n" for i in range(10)), 20)],
)
def test_an_adjacency_list_is_asked_about(import_files, text, edge_count):
    with pytest.raises(UsageError, match="--edge-format adjacency-list"):
        import_files(nodes=NODES, edges=text)
    graph = import_files(nodes=NODES, edges=text, edge_format="adjacency-list").dataset
    assert graph.num_edges == edge_count


def test_a_first_edge_from_0_to_1_is_no_header(import_files):
    ring = "".join(f"{node},{(node + 1) % SIZE}\n" for node in range(SIZE))
    assert import_files(nodes=NODES, edges=ring).dataset.num_edges == SIZE
    edges = FORMATS["default-header.csv"]
    assert import_files(nodes=NODES, edges=edges, edge_format="edge-list").dataset.num_edges == 13


def test_a_graph_file_may_hold_the_nodes(import_files):
    graph = GRAPH.copy()
    nx.set_node_attributes(graph, NODES.set_index("id").to_dict("index"))
    edges = ("g.graphml", capture(lambda file: nx.write_graphml(graph, file)))
    imported = import_files(edges=edges)
    assert imported.dataset.digest == import_files(nodes=NODES, edges=EDGES).dataset.digest
    assert "Dropped, as edges carry no weight or attribute: weight" in imported.notes


def test_neo4j_exports_nodes_and_edges_in_one_file(import_files):
    nodes = NODES.rename(columns={"id": "_id"}).assign(_labels=":Pet:" + NODES["label"])
    edges = EDGES.set_axis(["_start", "_end"], axis=1).assign(_type="KNOWS")
    text = pd.concat([nodes.drop(columns="label"), edges]).to_csv(index=False)
    graph = import_files(nodes=text, edges=text).dataset
    assert graph.digest == import_files(nodes=NODES, edges=EDGES).dataset.digest


@pytest.mark.parametrize("name", ["user_id", "user"])
def test_the_row_index_is_neither_an_id_nor_a_feature(import_files, name):
    nodes = NODES[::-1].reset_index(drop=True).rename(columns={"id": name})
    graph = import_files(nodes=nodes.to_csv(), edges=EDGES).dataset
    assert graph.node_ids.tolist() == nodes[name].tolist() and graph.features.shape[1] == 1


def test_the_id_is_the_column_that_the_edges_use(import_files):
    names = np.array([f"pet {node}" for node in range(SIZE)])
    edges = pd.DataFrame(names[PAIRS], columns=["a", "b"])
    graph = import_files(nodes=NODES.assign(name=names), edges=edges.to_csv(index=False)).dataset
    assert graph.node_ids.tolist() == names.tolist()
    assert import_files(nodes=NODES.drop(columns="id"), edges=EDGES).dataset.num_edges == SIZE


def test_unlisted_nodes_are_added_or_dropped(import_files):
    listed = NODES.drop([2, 7])
    graph = import_files(nodes=listed, edges=EDGES).dataset
    assert (graph.node_ids[-2:].tolist(), graph.num_edges) == ([2, 7], SIZE)
    assert graph.labels[-2:].tolist() == [-1, -1] and graph.features[-1].tolist() == [0, 1]
    assert import_files(nodes=listed, edges=EDGES, unlisted_nodes="drop").dataset.num_edges == 9
    graph = import_files(
        nodes=listed[["id", "label"]], edges=EDGES, features=NODES[["id", "size"]]
    ).dataset
    assert graph.features.ravel().tolist() == (graph.node_ids / 4).tolist()


@pytest.mark.parametrize(
    ("nodes", "edges", "message"),
    [
        (NODES, EDGES + 1, "count from 0 and the other from 1"),
        (NODES, EDGES + np.array([0, 100]), "no cell of this column"),
        (NODES, capture(np.savetxt, np.eye(8, 12), "%d"), "looks like an adjacency matrix"),
        (NODES[::-1].reset_index(drop=True).to_csv(header=False), EDGES, "column 1 or 2"),
        (NODES, EDGES + 100, "most ids differ"),
        (NODES, "source,target\n0,1\nTotal,1\n", "got 'Total'"),
        (
            NODES,
            EDGES.set_axis(["a", "b"], axis=1).assign(c=PAIRS[::-1, 0]),
            "--source and --target",
        ),
        (NODES, "0,1,2\n1,2,3\n", "edge-list or edge-index"),
        (NODES, ("pairs.json", "[[0, 1], [1, 2]]"), "node-link JSON"),
        (NODES, ("cut.graphml", FORMATS["graph.graphml"][:400]), "cannot read"),
        (
            NODES.rename(columns={"id": "a"}).assign(b=PAIRS[:, 1]),
            EDGES,
            "--id among columns 'a', 'b'",
        ),
        ("id,label\ntom,a\nrex,b\n", "source,target\ntom,Rex\n", "got 'Rex'.*--unlisted-nodes"),
        ("id,label\ntom,a\nrex,b\n", "x,y\ntom,rex\nrex,kit\n", "--edge-format table"),
    ],
    ids=range(13),
)
def test_doubt_names_the_option_that_settles_it(import_files, nodes, edges, message):
    with pytest.raises(UsageError, match=message):
        import_files(nodes=nodes, edges=edges)
