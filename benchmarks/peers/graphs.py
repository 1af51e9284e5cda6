"""Writes each graph once, as the .npy files that the product and the peers both read."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import scipy.sparse
import torch

from benchmarks.peers.rows import FEW_BATCHES, REAL_GRAPH_NODES, ROWS, Row, Split
from benchmarks.peers.sides.request import get_derived_path, save_atomically
from harness import Graph, Rng, data, partition
from harness.data.store import is_stored, write_stored
from harness.data.synthetic import SYNTHETIC
from harness.training.protocol import Protocol
from harness.training.scaling import fit_scaler
from harness.training.task import create_task

CITATION = ("cora", "pubmed")
VALIDATED_NODES, SCORED_NODES = 200, 1000


def export_graph(name: str, home: Path, quick: bool) -> Path:
    """The directory of one of the rows' graphs."""
    directory = home / "graphs" / (f"toy-{name}" if quick else name)
    if is_stored(directory):
        return directory
    if name in CITATION:
        dataset = _create_toy_citations() if quick else data.load_dataset(name)
        scaled = fit_scaler(dataset.features, "row-length")(dataset.features)
        write_stored(replace(dataset, features=scaled.astype(np.float32)), directory)
    elif name in REAL_GRAPH_NODES:
        dataset = data.load_dataset("demo" if quick else name)
        public = data.make_split(dataset, data.get_default_split(dataset))
        features = create_task(dataset, public, False, "accuracy", Protocol())[0].full_view.x
        scaled = replace(dataset, features=features.to_numpy(), public=public, more_public=())
        write_stored(scaled, directory)
    else:
        row = ROWS["sage-arxiv"].quick() if quick else ROWS["sage-arxiv"]
        dataset = data.load_dataset("demo" if quick else f"synthetic-{name}")
        write_stored(add_splits(dataset, row.batch_size), directory)
    return directory


def export_partition(directory: Path, row: Row) -> None:
    """The peers' Cluster-GCN steps run on the product's parts, to have equally dense batches."""
    if not (file := get_derived_path(directory, "parts")).exists():
        dataset = data.load_dataset(directory)
        graph = Graph(torch.from_numpy(dataset.indptr), torch.from_numpy(dataset.indices))
        save_atomically(file, get_membership(partition(graph, row.parts, Rng(0))))


def get_membership(clusters: list[torch.Tensor]) -> np.ndarray:
    """Each node's part."""
    part = np.empty(sum(map(len, clusters)), np.int64)
    for index, nodes in enumerate(clusters):
        part[nodes.numpy()] = index
    return part


def export_growth_graph(nodes: int, home: Path) -> Path:
    """A graph whose degrees, communities and training fraction do not vary with size."""
    directory = home / "graphs" / f"grown-{nodes}"
    if not is_stored(directory):
        sizes = {"nodes": nodes, "edges": 10 * nodes, "train": nodes // 10, "valid": nodes // 5}
        recipe = replace(SYNTHETIC["synthetic-arxiv"], **sizes)  # type: ignore[arg-type]
        write_stored(add_splits(recipe.generate(directory.name), batch_size=1), directory)
    return directory


def add_splits(dataset: data.Dataset, batch_size: int) -> data.Dataset:
    """The data set with one public split for each member of `Split`."""
    public, rng = dataset.public, np.random.default_rng(0)
    assert public is not None

    def drawn(nodes: np.ndarray, count: int) -> np.ndarray:
        return np.sort(rng.permutation(nodes)[:count])

    def cheapest(nodes: np.ndarray) -> np.ndarray:
        return nodes[[np.diff(dataset.indptr)[nodes].argmin()]]

    few, test = drawn(public.train, FEW_BATCHES * batch_size), drawn(public.test, SCORED_NODES)
    one_valid, one_test = cheapest(public.valid), cheapest(public.test)
    valid = drawn(public.valid, VALIDATED_NODES)
    splits = {
        Split.PUBLIC: public,
        Split.FEW_BATCHES: data.Split(few, one_valid, one_test),
        Split.FEW_BATCHES_SCORED: data.Split(few, valid, test),
        Split.ALL_BATCHES: data.Split(public.train, one_valid, one_test),
        Split.ALL_BATCHES_SCORED: data.Split(public.train, valid, test),
        Split.FEW_BATCHES_WHOLE_TEST: data.Split(few, one_valid, public.test),
    }
    return replace(dataset, inductive=False, more_public=tuple(splits[s] for s in Split)[1:])


def _create_toy_citations() -> data.Dataset:
    demo = data.load_dataset("demo")
    return replace(demo, features=scipy.sparse.csr_array((demo.features > 1.3).astype(np.float32)))
