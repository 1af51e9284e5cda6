"""Loaders, end to end: generated raw files from a local server, and real ones where supplied."""

import gzip
import hashlib
import os
import shutil
import sys
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_geometric import datasets as pyg
from torch_geometric.data import Batch
from torch_geometric.io import read_npz, read_planetoid_data
from torch_geometric.utils import scatter

from harness.data import SPLITS, compute_facts, load_dataset, make_split, wordnet
from harness.data.published import PUBLISHED
from harness.errors import UsageError
from tests.data import raw_layouts
from tests.data.helpers import arcs, both_ways, dense, ids, real_data


class Upstream:
    """Stands in for the publishers: `publish` points one data set's URLs at 127.0.0.1."""

    def __init__(self, root, port, monkeypatch):
        self.served, self.data, self.original = root / "served", root / "data", root / "original"
        self.url, self.monkeypatch = f"http://127.0.0.1:{port}", monkeypatch

    def publish(self, name, write, **changes):
        entry = PUBLISHED[name]
        (self.original / "raw").mkdir(parents=True)
        write(self.original)
        downloads = []
        for download in entry.downloads:
            if download.is_archive:
                packed = (
                    (self.original / "raw", ".")
                    if download.unpack_to
                    else (self.original.parent, "original")
                )
                archive_format = "zip" if download.url.endswith(".zip") else "gztar"
                file = shutil.make_archive(self.served / name, archive_format, *packed)
            else:
                file = shutil.copy(self.original / download.files[0], self.served)
            url = f"{self.url}/{(self.served / file).name}"
            downloads.append(replace(download, url=url, **changes))
        self.monkeypatch.setitem(PUBLISHED, name, replace(entry, downloads=tuple(downloads)))
        return partial(load_dataset, name, self.data)

    def downloaded(self):
        return [file.name for file in self.data.rglob("*") if file.is_file()]


