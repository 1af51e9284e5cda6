import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from harness.data import Dataset, check_source, load_dataset, open_stored, store_dataset
from harness.data.store import write_stored
from harness.errors import UsageError


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GNN_HARNESS_CACHE", str(tmp_path / "cache"))


def build(width=2):
    return Dataset.from_arrays(
        "tiny",
        x=np.eye(3, width),
        y=["b", "a", ""],
        edge_index=[[0], [1]],
        train=[0],
        node_ids=["007", "7", "é"],
        inductive=True,
    )


@pytest.mark.parametrize("width", [2, 20])
def test_a_data_set_comes_back_whole(width):
    graph = build(width)
    back = open_stored(store_dataset(graph))
    assert replace(back).digest == back.digest == graph.digest
    assert type(back.features) is type(graph.features)
    assert (back.name, back.inductive, back.class_names) == ("tiny", True, ("a", "b"))
    assert back.node_ids.tolist() == ["007", "7", "é"]


def test_folders_are_keyed_by_content():
    with ThreadPoolExecutor(4) as pool:
        (folder,) = set(pool.map(store_dataset, [build() for _ in range(4)]))
    opened = open_stored(folder)
    assert store_dataset(opened) == folder
    assert store_dataset(replace(opened, labels=opened.labels[::-1])) != folder
    assert open_stored(store_dataset(replace(opened, name="other"))).name == "other"


def test_a_folder_that_was_replaced_is_not_handed_out(tmp_path):
    write_stored(build(), tmp_path / "mine")
    opened = open_stored(tmp_path / "mine")
    write_stored(build(20), tmp_path / "mine")
    assert open_stored(store_dataset(opened)).digest == opened.digest


def test_writing_to_an_opened_array_leaves_the_file_alone():
    folder = store_dataset(build())
    open_stored(folder).features[:] = 9
    assert open_stored(folder).features.max() == 1


def overwrite_the_end(file):
    later = file.stat().st_mtime_ns + 10**10
    file.write_bytes(file.read_bytes()[:-4] + b"\1\1\1\1")
    os.utime(file, ns=(later, later))


@pytest.mark.parametrize("name", ["indices.npy", "dataset.json"])
@pytest.mark.parametrize(
    "damage", [os.remove, lambda file: os.truncate(file, 150), overwrite_the_end]
)
def test_a_damaged_cache_is_rebuilt(name, damage):
    first = load_dataset("demo")
    digest, folder = first.digest, store_dataset(first)
    del first
    damage(folder / name)
    assert replace(load_dataset("demo")).digest == digest


def test_a_newer_format_is_refused():
    file = store_dataset(build()) / "dataset.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 3}))
    with pytest.raises(UsageError, match="its format is 3"):
        load_dataset(file.parent)


def test_a_cached_load_imports_nothing_heavy():
    load_dataset("demo")
    code = (
        "import sys, harness.data; harness.data.load_dataset('demo');"
        "print({'torch', 'torch_geometric', 'ogb', 'pandas', 'pyarrow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_unknown_sources_are_refused(tmp_path):
    for source, message in [
        ("corra", "mean 'cora'"),
        (tmp_path, "not a directory"),
        (3, "a data set"),
    ]:
        with pytest.raises(UsageError, match=message):
            check_source(source)
