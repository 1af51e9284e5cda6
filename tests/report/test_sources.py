import io
import pickle

import pandas as pd
import pytest

from harness.errors import UsageError
from harness.records import Store
from harness.report import curves, export, format_table, table, to_csv
from tests.report.examples import make_run, make_runs

FIRST = make_runs("gcn", 80, seeds=3)
SECOND = [*make_runs("sgc", 79, seeds=3), make_run("big", status="OOM")]


@pytest.mark.parametrize("build_frame", [export, table])
def test_a_returned_frame_gives_the_same_tables_as_its_records(build_frame):
    assert format_table(build_frame(FIRST + SECOND)) == format_table(FIRST + SECOND)


def test_a_frame_can_be_filtered_concatenated_and_pickled():
    runs = pd.concat([export(FIRST), pickle.loads(pickle.dumps(export(SECOND)))])
    expected = table([run for run in FIRST + SECOND if run.identity.seed < 2])
    assert table(runs[runs.seed < 2].sort_values("test_score")).equals(expected)


def test_a_frame_saves_as_plain_text_and_is_then_refused_with_a_hint(tmp_path):
    export(FIRST).to_parquet(tmp_path / "runs.parquet")
    saved = pd.read_csv(io.StringIO(to_csv(export(FIRST))), dtype={"key": str})
    assert saved.key.tolist() == [run.identity.key for run in FIRST]
    with pytest.raises(UsageError, match="pass the directory of the runs"):
        table(saved)


def test_sources_of_all_kinds_merge_and_a_repeated_run_counts_once(tmp_path, caplog):
    for name, records in {"first": FIRST, "second": SECOND + FIRST[:1]}.items():
        for record in records:
            Store(tmp_path / name).save(record)
    merged = table([tmp_path / "first", str(tmp_path / "second"), export(FIRST), FIRST[0]])
    assert merged.equals(table(FIRST + SECOND))
    assert not caplog.records
    with pytest.raises(UsageError, match="expected a directory, a DataFrame or a Record, got int"):
        table(3)


def test_curves_have_one_row_per_validation():
    frame = curves([make_run("a", 7, valid=(60.0, 70.0)), make_run("b", status="OOM")])
    assert frame[["method", "seed", "epoch", "seconds", "valid_score"]].to_numpy().tolist() == [
        ["a", 7, 1, 1.0, 60.0],
        ["a", 7, 2, 2.0, 70.0],
    ]
    assert table(frame).method.tolist() == ["a"]
    assert curves([make_run(status="OOM")]).empty


def test_export_has_the_training_peaks_convergence_and_contention():
    [row] = export([make_run(train_device_mib=7.0, valid=(60, 79.5, 80))]).to_dict("records")
    expected = {
        "train_host_mib": 50,
        "train_device_mib": 7,
        "peak_host_mib": 100,
        "time_to_convergence_s": 2,
        "converged": True,
        "cpu_contention": False,
        "world_size": 1,
        "communication_mib_per_step": 0,
    }
    assert {name: row[name] for name in expected} == expected
