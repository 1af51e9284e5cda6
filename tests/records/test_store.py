import errno
import json
import math
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness.errors import UsageError
from harness.records import Curve, Store, build_runs_frame
from tests.commands import ROOT
from tests.records.examples import GPU, make_record


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "out")


def save_records(store, *records):
    for record in records:
        store.save(record)
    return list(records)


def reuse_record(store, identity):
    record = store.find(identity)
    return record and store.make_current([record])[0]


def list_files(store):
    return sorted(path for path in store.directory.rglob("*") if path.is_file())


def test_a_saved_record_comes_back_whole(store):
    [record] = save_records(store, make_record(settings={"fanouts": [5, 2]}))
    [path] = list_files(store)
    assert path == store.directory / f"records/cora/gcn-0-{record.identity.key}.json"
    assert json.loads(path.read_text())["format"] == 3
    assert store.load() == [record]
    assert reuse_record(store, record.identity) == record


def test_a_tuple_setting_is_found_again(store):
    [record] = save_records(store, make_record(settings={"fanouts": (5, 2)}))
    assert reuse_record(store, record.identity).settings == {"fanouts": [5, 2]}


def test_an_infinite_setting_keeps_its_key(store):
    [record] = save_records(store, make_record(settings={"limit": math.inf}))
    assert reuse_record(store, record.identity) == record


def test_time_to_convergence_is_the_first_validation_within_a_point_of_the_best():
    assert make_record(valid=(60.0, 79.5, 70.0, 80.0)).result.time_to_convergence_s == 2
    assert make_record(valid=(math.nan,)).result.time_to_convergence_s is None


def test_nan_is_stored_as_null(store):
    save_records(
        store, make_record(test_score=math.nan, curve=Curve([1], [1], [1.0], [math.nan], [5.0]))
    )
    assert '"loss":[null]' in list_files(store)[0].read_text()
    [record] = store.load()
    assert math.isnan(record.result.test_score) and math.isnan(record.result.curve.loss[0])


@pytest.mark.parametrize("name", ["../../up", "/root/graph", "..", "a b:c*", "图" * 300])
def test_any_name_stays_inside_the_folder(store, name):
    records = save_records(store, make_record(name, dataset=name))
    assert list_files(store)[0].parent.parent == store.directory / "records"
    assert store.load() == records


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"split": "full"},
        {"hardware": GPU},
        {"protocol": {"lr": 0.1}},
        {"data_digest": "data-2"},
        {"source_digest": "source-2"},
    ],
)
def test_another_identity_is_not_reused(store, change):
    save_records(store, make_record())
    assert reuse_record(store, make_record(**change).identity) is None


@pytest.mark.parametrize("status", ["OOM", "timeout", "diverged", "n/a", "failed"])
def test_only_a_failed_run_is_repeated(store, status):
    [record] = save_records(store, make_record(status=status))
    assert reuse_record(store, record.identity) == (None if status == "failed" else record)


def test_a_success_replaces_a_failure_but_not_the_reverse(store):
    finished = make_record(minute=1)
    save_records(
        store, make_record(status="failed"), finished, make_record(status="failed", minute=2)
    )
    assert store.load() == [finished]


def test_new_code_supersedes_all_old_seeds_of_its_configuration_only(store, caplog):
    save_records(store, *(make_record(seed=seed) for seed in range(3)))
    others = save_records(store, make_record(protocol={"lr": 0.1}), make_record("sgc"))
    new = save_records(store, make_record(minute=1, source_digest="source-2"))
    assert store.load() == new + others
    assert caplog.messages == ["left out 3 runs of gcn on cora: superseded by a later run"]


def test_new_data_supersedes_every_method_on_that_data_set(store, caplog):
    save_records(store, make_record(), make_record("sgc"))
    kept = save_records(
        store, make_record("mlp", minute=1, data_digest="data-2"), make_record(dataset="pubmed")
    )
    assert store.load() == kept
    assert caplog.messages == [
        "left out 2 runs of gcn, sgc on cora: the data set has changed since"
    ]


@pytest.mark.parametrize("digest", ["source_digest", "data_digest"])
@pytest.mark.parametrize("minute", [1, 10**8], ids=["past", "clock-ahead"])
def test_going_back_makes_the_old_runs_current_again(store, digest, minute):
    old = save_records(store, make_record(seed=0), make_record(seed=1))
    assert reuse_record(store, old[0].identity) == old[0]
    [new] = save_records(Store(store.directory), make_record(minute=minute, **{digest: "new"}))
    assert reuse_record(store, old[0].identity).result == old[0].result
    assert [record.identity for record in store.load()] == [record.identity for record in old]
    reuse_record(store, new.identity)
    assert [record.identity for record in store.load()] == [new.identity]


