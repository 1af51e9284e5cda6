"""Import loses nothing, and refuses oversized input early."""

import gzip
import os
import shutil
import signal
import tracemalloc

import numpy as np
import pytest

from harness.data import Dataset, disk, duplicates, import_graph, load_dataset, store
from harness.data.importing import files
from harness.errors import UsageError

FILES = {"nodes": "id,size,label\n0,.5,a\n1,.7,b\n", "edges": "0,1\n"}


def list_names(directory):
    return {path.name for path in directory.iterdir()}


@pytest.mark.skipif(os.name != "posix", reason="needs a file size limit")
def test_a_failed_write_names_its_cause_and_keeps_the_earlier_import(import_files, tmp_path):
    import resource

    digest = import_files(**FILES).dataset.digest
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (2048, limits[1]))
    try:
        with pytest.raises(UsageError, match=r"cannot write .*: File too large"):
            import_files(**FILES, features=np.ones((2, 300)))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert load_dataset(tmp_path / "out").digest == digest
    assert list_names(tmp_path) == {"out", "nodes.csv", "edges.csv"}


def test_a_damaged_copy_never_replaces_the_earlier_import(import_files, tmp_path, monkeypatch):
    digest = import_files(**FILES).dataset.digest
    monkeypatch.setattr(store, "_write_array", lambda path, array: np.save(path, array * 0))
    with pytest.raises(UsageError, match="arrays were changed"):
        import_files(**FILES)
    assert load_dataset(tmp_path / "out").digest == digest


def test_what_a_killed_import_left_is_restored_and_removed(import_files, tmp_path):
    digest = import_files(**FILES).dataset.digest
    scratch, other = tmp_path / ".writing-out-abcd_123", tmp_path / ".writing-out-2-abcd_123"
    shutil.copytree(tmp_path / "out", scratch / "new")
    (tmp_path / "out").rename(scratch / "old")
    other.mkdir()
    with pytest.raises(UsageError, match="no rows"):
        import_files(**FILES | {"edges": ""})
    assert load_dataset(tmp_path / "out").digest == digest
    assert not scratch.exists() and other.exists()


@pytest.mark.parametrize("head", [b"", b"0,1\n" * 1000])
@pytest.mark.parametrize("role", ["edges", "nodes"])
def test_a_gzip_of_one_huge_line_is_refused(import_files, role, head):
    content = gzip.compress(head) + gzip.compress(b"1" * 2**24) * 512  # 8 GiB
    with pytest.raises(UsageError, match="limit of 4 MiB"):
        import_files(**FILES | {role: ("huge.csv.gz", content)})


def test_documents_have_a_size_and_a_depth_limit(import_files, monkeypatch):
    with pytest.raises(UsageError, match="nested too deeply"):
        import_files(**FILES | {"edges": ("deep.json", "[" * 500_000)})
    monkeypatch.setattr(files, "MAX_DOCUMENT_BYTES", 100)
    with pytest.raises(UsageError, match="the limit for its format"):
        import_files(**FILES | {"edges": ("big.json.gz", gzip.compress(b" " * 101))})


def test_too_many_classes_are_refused(import_files):
    nodes = "id,label\n" + "".join(f"{row},c{row // 3}\n" for row in range(60_003))
    with pytest.raises(UsageError, match="20,001 classes, and the limit is 20,000"):
        import_files(nodes=nodes, edges="0,1\n")
    with pytest.raises(UsageError, match="the limit is 20,000"):
        Dataset.from_arrays("g", x=None, y=np.arange(10**6), edge_index=[])


@pytest.mark.parametrize("edge_format", ["edge_index", "indptr"])
def test_arrays_stream_in_bounded_memory_to_the_same_data_set(tmp_path, monkeypatch, edge_format):
    rng, num_nodes = np.random.default_rng(0), 4000
    x = rng.standard_normal((num_nodes, 512), np.float32).astype(np.float16)
    x[::7, 3:5] = x[5, 9] = np.nan
    edges = np.sort(rng.integers(num_nodes, size=(2, 300_000)), axis=1)
    edges[1] = rng.permutation(edges[1])
    arrays = {"edge_index": edges}
    if edge_format == "indptr":
        arrays = {"indptr": edges[0].searchsorted(np.arange(num_nodes + 1)), "indices": edges[1]}
    np.savez(tmp_path / "g.npz", x=x, y=np.arange(num_nodes) % 3, **arrays)
    expected = import_graph(tmp_path / "memory", arrays=tmp_path / "g.npz")
    assert expected.dataset.features.dtype == np.float16
    assert expected.dataset.columns[0].missing == ((3, 4), (9,))
    np.testing.assert_array_equal(expected.dataset.features[:, :512], np.nan_to_num(x))

    monkeypatch.setattr(disk, "CHUNK_ELEMENTS", 2**13)
    monkeypatch.setattr(duplicates, "CHUNK_ENTRIES", 2**13)
    monkeypatch.setattr(disk, "should_use_disk", lambda num_bytes: num_bytes > 2**16)
    tracemalloc.start()
    try:
        imported = import_graph(tmp_path / "disk", arrays=tmp_path / "g.npz")
        assert tracemalloc.get_traced_memory()[1] < min(x.nbytes, edges.nbytes) / 4
    finally:
        tracemalloc.stop()
    assert (imported.dataset.digest, imported.notes) == (expected.dataset.digest, expected.notes)
