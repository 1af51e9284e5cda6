"""Small generated graphs in the publishers' raw layouts."""

import json

import numpy as np
import scipy.sparse as sp

NODES, EDGES = 30, 90
PARTS = {"train": np.arange(20), "valid": np.arange(20, 24), "test": np.arange(24, 30)}


def graph(seed=0):
    """Features, labels and edges, with loops and repeats."""
    rng = np.random.default_rng(seed)
    edges = np.hstack([rng.integers(NODES, size=(2, EDGES - 3)), [[0, 0, 0], [0, 1, 1]]])
    return rng.normal(size=(NODES, 5)).round(4), rng.permutation(NODES) % 3, edges


def matrix(edges):
    return sp.coo_matrix((np.ones(EDGES), edges), shape=(NODES, NODES))


def reddit(directory):
    x, y, edges = graph()
    np.savez(
        directory / "raw/reddit_data.npz", feature=x, label=y, node_types=np.arange(NODES) % 3 + 1
    )
    sp.save_npz(directory / "raw/reddit_graph.npz", matrix(edges))


def graphsaint(directory):
    x, y, edges = graph()
    sp.save_npz(directory / "raw/adj_full.npz", matrix(edges).tocsr())
    np.save(directory / "raw/feats.npy", x)
    classes = {str(node): int(y[node]) for node in reversed(range(NODES))}
    (directory / "raw/class_map.json").write_text(json.dumps(classes))
    roles = {part[:2]: nodes[::-1].tolist() for part, nodes in PARTS.items()}
    (directory / "raw/role.json").write_text(json.dumps(roles))


def ppi(directory):
    for seed, part in enumerate(PARTS):
        (x, _, edges), (x2, _, edges2) = graph(seed), graph(seed + 10)
        links = [
            {"source": a, "target": b} for a, b in np.hstack([edges, edges2 + NODES]).T.tolist()
        ]
        nodes = [{"id": node} for node in range(2 * NODES)]
        record = {
            "directed": True,
            "multigraph": False,
            "graph": {},
            "nodes": nodes,
            "links": links,
        }
        (directory / f"raw/{part}_graph.json").write_text(json.dumps(record))
        np.save(directory / f"raw/{part}_feats.npy", np.vstack([x, x2]))
        np.save(directory / f"raw/{part}_labels.npy", (np.vstack([x2, x]) > 0).astype(int))
        np.save(directory / f"raw/{part}_graph_id.npy", np.repeat([1, 2], NODES) + 2 * seed)


def shchur(directory, file):
    x, y, edges = graph()
    matrices = {"adj": matrix(edges).tocsr(), "attr": sp.csr_matrix(np.abs(x).round())}
    keys = ("data", "indices", "indptr", "shape")
    arrays = {f"{name}_{key}": getattr(m, key) for name, m in matrices.items() for key in keys}
    np.savez(directory / file, labels=y, **arrays)


def ogb(directory, split, on_edges):
    x, y, edges = graph()
    tables = {"raw/edge": edges.T, "raw/num-node-list": [NODES], "raw/num-edge-list": [EDGES]}
    if on_edges:
        tables["raw/edge-feat"] = np.random.default_rng(0).random((EDGES, 8))
        tables["raw/node-label"] = (x > 0).astype(int)
    else:
        tables |= {"raw/node-feat": x, "raw/node-label": y}
    tables |= {f"split/{split}/{part}": nodes for part, nodes in PARTS.items()}
    (directory / "split" / split).mkdir(parents=True)
    (directory / "RELEASE_v1.txt").touch()
    for name, table in tables.items():
        np.savetxt(directory / f"{name}.csv.gz", table, fmt="%g", delimiter=",")


def write_binary_ogb(directory):
    x, y, edges = graph()
    counts = {"num_nodes_list": [NODES], "num_edges_list": [EDGES]}
    arrays = {"node_feat": x.astype(np.float32), "node_year": np.full((NODES, 1), 2019)}
    np.savez_compressed(directory / "raw/data.npz", edge_index=edges, **arrays, **counts)
    labels = np.where(np.arange(NODES) < 2, np.nan, y).astype(np.float32)[:, None]
    np.savez_compressed(directory / "raw/node-label.npz", node_label=labels)
    (directory / "split/time").mkdir(parents=True)
    for part, nodes in PARTS.items():
        np.savetxt(directory / f"split/time/{part}.csv.gz", nodes[nodes >= 2], fmt="%d")


WORDNET_LINES = {
    "data.noun": [
        "00000010 05 n 01 dog 0 002 ~ 00000020 n 0000 + 00000010 v 0101 | a Dog; a pet",
        f'00000020 05 n 0a {"pup 0 " * 10}001 @ 00000010 n 0000 | young; "a dog\'s life"',
    ],
    "data.verb": ["00000010 38 v 01 run 0 000 01 + 02 00 | to go fast, fast, fast"],
    "data.adj": ["00000010 00 s 01 quick 0 000 | close to a limit"],
    "data.adv": ["00000010 02 r 01 quickly 0 001 \\ 00000010 a 0101 | fast"],
}


def write_wordnet(directory):
    for file, lines in WORDNET_LINES.items():
        (directory / file).write_text("".join(f"{line}  \n" for line in ["  1 Licence", *lines]))