def test_reusing_current_records_touches_no_file(store):
    records = save_records(
        store,
        make_record(),
        make_record(seed=1, minute=1),
        make_record(minute=2, source_digest="source-2", protocol={"lr": 0.1}),
    )
    before = [path.stat().st_mtime_ns for path in list_files(store)]
    assert [reuse_record(store, record.identity) for record in records] == records
    assert [path.stat().st_mtime_ns for path in list_files(store)] == before


def test_a_copied_file_does_not_double_a_run(store):
    records = save_records(store, make_record())
    [path] = list_files(store)
    shutil.copy(path, path.with_name("copy.json"))
    assert store.load() == records


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:100],
        lambda text: b"",
        lambda text: b"\xff\x00\xfe",
        lambda text: b"[1]",
        lambda text: b'{"format": 1}',
        lambda text: b"[" * 100_000 + b"]" * 100_000,
        lambda text: text.replace(b'"hidden":16', b'"hidden":' + b"[" * 400 + b"]" * 400),
        lambda text: text.replace(b'"test_score":79.0', b'"test_score":"high"'),
        lambda text: text.replace(b'"status":"ok"', b'"status":"fine"'),
        lambda text: text.replace(b'"seed":0', b'"seed":[]'),
        lambda text: text.replace(b"[60.0,", b'["x",'),
        lambda text: text.replace(b"[60.0,", b"["),
        lambda text: json.dumps(json.loads(text) | {"result": None}).encode(),
    ],
)
def test_a_damaged_record_is_named_and_hides_no_other(store, caplog, damage):
    broken, intact = save_records(store, make_record(seed=0), make_record(seed=1))
    path = list_files(store)[0]
    path.write_bytes(damage(path.read_bytes()))
    assert store.load() == [intact]
    assert caplog.messages == [f"left out the damaged record {path}"]
    assert reuse_record(store, broken.identity) is None
    assert reuse_record(store, intact.identity) == intact


def test_a_newer_format_is_refused(store):
    [record] = save_records(store, make_record())
    [path] = list_files(store)
    path.write_text('{"format": 4}')
    for read in (store.load, lambda: reuse_record(store, record.identity)):
        with pytest.raises(UsageError, match=rf"{path.name}.*format 4.*upgrade"):
            read()


def test_a_version_1_record_is_still_read():
    store = Store(Path(__file__).parent / "version1")
    [record] = store.load()
    assert (record.identity.method, record.settings) == ("graphsage", {"fanouts": [5, 2]})
    assert (record.result.test_score, record.result.curve.valid_score) == (79, [60, 70, 80])
    assert reuse_record(store, record.identity) == record
    [run] = build_runs_frame([record]).itertuples()
    assert (run.shared, run.tuning, math.isnan(run.test_s)) == (False, "", True)


def test_a_version_2_record_is_still_read():
    store = Store(Path(__file__).parent / "version2")
    [record] = store.load()
    assert reuse_record(store, record.identity) == record
    [run] = build_runs_frame([record]).itertuples()
    assert (run.threads, run.shared, run.tuning, run.test_s) == (1, True, "20 trials", 0.125)
    assert (record.results_version, record.result.converged) == (None, None)


def test_a_missing_or_empty_folder_is_a_usage_error(store):
    with pytest.raises(UsageError, match="no directory"):
        store.load()
    store.check_writable()
    with pytest.raises(UsageError, match="no records"):
        store.load()


def test_a_file_in_place_of_the_folder_is_refused(store):
    store.directory.write_text("mine")
    with pytest.raises(UsageError, match="cannot write"):
        store.check_writable()
    assert store.directory.read_text() == "mine"


def test_a_full_disk_loses_nothing_and_leaves_nothing(store, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    records = save_records(store, make_record())
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UsageError, match="No space left"):
        store.save(make_record(test_score=1.0))
    assert store.load() == records
    assert len(list_files(store)) == 1


def test_writers_that_share_a_folder_neither_lose_nor_double_a_run(store):
    records = [make_record(seed=seed) for seed in range(10)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: save_records(Store(store.directory), *records), range(4)))
    assert store.load() == records
    assert len(list_files(store)) == 10


WRITER = """
import itertools, sys
from harness.records import Store
from tests.records.examples import make_record
for seed in itertools.count():  # over the earlier writers' list_files too
    Store(sys.argv[1]).save(make_record(seed=seed, valid=[50.0] * 500))
    print(seed, flush=True)
"""


def test_a_writer_killed_at_any_moment_leaves_only_whole_records(store, caplog):
    for delay_ms in range(1, 30, 4):
        command = [sys.executable, "-c", WRITER, store.directory]
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as writer:
            saved = [writer.stdout.readline()]
            time.sleep(delay_ms / 1000)
            writer.kill()
            saved += writer.stdout.readlines()
        seeds = [record.identity.seed for record in store.load()]
        assert seeds == list(range(len(seeds))) and len(seeds) >= len(saved)
    assert not caplog.messages


def test_importing_records_loads_no_heavy_library():
    code = "import sys, harness.records; print({'pandas', 'torch', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
