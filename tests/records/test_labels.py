import json

import pytest

from harness.records.frame import build_runs_frame
from harness.records.labels import get_labels
from tests.records.examples import GPU, make_record

DEFAULTS = {"fanouts": [25, 10], "replace": True, "batch_size": 512}


def make_sage(seed=0, **changes):
    return make_record("graphsage", seed, **{"default_settings": DEFAULTS} | changes)


def test_a_method_with_one_row_keeps_its_name():
    records = [make_sage(seed, settings={"fanouts": [5, 2]}) for seed in range(2)]
    assert get_labels([*records, make_record(protocol={"lr": 0.1})]) == [*["graphsage"] * 2, "gcn"]


def test_rows_are_labelled_by_what_differs_and_nothing_else():
    assert get_labels(
        [
            make_sage(settings={"batch_size": 8}),
            make_sage(settings={"batch_size": 8, "fanouts": (5, 2), "replace": False}),
        ]
    ) == ["graphsage (fanouts=25/10, replace=true)", "graphsage (fanouts=5/2, replace=false)"]


def test_a_protocol_labels_rows_too():
    records = [make_record(), make_record(protocol={"epochs": 50})]
    assert get_labels(records) == ["gcn (epochs=3)", "gcn (epochs=50)"]


def test_requesting_the_default_value_still_gives_two_labels():
    records = [make_record(), make_record(protocol={"lr": 0.01})]
    assert get_labels(records) == ["gcn (lr=0.01 by default)", "gcn (lr=0.01)"]


def test_a_failed_seed_takes_the_label_of_its_row():
    records = [
        make_sage(status="OOM", default_settings={}),
        make_sage(1),
        make_sage(settings={"batch_size": 8}),
    ]
    assert get_labels(records)[:2] == ["graphsage (batch_size=512)"] * 2


def test_a_default_that_follows_the_graph_is_shown_for_each_data_set():
    records = [
        make_sage(settings={"batch_size": 8}),
        make_sage(),
        make_sage(dataset="reddit", default_settings={"batch_size": 4096}),
    ]
    assert get_labels(records)[1:] == ["graphsage (batch_size=512)", "graphsage (batch_size=4096)"]
    assert get_labels(records, per_section=False)[1:] == ["graphsage (batch_size=default)"] * 2


def test_settings_chosen_for_each_data_set_need_no_label():
    records = [make_sage(), make_sage(dataset="reddit", settings={"batch_size": 8})]
    assert get_labels(records) == ["graphsage"] * 2


def test_the_frame_leads_with_the_export_columns():
    record = make_sage(7, hardware=GPU, peak_device_mib=64.0, synthetic=True)
    [row] = build_runs_frame([record]).to_dict("records")
    assert list(row.items())[:17] == [
        ("dataset", "cora"),
        ("method", "graphsage"),
        ("seed", 7),
        ("status", "ok"),
        ("valid_score", 80),
        ("test_score", 79),
        ("epochs", 3),
        ("steps", 3),
        ("prepare_s", 0.5),
        ("train_s", 2.5),
        ("eval_s", 0.25),
        ("peak_host_mib", 100),
        ("peak_device_mib", 64),
        ("label", "graphsage"),
        ("settings", json.dumps(DEFAULTS, sort_keys=True)),
        ("split", "public"),
        ("device", "cuda"),
    ]
    assert (row["synthetic"], row["total_s"], row["edges_per_step"]) == (True, 3.25, 40)


@pytest.mark.parametrize("records", [[], [make_record(status="timeout")]])
def test_measurements_stay_numeric_when_no_run_finished(records):
    frame = build_runs_frame(records)
    assert (frame.test_score.dtype, frame.steps.dtype) == ("float64", "Int64")
    assert (len(frame), frame.test_score.count()) == (len(records), 0)


@pytest.mark.parametrize(("name", "value"), [("layer", "sage"), ("nodes_per_step", 100)])
def test_a_layer_or_a_budget_is_named_only_where_it_was_requested(name, value):
    records = [make_record(), make_record(protocol={name: value})]
    assert get_labels(records) == ["gcn", f"gcn ({name}={value})"]
    assert get_labels(records, ignore=[name]) == ["gcn", "gcn"]
