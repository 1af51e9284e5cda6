import math

import pytest

from harness.errors import UsageError
from harness.records import Store
from harness.report import export, table
from tests.records.examples import make_record

# The best row's mean score is 81, so the target is 80.
RECORDS = [
    make_record("gcn", 0, valid=(70, 80, 79), test_score=78.0, peak_host_mib=90.0),
    make_record("gcn", 1, valid=(70, 75, 82), test_score=82.0, peak_host_mib=110.0, eval_s=1.25),
    make_record("sgc", 0, valid=(82,)),
    make_record("sgc", 1, valid=(60, 79)),
    make_record("sgc", 2, status="OOM"),
    make_record("mlp", 0, valid=(50,), roles=["baseline"]),
    make_record("fastgcn", 0, status="diverged"),
]


def get_rows(source=RECORDS, **options):
    return table(source, **options).set_index("label")


def test_scores_times_and_memory_are_summarised_over_seeds():
    gcn = get_rows().loc["gcn"]
    assert (gcn.seeds, gcn.test_score, gcn.valid_score, gcn.target) == (2, 80, 81, 80)
    assert gcn.test_sd == pytest.approx(math.sqrt(8))
    assert (gcn.time_to_target_s, gcn.total_s, gcn.peak_host_mib) == (2.5, 3.75, 110)
    assert math.isnan(gcn.peak_device_mib)


def test_one_seed_has_no_standard_deviation():
    assert math.isnan(get_rows().test_sd["mlp"])


def test_seeds_that_failed_or_fell_short_are_counted():
    sgc, fastgcn = get_rows().loc["sgc"], get_rows().loc["fastgcn"]
    assert (sgc.seeds, sgc.failed_seeds, sgc.status) == (2, 1, "OOM, ok")
    assert (sgc.time_to_target_s, sgc.never_reached) == (1, 1)
    assert (fastgcn.seeds, fastgcn.status) == (0, "diverged")
    assert math.isnan(fastgcn.test_score)


def test_baselines_come_first_and_numbers_sort_as_numbers():
    variants = [make_record("a", settings={"hops": hops}) for hops in (10, 2)]
    order = ["gcn", "mlp", "a (hops=2)", "a (hops=10)", "fastgcn", "sgc"]
    assert list(get_rows(RECORDS + variants).index) == order


def test_the_best_row_sets_the_target_even_if_it_is_not_the_reference():
    assert set(get_rows([*RECORDS, make_record("mlp", 0, minute=1, valid=(90,))]).target) == {89}


def test_a_score_equal_to_the_target_reaches_it():
    records = [make_record(valid=(64.4,)), make_record("sgc", valid=(63.4,))]
    assert get_rows(records).never_reached["sgc"] == 0


def test_a_given_target_replaces_the_derived_one():
    assert get_rows(target=75).time_to_target_s[["gcn", "sgc"]].tolist() == [2, 1.5]


def test_filters_change_no_number_and_no_label():
    assert get_rows(methods=["sgc"]).equals(get_rows().loc[["sgc"]])
    assert get_rows(methods="sgc", datasets="cora").equals(get_rows().loc[["sgc"]])


@pytest.mark.parametrize(
    "change",
    [
        {"dataset": "pubmed"},
        {"split": "full"},
        {"inductive": True},
        {"metric": "macro-f1"},
    ],
)
def test_nothing_is_averaged_across_sections(change):
    frame = table([make_record(), make_record(seed=1, valid=(50,), test_score=40.0, **change)])
    assert sorted(zip(frame.test_score, frame.target, strict=True)) == [(40, 49), (79, 79)]


def test_a_list_of_records_is_subject_to_supersession_too():
    newer = make_record("gcn", 5, minute=1, source_digest="source-2", test_score=10.0)
    assert get_rows([*RECORDS, newer]).loc["gcn", ["seeds", "test_score"]].tolist() == [1, 10]
    assert export([*RECORDS, newer]).query("method == 'gcn'").seed.tolist() == [5]


def test_a_directory_gives_what_its_records_give(tmp_path):
    for record in RECORDS:
        Store(tmp_path).save(record)
    assert table(str(tmp_path)).equals(table(RECORDS))
    assert export(tmp_path).equals(export(RECORDS))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"datasets": ["corra"]}, "unknown data set 'corra'; did you mean 'cora'"),
        ({"methods": ["gcn", "sgcc"]}, "unknown method 'sgcc'; did you mean 'sgc'"),
        ({"datasets": ["pubmed"], "methods": ["sgc"]}, "no runs of sgc on pubmed"),
        ({"target": 101}, "from 0 to 100"),
        ({"target": math.nan}, "from 0 to 100"),
    ],
)
def test_a_bad_request_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        table([*RECORDS, make_record(dataset="pubmed")], **options)


def test_no_records_is_refused():
    with pytest.raises(UsageError, match="no records"):
        table([])
