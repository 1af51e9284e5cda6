"""Each column measures the method, and only comparable cells compete."""

import math

import pytest
from scipy import stats

from harness.errors import UsageError
from harness.records import Curve
from harness.report import export, format_table, table
from harness.report.columns import COLUMNS
from tests.records.examples import make_record
from tests.report.examples import make_budget_runs, make_run, make_runs, parse_rows, parse_tables

SAGE = {"layer": "sage", "protocol": {"layer": "sage"}}


def test_times_come_from_the_curve_and_an_epoch_counts_all_its_steps():
    # An epoch has 100 steps, and the run stops in the middle of the second.
    curve = Curve([1, 1, 1, 2], [10, 40, 100, 150], [1, 4, 10, 15], [1] * 4, [50, 69.5, 70, 69])
    slow = make_run("slow", curve=curve, steps=150, epochs=2, sample_s=5.0, compute_s=10.0)
    [row] = table([slow], target=70).itertuples()
    assert (row.time_to_convergence_s, row.time_to_target_s, row.epoch_s) == (4, 10, 10)


def test_the_target_comes_from_the_curve_and_not_from_post_processing():
    [row] = table([make_run(valid=(60, 70), valid_score=75.0)]).itertuples()
    assert (row.target, row.never_reached) == (69, 0)


def test_memory_is_the_training_peak():
    records = [make_run("a", train_host_mib=10.0, peak_host_mib=900.0), make_run("b")]
    [rows] = parse_tables(records)
    assert (rows["a"]["Host (MiB)"], rows["b"]["Host (MiB)"]) == ("**10**", "50")
    assert "whole run's peak" not in format_table(records)


def test_old_records_show_the_whole_runs_peak_and_say_so():
    records = [make_record(train_host_mib=None)]
    assert parse_tables(records)[0]["gcn"]["Host (MiB)"] == "**100**"
    assert "memory is the whole run's peak" in format_table(records)
    assert math.isnan(table(records).train_host_mib[0])


def test_a_row_that_a_limit_stopped_is_marked():
    records = [make_run("a"), make_run("a", 1, converged=False), make_run("b")]
    [rows] = parse_tables(records)
    assert (rows["a"]["Test score"], rows["a"]["To converge (s)"]) == ("**79.0 ± 0.0**†", "3.00†")
    assert "† A limit stopped the run before it converged: a on 1 of 2" in format_table(records)
    assert table(records).converged.tolist() == [False, True]


def test_times_under_cpu_contention_are_not_ranked():
    records = [
        make_run("delayed", compute_s=0.1, cpu_contention=True),
        make_run("partly", compute_s=1.0),
        make_run("partly", 1, compute_s=99.0, cpu_contention=True),
        make_run("undelayed", compute_s=2.0),
    ]
    [rows] = parse_tables(records)
    assert [row["Total (s)"] for row in rows.values()] == ["1.85‡", "**2.75**‡", "3.75", "–"]
    assert rows["delayed"]["Host (MiB)"] == "**50**"
    assert table(records).delayed_seeds.tolist() == [1, 1, 0]


def test_a_row_at_the_constant_predictors_score_is_marked_and_never_bold():
    constant = {"constant_valid_score": 97.9, "constant_test_score": 97.9}
    records = [make_run(name, valid=(97.9,), test_score=97.9, **constant) for name in "ab"]
    [rows] = parse_tables(records)
    assert [row["Test score"] for row in rows.values()] == ["97.9§", "97.9§", "97.9"]
    assert "**" not in format_table(records)


def test_the_sampling_gap_is_paired_with_the_same_layer_and_model():
    exact = make_runs("gcn", 85, seeds=5, **SAGE)
    sampled = make_runs("graphsage", 83, seeds=4, jitter=0.5, layer="sage")
    others = [
        *make_runs("gcn", 80),
        *make_runs("gcn", 99, layer="sage", protocol={"layer": "sage", "hidden": 64}),
        *make_runs("fastgcn", 79),
        *make_runs("deep", 70, protocol={"layers": 3}),
    ]
    rows = table(exact + sampled + others, methods=["graphsage", "fastgcn", "deep"])
    rows = rows.set_index("method")
    first, second = ([run.result.test_score for run in runs[:4]] for runs in (sampled, exact))
    gap, margin = rows.loc["graphsage", ["sampling_gap", "sampling_gap_margin"]]
    expected = stats.ttest_rel(first, second).confidence_interval()
    assert (gap - margin, gap + margin) == pytest.approx(tuple(expected))
    assert rows.sampling_gap["fastgcn"] == pytest.approx(-1)
    assert math.isnan(rows.sampling_gap["deep"])