@pytest.fixture
def upstream(tmp_path, monkeypatch):
    monkeypatch.setenv("GNN_HARNESS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "served").mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield Upstream(tmp_path, server.server_port, monkeypatch)
        server.shutdown()


def assert_same(graph, data):
    assert arcs(graph) == both_ways(data.edge_index)
    np.testing.assert_array_equal(dense(graph.features), data.x)
    known = graph.labels >= 0
    np.testing.assert_array_equal(graph.labels[known], data.y.numpy()[known])
    if "train_mask" in data:
        masks = (data.train_mask, data.val_mask, data.test_mask)
        assert ids(graph.public) == [np.flatnonzero(mask).tolist() for mask in masks]


@pytest.mark.parametrize(
    ("name", "write", "oracle"),
    [
        ("reddit", raw_layouts.reddit, pyg.Reddit),
        ("reddit2", raw_layouts.graphsaint, pyg.Reddit2),
        ("flickr", raw_layouts.graphsaint, pyg.Flickr),
    ],
)
def test_inductive_sets_equal_pyg(upstream, capsys, name, write, oracle):
    graph = upstream.publish(name, write)()
    printed = capsys.readouterr()
    assert printed.out == "" and "100%" in printed.err
    assert graph.inductive
    assert_same(graph, oracle(upstream.original)[0])


def test_ppi_equals_pyg(upstream):
    graph = upstream.publish("ppi", raw_layouts.ppi)()
    # Were a file missing, PyG would download it from the publisher.
    assert set(upstream.downloaded()) == {p.name for p in (upstream.original / "raw").iterdir()}
    parts = [pyg.PPI(upstream.data / "PPI", part) for part in ("train", "val", "test")]
    assert_same(graph, Batch.from_data_list([data for part in parts for data in part]))
    assert ids(graph.public) == np.arange(180).reshape(3, 60).tolist()
    assert (graph.multilabel, graph.inductive, graph.metric) == (True, True, "micro-f1")


@pytest.mark.parametrize("name", ["amazon-photo", "coauthor-physics"])
def test_amazon_and_coauthor_equal_pyg(upstream, name):
    (file,) = PUBLISHED[name].downloads[0].files
    graph = upstream.publish(name, partial(raw_layouts.shchur, file=file))()
    assert_same(graph, read_npz(upstream.original / file))


@pytest.mark.parametrize(
    ("name", "split"), [("arxiv", "time"), ("products", "sales_ranking"), ("proteins", "species")]
)
def test_ogb_sets_equal_ogb(upstream, monkeypatch, name, split):
    monkeypatch.setitem(sys.modules, "outdated", None)  # Or ogb checks its version online.
    reader = pytest.importorskip("ogb.io.read_graph_raw")
    proteins = name == "proteins"
    write = partial(raw_layouts.ogb, split=split, on_edges=proteins)
    graph = upstream.publish(f"ogbn-{name}", write)()
    directory = upstream.data / f"ogbn_{name}"
    assert (directory / "RELEASE_v1.txt").is_file()
    (raw,) = reader.read_csv_graph_raw(str(directory / "raw"), add_inverse_edge=True)
    x = raw["node_feat"]
    if proteins:
        x = scatter(
            torch.tensor(raw["edge_feat"]), torch.tensor(raw["edge_index"][0]), reduce="mean"
        )
    np.testing.assert_allclose(graph.features, x, rtol=1e-5)
    y = np.loadtxt(upstream.original / "raw/node-label.csv.gz", delimiter=",")
    np.testing.assert_array_equal(graph.labels, y)
    assert arcs(graph) == both_ways(raw["edge_index"])
    assert ids(graph.public) == [nodes.tolist() for nodes in raw_layouts.PARTS.values()]
    assert graph.metric == ("roc-auc" if proteins else "accuracy")


def test_papers100m_equals_ogb_when_converted_on_disk(upstream, monkeypatch):
    monkeypatch.setitem(sys.modules, "outdated", None)  # Or ogb checks its version online.
    monkeypatch.setattr("harness.data.store.MAX_CONVERSION_BYTES", 0)
    reader = pytest.importorskip("ogb.io.read_graph_raw")
    graph = upstream.publish("ogbn-papers100M", raw_layouts.write_binary_ogb)()
    (raw,) = reader.read_binary_graph_raw(str(upstream.data / "ogbn_papers100M/raw"))
    np.testing.assert_array_equal(graph.features, raw["node_feat"])
    assert graph.labels.tolist() == [-1, -1, *raw_layouts.graph()[1][2:]]
    assert arcs(graph) == both_ways(raw["edge_index"])
    assert ids(graph.public) == [x[x >= 2].tolist() for x in raw_layouts.PARTS.values()]
    assert load_dataset("ogbn-papers100m", upstream.data).name == graph.name == "ogbn-papers100M"


@pytest.mark.parametrize(
    ("name", "write", "file"),
    [
        ("reddit", raw_layouts.reddit, "reddit.zip"),
        ("flickr", raw_layouts.graphsaint, "feats.npy"),
        ("flickr", raw_layouts.graphsaint, "adj_full.npz"),
        ("flickr", raw_layouts.graphsaint, "role.json"),
    ],
)
def test_half_a_download_never_takes_the_final_name(upstream, name, write, file):
    load = upstream.publish(name, write)
    whole = (upstream.served / file).read_bytes()
    (upstream.served / file).write_bytes(whole[: len(whole) // 2])
    with pytest.raises(UsageError, match="arrived damaged"):
        load()
    assert not {file, "body", "reddit_data.npz"} & set(upstream.downloaded())
    (upstream.served / file).write_bytes(whole)
    assert load().num_nodes == raw_layouts.NODES


def test_a_known_checksum_is_enforced_on_download(upstream):
    write = partial(raw_layouts.shchur, file="raw/ms_academic_cs.npz")
    load = upstream.publish("coauthor-cs", write, sha256=hashlib.sha256(b"other").hexdigest())
    with pytest.raises(UsageError, match="arrived damaged"):
        load()
    assert upstream.downloaded() == []


def test_a_failed_download_says_which_file_to_put_where(upstream):
    load = upstream.publish("reddit", raw_layouts.reddit)
    (upstream.served / "reddit.zip").unlink()
    with pytest.raises(UsageError, match=r"HTTP 404.*raw/reddit_data.npz.* in .*Reddit$"):
        load()
    shutil.copytree(upstream.original, upstream.data / "Reddit", dirs_exist_ok=True)
    assert load().num_nodes == raw_layouts.NODES


def test_downloads_go_to_the_cache_when_the_data_folder_is_read_only(upstream, monkeypatch):
    load = upstream.publish("reddit", raw_layouts.reddit)
    upstream.data.mkdir()
    monkeypatch.setattr(os, "access", lambda path, mode, **_: path != upstream.data)
    assert load().num_nodes == raw_layouts.NODES
    assert upstream.downloaded() == []


def test_changed_raw_files_meet_no_old_cache(upstream, capsys):
    load = upstream.publish("flickr", raw_layouts.graphsaint)
    first = load()
    capsys.readouterr()
    assert load().digest == first.digest and capsys.readouterr().err == ""
    file = upstream.data / "Flickr/raw/feats.npy"
    before = file.stat()
    np.save(file, -np.load(file))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    np.testing.assert_array_equal(load().features, -first.features)
    file.write_text("damaged")
    with pytest.raises(UsageError, match=r"cannot read flickr from \S+feats\.npy "):
        load()


@pytest.mark.parametrize("content", ["truncated", "not gzip", "not numbers"])
@pytest.mark.parametrize("file", ["raw/node-feat.csv.gz", "split/time/valid.csv.gz"])
def test_the_error_names_the_corrupt_file_and_a_new_download_replaces_it(upstream, file, content):
    load = upstream.publish("ogbn-arxiv", partial(raw_layouts.ogb, split="time", on_edges=False))
    shutil.copytree(upstream.original, upstream.data / "ogbn_arxiv")
    path = upstream.data / "ogbn_arxiv" / file
    contents = {"truncated": path.read_bytes()[:-12], "not gzip": b"<html>"}
    path.write_bytes(contents.get(content, gzip.compress(b"a,b\n")))
    with pytest.raises(UsageError, match=rf"cannot read ogbn-arxiv from \S+/{file} \("):
        load()
    path.unlink()
    assert load().num_nodes == raw_layouts.NODES


def test_arxiv_structure_reuses_the_files_of_arxiv(upstream):
    write = partial(raw_layouts.ogb, split="time", on_edges=False)
    load = upstream.publish("ogbn-arxiv-structure", write)
    shutil.copytree(upstream.original, upstream.data / "ogbn_arxiv")
    graph = load()
    assert graph.structural and arcs(graph) == both_ways(raw_layouts.graph()[2])
    assert list(upstream.data.iterdir()) == [upstream.data / "ogbn_arxiv"]


@pytest.fixture
def load_small_wordnet(upstream, monkeypatch):
    for file, lines in raw_layouts.WORDNET_LINES.items():
        monkeypatch.setitem(wordnet.SYNSET_COUNTS, file, len(lines))
    monkeypatch.setattr(wordnet, "VOCABULARY_SIZE", 3)
    return upstream.publish("wordnet", raw_layouts.write_wordnet, fallbacks=())


def test_wordnet_has_pointers_as_edges_and_frequent_gloss_words_as_features(load_small_wordnet):
    graph = load_small_wordnet()
    assert arcs(graph) == both_ways([[0, 0, 3], [1, 2, 4]])
    assert [graph.class_names[label] for label in graph.labels] == ["5", "5", "38", "0", "2"]
    # The vocabulary is "a" (3 glosses), then "dog" and "fast" (2 each, like "to").
    expected = [[1, 1, 0], [1, 1, 0], [0, 0, 1], [1, 0, 0], [0, 0, 1]]
    assert dense(graph.features).tolist() == expected


def test_a_truncated_wordnet_file_is_named(load_small_wordnet, upstream):
    load_small_wordnet()
    path = upstream.data / "WordNet/raw/data.adv"
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(UsageError, match=r"data\.adv has 0 synsets"):
        load_small_wordnet()


def test_a_foreign_pickle_is_never_read(tmp_path):
    folder = tmp_path / "Planetoid/Cora"
    (folder / "raw").mkdir(parents=True)
    for download in PUBLISHED["cora"].downloads:
        (folder / download.files[0]).write_bytes(b"not what was published")
    with pytest.raises(UsageError, match=r"ind\.cora\.allx fails its checksum"):
        load_dataset("cora", tmp_path)


def load_real(name):
    entry = PUBLISHED[name]
    for download in entry.downloads:
        real_data(f"{entry.folder}/{download.files[0]}")
    return load_dataset(name)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("cora", (2_708, 5_278, 1_433, 7, 140, 500, 1_000)),
        ("citeseer", (3_327, 4_552, 3_703, 6, 120, 500, 1_000)),
        ("pubmed", (19_717, 44_324, 500, 3, 60, 500, 1_000)),
        ("amazon-computers", (13_752, 245_861, 767, 10, None, None, None)),
        ("coauthor-cs", (18_333, 81_894, 6_805, 15, None, None, None)),
        ("tolokers", (11_758, 519_000, 10, 2, 5_879, 2_939, 2_940)),
        ("ogbn-arxiv-structure", (169_343, 1_157_799, 64, 40, 90_941, 29_799, 48_603)),
        ("minesweeper", (10_000, 39_402, 7, 2, 5_000, 2_500, 2_500)),
    ],
)
def test_real_sets_have_the_published_sizes(name, sizes):
    facts = compute_facts(load_real(name))
    keys = ("nodes", "edges", "features", "classes", "train", "valid", "test")
    assert tuple(facts[key] for key in keys) == sizes


@pytest.mark.filterwarnings("ignore")
def test_real_citeseer_keeps_its_featureless_nodes_out_of_every_split():
    graph = load_real("citeseer")
    assert_same(graph, read_planetoid_data(str(real_data("Planetoid/CiteSeer/raw")), "citeseer"))
    featureless = set(np.flatnonzero(np.diff(graph.features.indptr) == 0).tolist())
    assert len(featureless) == 15
    for kind in SPLITS:
        assert all(featureless.isdisjoint(part) for part in ids(make_split(graph, kind, 0)))


def test_real_tolokers_has_its_ten_splits():
    graph = load_real("tolokers")
    with np.load(real_data("HeterophilousGraphDataset/tolokers/raw/tolokers.npz")) as raw:
        for seed, mask in enumerate(raw["val_masks"]):
            np.testing.assert_array_equal(
                make_split(graph, "public", seed).valid, mask.nonzero()[0]
            )


@pytest.mark.skipif(not Path("/usr/share/wordnet/data.noun").exists(), reason="needs wordnet-base")
def test_real_wordnet_is_read_from_the_system_package(tmp_path):
    graph = load_dataset("wordnet", tmp_path)
    degrees = np.diff(graph.indptr)
    assert (graph.features.shape, graph.num_edges) == ((117_659, 1_000), 183_789)
    assert (graph.num_classes, (degrees == 0).sum(), degrees.max()) == (45, 1_009, 674)
    class_sizes = np.bincount(graph.labels)
    for nodes, fraction in zip(ids(graph.public), (0.1, 0.1, 0.8), strict=True):
        assert np.abs(np.bincount(graph.labels[nodes]) - fraction * class_sizes).max() <= 1
    assert not list(tmp_path.iterdir())
