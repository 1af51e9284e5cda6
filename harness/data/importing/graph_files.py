"""Edges in NetworkX's formats, and in matrices."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import scipy.sparse as sp

from harness.data.importing.files import (
    get_suffix,
    open_binary,
    read_document,
    read_json,
    read_lines,
    read_matrix,
    report_read_errors,
)
from harness.data.importing.options import EDGE_FORMATS, EDGE_SUFFIXES
from harness.data.importing.sources import build_table, convert_frame, read_table, resolve_path
from harness.data.importing.table import Table
from harness.errors import UsageError

# What the first bytes of a file say about its format.
SIGNATURES = {
    "matrix-market": rb"%%MatrixMarket",
    "gexf": rb"(?s)\s*<.*<gexf",
    "graphml": rb"(?s)\s*(<\?xml.*)?<graphml",
    "node-link": rb"\s*(\{\s*\"|\[\s*[\[{])",
    "networkx-edge-list": rb"(#.*\n)*\S+[ \t]\S+[ \t]\{('|\})",
    "adjacency-list": rb"#.*\n# GMT .*\n#",
}
DOCUMENT_FORMATS = ("graphml", "gexf", "node-link")


class EdgeFile(NamedTuple):
    """`content` is a table or an adjacency matrix. Some formats also hold the `nodes`."""

    source: str
    format: str | None
    content: Table | sp.coo_array
    nodes: Table | None = None


def read_edge_file(source: Any, edge_format: str | None, notes: list[str]) -> EdgeFile:
    edge_format = EDGE_SUFFIXES.get(edge_format or "", edge_format)
    if (path := resolve_path(source)) is not None:
        with report_read_errors(path), open_binary(path) as file:
            start = file.read(2**12).removeprefix(b"\xef\xbb\xbf")
        found = next((name for name, regex in SIGNATURES.items() if re.match(regex, start)), None)
        if edge_format is None or (edge_format, found) == ("edge-list", "networkx-edge-list"):
            edge_format = found or EDGE_SUFFIXES.get(get_suffix(path))
        if edge_format == "matrix-market" or get_suffix(path) in ("npy", "npz"):
            return _read_edge_matrix(path, edge_format)
        if edge_format in (*DOCUMENT_FORMATS, "adjacency-list", "networkx-edge-list"):
            return _read_networkx_file(path, edge_format, notes)
        if get_suffix(path) in ("gml", "net", "dot", "xml"):
            raise UsageError(f"{path}: this format is not read; use {', '.join(EDGE_FORMATS)}")
    table = read_table(source, "edges")
    return EdgeFile(table.source, edge_format, table)


def _read_edge_matrix(path: Path, edge_format: str | None) -> EdgeFile:
    matrix = read_matrix(path)
    is_square = matrix.ndim == 2 and matrix.shape[0] == matrix.shape[1]
    is_pairs = edge_format != "matrix-market" and not sp.issparse(matrix) and 2 in matrix.shape
    if is_pairs and matrix.ndim == 2:
        endpoints = matrix if len(matrix) == 2 else matrix.T
        arrays = [pa.array(np.ascontiguousarray(row)) for row in endpoints]
        return EdgeFile(str(path), None, build_table(str(path), ["source", "target"], arrays, True))
    if not is_square:
        raise UsageError(f"{path}: expected a square adjacency matrix, got shape {matrix.shape}")
    return EdgeFile(str(path), edge_format, sp.coo_array(matrix))


def _read_networkx_file(path: Path, edge_format: str, notes: list[str]) -> EdgeFile:
    import networkx as nx
    import pandas as pd

    options = {"create_using": nx.MultiDiGraph}
    errors = (nx.NetworkXException, SyntaxError, KeyError, TypeError, AttributeError)
    with report_read_errors(path, *errors):
        if edge_format == "node-link":
            graph = _parse_node_link(path)
        elif edge_format in DOCUMENT_FORMATS:
            graph = (nx.read_gexf if edge_format == "gexf" else nx.read_graphml)(
                read_document(path)
            )
        elif edge_format == "adjacency-list":
            lines = (re.sub(r"[,;:]", " ", line) for line in read_lines(path) if line.strip())
            graph = nx.parse_adjlist(lines, **options)
        else:
            graph = nx.parse_edgelist(read_lines(path), data=False, **options)
            notes.append(f"Any edge weights and attributes in {path} are dropped")
    if attributes := sorted({str(key) for *_, data in graph.edges(data=True) for key in data}):
        notes.append(f"Dropped, as edges carry no weight or attribute: {', '.join(attributes)}")
    endpoints = [pa.array([str(edge[i]) for edge in graph.edges()], pa.string()) for i in (0, 1)]
    ids = pd.Index([str(node) for node in graph], name="id")
    frame = pd.DataFrame([data for _, data in graph.nodes(data=True)], index=ids)
    nodes = convert_frame(frame.drop(columns=["id", "viz"], errors="ignore"), str(path))
    edges = build_table(str(path), ["source", "target"], endpoints, True)
    return EdgeFile(str(path), None, edges, nodes)


def _parse_node_link(path: Path) -> Any:
    import networkx as nx

    document = read_json(path)
    keys = document.keys() if isinstance(document, dict) else set[str]()
    if "nodes" not in keys or not keys & {"edges", "links"}:
        raise UsageError(
            f"{path}: expected NetworkX's node-link JSON, with the keys nodes and edges or links; "
            "give other edges as a table"
        )
    return nx.node_link_graph(document, edges="edges" if "edges" in keys else "links")