def test_a_row_is_a_method_and_a_layer():
    records = [
        make_run("gcn"),
        make_run("gcn", test_score=82.0, **SAGE),
        make_run("sgc", test_score=78.0, protocol={"layer": "gcn"}),
        make_run("sgc", status="n/a", message="SGC needs a linear layer", **SAGE),
    ]
    by_layer, rows = parse_rows(records)
    assert by_layer == [
        {"Method": "gcn", "gcn": "**79.0**", "sage": "**82.0**"},
        {"Method": "sgc", "gcn": "78.0", "sage": "n/a"},
    ]
    assert [[*row.values()][:4] for row in rows[:4]] == [
        ["gcn", "gcn", "79.0", "exact"],
        ["gcn", "sage", "**82.0**", "exact"],
        ["sgc", "gcn", "78.0", "−1.0"],
        ["sgc", "sage", "n/a", "–"],
    ]
    text = format_table(records)
    assert "n/a for sgc (layer=sage): SGC needs a linear layer." in text
    assert "Mixed" not in text
    assert "Unfinished" not in text
    assert table(records).failed_seeds.sum() == 0
    assert "gcn (layer=sage)" in parse_tables(records, columns="test_score")[1]


@pytest.mark.parametrize(
    ("change", "title", "shares_scores"),
    [
        ({"results_version": 2}, "results version 2", False),
        ({"results_version": None, "versions": {"gnn-harness": "0.2.2"}}, "harness 0.2.2", False),
        ({"versions": {"torch": "2.16.0"}}, "torch 2.16.0", False),
        ({"measurement_version": 2}, "measurement version 2", True),
    ],
)
def test_rows_of_other_versions_never_share_a_ranked_column(change, title, shares_scores):
    records = [make_run("a"), make_run("b", **change)]
    tables = parse_tables(records)
    assert len(tables) == 2 + shares_scores
    assert sorted(next(iter(rows)) for rows in tables[-2:]) == ["a", "b"]
    assert not any({"a", "b"} <= rows.keys() for rows in tables[-2:])
    assert sum(title in line for line in format_table(records).splitlines() if "##" in line) == 1


def test_rows_compete_within_one_budget():
    records = make_budget_runs("a", {1000: 80, 200: 70}) + make_budget_runs(
        "b", {200: 75, 1000: 78}
    )
    [rows] = parse_rows(records, baseline="b", columns="budget,test_score,test_difference")
    assert [[*row.values()] for row in rows[:4]] == [
        ["a", "200 nodes", "70.0 ± 0.2", "−5.0 ± 0.0"],
        ["b", "200 nodes", "**75.0 ± 0.2**", "baseline"],
        ["a", "1,000 nodes", "**80.0 ± 0.2**", "+2.0 ± 0.0"],
        ["b", "1,000 nodes", "78.0 ± 0.2", "baseline"],
    ]
    assert "Mixed" not in format_table(records)


def test_the_baseline_is_its_methods_most_similar_row():
    records = [
        *(make_run(name, settings={"k": 5}) for name in ("base", "mine")),
        *(make_run(name) for name in ("base", "mine", "other")),
        make_run("mine", protocol={"nodes_per_step": 100}),
    ]
    rows = table(records, baseline="base", methods=["mine"])
    assert rows.baseline.tolist() == ["base (k=5)", "base (k=default)", "base (k=default)"]
    assert set(table(records, baseline="base", methods="base").baseline) == {"base (k=default)"}
    assert set(table(records, baseline="base (k=5)").baseline) == {"base (k=5)"}
    with pytest.raises(UsageError, match="unknown baseline 'bse'; did you mean 'base'"):
        table(records, baseline="bse")


def test_export_pairs_each_run_with_the_baselines_seed():
    records = [make_run("a", seed, test_score=80.0 + seed) for seed in range(3)]
    records += [make_run("b", seed, test_score=70.0 + 5 * seed) for seed in range(2)]
    differences = export(records, baseline="b").test_difference.tolist()
    assert differences == pytest.approx([10, 6, math.nan, 0, 0], nan_ok=True)


def test_ablation_rows_sort_by_their_setting_with_the_default_among_them():
    def make_variant(dataset, default, **settings):
        return make_run("a", dataset=dataset, settings=settings, default_settings={"k": default})

    records = [make_variant("cora", 64, k=k) for k in (1024, -1, 8, 1e-05)]
    records += [make_variant("cora", 64), make_variant("pubmed", 512)]
    expected = [f"a (k={k})" for k in (-1, 1e-05, 8, 64, 1024)]
    assert table(records, datasets="cora").label.tolist() == expected


def test_every_column_can_be_selected_in_every_format():
    records, names = [make_run()], list(reversed(COLUMNS))
    [rows] = parse_tables(records, columns=names)
    assert list(rows["gcn"]) == [COLUMNS[name].heading for name in names]
    assert list(table(records, columns=names)) == ["dataset", "method", "label", *names]
    for format in ("markdown", "csv"):
        with pytest.raises(UsageError, match="unknown column 'epoch_sec'; did you mean 'epoch_s'"):
            format_table(records, format, columns="epoch_sec")
