import csv
import io
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

from harness.errors import UsageError
from harness.report import Table, export, format_table, to_csv, to_latex, to_markdown
from tests.records.examples import CPU, GPU, make_record
from tests.report.examples import MARKUP_NAMES, make_run, parse_tables

RECORDS = [
    make_record("gcn", 0, test_score=80.0),
    make_record("gcn", 1, test_score=82.0),
    make_record("sgc", 0, valid=(80,), compute_s=0.5, default_protocol={"lr": 0.2}, layer="linear"),
    make_record("mlp", 0, valid=(50,), test_score=55.0, peak_host_mib=20.0, roles=["baseline"]),
]
MARKUP_RECORDS = [
    make_record(name, seed, dataset=name, status=status, message=name + "\n\n" + name)
    for name in MARKUP_NAMES
    for seed, status in enumerate(["ok", "failed"])
]


def read_csv(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def test_markdown():
    records = [
        make_run("gcn", 0, test_score=80.0),
        make_run("gcn", 1, test_score=82.0),
        make_run("sgc", 0, valid=(80,), default_protocol={"lr": 0.2}, layer="dense"),
    ]
    assert format_table(records, columns="layer,test_score,seeds,time_to_target_s") == (
        """\
## cora: accuracy, public split, transductive

| Method             | Layer |     Test score | Seeds | To target (s) |
| ------------------ | ----- | -------------: | ----: | ------------: |
| gcn                | gcn   | **81.0 ± 1.4** |     2 |          3.00 |
| sgc                | dense |           79.0 |     1 |      **1.00** |
| constant predictor | –     |           31.0 |     – |             – |

- Target: validation accuracy 79.00%, 1 point under the mean best of gcn.
- Protocol: layers=2, hidden=16, epochs=3, lr=0.01.
- Own defaults of sgc: lr=0.2.
- Tuning: none.
- Hardware: Test CPU (cpu, 2 threads, 8 GiB, Linux).
- Software: results version 1, torch 2.15.0, measurement version 1.
"""
    )


def test_latex():
    columns = ["test_score", "total_s"]
    text = format_table(RECORDS, "latex", methods=["gcn", "sgc"], target=70, columns=columns)
    assert r"\label{tab:cora-runs}" in text
    assert (
        r"""
\midrule
gcn & \textbf{81.0 $\pm$ 1.4} & 3.25 \\
sgc & 79.0 & \textbf{2.25} \\
\bottomrule
"""
        in text
    )
    assert r"Target: validation accuracy 70.00\%, as requested." in text


def test_csv_holds_plain_numbers():
    gcn, mlp, _ = read_csv(format_table(RECORDS, "csv"))
    assert (gcn["test_score"], gcn["time_to_target_s"], gcn["target"]) == ("81.0", "3.0", "79.0")
    assert (mlp["test_sd"], mlp["time_to_target_s"], mlp["never_reached"]) == ("", "", "1")


def test_an_unknown_format_is_refused_before_anything_is_read(tmp_path):
    with pytest.raises(UsageError, match="unknown format 'tex'; did you mean 'latex'"):
        format_table(tmp_path, "tex")


def test_scores_that_display_the_same_are_all_bold():
    scores = {"a": 80.04, "b": 79.96, "c": 79.94}
    [rows] = parse_tables([make_record(name, test_score=score) for name, score in scores.items()])
    assert [row["Test score"] for row in rows.values()] == ["**80.0**", "**80.0**", "79.9"]


def test_a_time_that_only_some_seeds_achieved_is_not_bold():
    [rows] = parse_tables([*RECORDS, make_record("sgc", 1, valid=(10,))])
    assert rows["sgc"]["To target (s)"] == "1.00 (1 of 2 never)"
    assert rows["gcn"]["To target (s)"] == "**3.00**"


@pytest.mark.parametrize("status", ["OOM", "timeout", "diverged", "failed"])
def test_a_run_that_did_not_finish_is_a_cell(status):
    records = [make_record(status=status, message="the\nreason")]
    [rows] = parse_tables(records)
    assert (rows["gcn"]["Test score"], rows["gcn"]["Total (s)"]) == (status, "–")
    assert f"Unfinished runs of gcn ({status}): the reason" in format_table(records)
    assert "Target" not in format_table(records)


def test_failed_seeds_show_in_the_overview_and_the_section():
    failed = [make_record(seed=2, status="OOM"), make_record(seed=3, status="diverged")]
    overview, cora, _ = parse_tables([*RECORDS, *failed, make_record(dataset="pubmed")])
    assert overview["gcn"]["cora"] == "**81.0 ± 1.4** (1 OOM, 1 diverged)"
    assert cora["gcn"]["Seeds"] == "2 of 4 (1 OOM, 1 diverged)"


def test_several_data_sets_lead_with_an_overview():
    overview, *sections = parse_tables(
        [*RECORDS, make_record("sgc", dataset="demo", synthetic=True)]
    )
    assert len(sections) == 2
    assert overview == {
        "gcn": {"cora": "**81.0 ± 1.4**", "demo (synthetic)": "–"},
        "mlp": {"cora": "55.0", "demo (synthetic)": "–"},
        "sgc": {"cora": "79.0", "demo (synthetic)": "**79.0**"},
    }


def test_overview_columns_say_what_sets_them_apart():
    changes = [{}, {"split": "full"}, {"dataset": "pubmed"}]
    overview, *_ = parse_tables([make_record(**change) for change in changes])
    assert list(overview["gcn"]) == [
        "cora, full split",
        "cora, public split",
        "pubmed, public split",
    ]


def test_device_memory_has_a_column_only_where_there_is_a_device():
    _, cpu, gpu = parse_tables([make_record(), make_record(hardware=GPU, peak_device_mib=512.0)])
    assert "Device (MiB)" not in cpu["gcn"]
    assert gpu["gcn"]["Device (MiB)"] == "**512**"


@pytest.mark.parametrize(("share", "cell"), [(0.05, None), (0.42, "42")])
def test_empty_rows_show_above_five_percent(share, cell):
    [rows] = parse_tables([make_record(empty_row_share=share)])
    assert rows["gcn"].get("Empty rows (%)") == cell


def test_mixed_protocols_are_stated():
    records = [*RECORDS, make_record("vrgcn", protocol={"hidden": 64})]
    for format in ("markdown", "latex"):
        text = format_table(records, format)
        assert "Mixed protocols: the rows did not all request the same hidden." in text
        assert "Protocol of vrgcn: hidden=64." in text
    assert read_csv(format_table(records, "csv"))[0]["mixed_protocol"] == "True"
    assert "Mixed protocols on cora." in format_table([*records, make_record(dataset="pubmed")])
    assert "Mixed" not in format_table(records, methods=["gcn", "sgc"])


def test_requested_settings_that_no_label_shows_are_noted():
    text = format_table([make_record("sage", settings={"fanouts": [5, 2], "batch_size": 8})])
    assert "- Settings of sage: fanouts=5/2, batch_size=8." in text


def test_synthetic_graphs_are_labelled_in_every_format():
    records = [make_record(dataset="demo", synthetic=True)]
    assert "## demo (synthetic):" in format_table(records)
    assert r"\caption{demo (synthetic):" in format_table(records, "latex")
    assert read_csv(format_table(records, "csv"))[0]["synthetic"] == "True"


def test_names_stay_text_in_markdown():
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(format_table(MARKUP_RECORDS))
    pieces = [piece for token in tokens for piece in token.children or []]
    assert {piece.type for piece in pieces} == {"text", "strong_open", "strong_close"}
    assert set(MARKUP_NAMES) <= {piece.content for piece in pieces}


def test_names_stay_text_in_latex():
    assert "a-{}-b &" in format_table([make_record("a--b")], "latex")
    text = format_table([make_record("[a_b] & <c>|\\")], "latex")
    assert r"{[}a\_b{]} \& \textless{}c\textgreater{}\textbar{}\textbackslash{} & gcn &" in text


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@x", "\t=1"])
def test_formulas_stay_text_in_csv(name):
    records = [make_record(name, dataset='a,"b"\r=c', peak_host_mib=-1.0)]
    for text in (format_table(records, "csv"), to_csv(export(records))):
        [row] = read_csv(text)
        assert (row["method"], row["label"]) == ("'" + name, "'" + name)
        assert (row["dataset"], row["peak_host_mib"]) == ('a,"b"\n=c', "-1.0")
    assert export(records).method[0] == name


def test_unlike_workers_pool_their_scores_and_never_their_times():
    shared = replace(CPU, shared=True)
    records = [
        make_record("gcn", 0, test_score=80.0),
        make_record("gcn", 1, test_score=82.0, hardware=shared, compute_s=7.5),
        make_record("sgc", 0, valid=(79.5,), hardware=GPU),
    ]
    overview, alone, sharing, gpu = parse_tables(records)
    assert overview == {"gcn": {"cora": "**81.0 ± 1.4**"}, "sgc": {"cora": "79.0"}}
    assert (alone["gcn"]["Total (s)"], sharing["gcn"]["Total (s)"]) == ("**3.25**", "**9.25**")
    assert list(gpu) == ["sgc"]
    text = format_table(records)
    assert text.count("79.00%, 1 point under the mean best of gcn") == 3
    assert f"transductive, on {GPU}" in text
    assert "Scores from unlike machines are pooled" in text


@pytest.mark.parametrize(
    ("later", "cell"),
    [
        ({"seed": 0, "test_score": 70.0}, "**70.0**"),
        ({"seed": 0, "status": "OOM"}, "**79.0**"),
        ({"seed": 1, "test_score": 70.0, "source_digest": "source-2"}, "**70.0**"),
    ],
)
def test_pooling_counts_a_seed_once_and_mixes_no_versions(later, cell):
    overview, *_ = parse_tables([make_record(), make_record(hardware=GPU, minute=1, **later)])
    assert overview["gcn"]["cora"] == cell


def test_pooling_keeps_settings_apart():
    overview, *_ = parse_tables(
        [make_record(settings={"k": 1}), make_record(seed=1, settings={"k": 2}, hardware=GPU)]
    )
    assert list(overview) == ["gcn (k=1)", "gcn (k=2)"]


def make_tuned(method, lr, budget="20 trials", **changes):
    protocol = {"lr": lr} | changes.pop("protocol", {})
    return make_record(method, tuning=budget, protocol=protocol, **changes)


def test_an_equal_budget_is_stated_and_is_no_mixed_protocol():
    records = [make_tuned("gcn", 0.0123456), make_tuned("sgc", 0.2, settings={"hops": 3})]
    text = format_table(records)
    assert list(parse_tables(records)[0]) == ["gcn", "sgc"]
    assert "- Tuning: 20 trials for each row, on validation scores." in text
    assert "- Tuned settings of gcn: lr=0.0123." in text
    assert "- Tuned settings of sgc: hops=3, lr=0.2." in text
    assert "Mixed" not in text
    assert read_csv(format_table(records, "csv"))[0]["tuning"] == "20 trials"
    wider = make_tuned("mlp", 0.1, protocol={"hidden": 64})
    assert "did not all request the same hidden." in format_table([*records, wider])


def test_unequal_budgets_are_stated():
    text = format_table([make_record(), make_tuned("gcn", 0.1), make_tuned("sgc", 0.2, "60 s")])
    assert "Unequal tuning: none for gcn; 20 trials for gcn (tuned); 60 s for sgc (tuned)." in text


def test_tuned_rows_of_one_method_are_told_apart_briefly():
    records = [
        make_tuned("sage", 0.1, settings={"aggregator": "max", "batch_size": 64}),
        make_tuned("sage", 0.2, settings={"aggregator": "sum", "batch_size": 32}),
        make_tuned("gcn", 0.1),
        make_tuned("gcn", 0.2, "50 trials"),
    ]
    assert list(parse_tables(records)[0]) == [
        "gcn (budget=20 trials)",
        "gcn (budget=50 trials)",
        "sage (aggregator=max)",
        "sage (aggregator=sum)",
    ]


def test_tuned_rows_form_a_table_of_methods_by_layers():
    records = [
        make_tuned(method, lr, layer=layer, protocol={"layer": layer})
        for method in ("gcn", "labor")
        for layer, lr in (("gcn", 0.1), ("sage", 0.2))
    ]
    by_layer, _ = parse_tables(records)
    assert list(by_layer) == ["gcn", "labor"] and {"gcn", "sage"} <= by_layer["labor"].keys()


def test_placement_precision_and_a_memory_limit_show_when_present():
    protocol = {"placement": "host", "precision": "tf32", "memory_limit": 512}
    records = [make_record(hardware=GPU, default_protocol=protocol)]
    [rows] = parse_tables(records)
    assert (rows["gcn"]["Placement"], rows["gcn"]["Precision"]) == ("host", "tf32")
    assert "memory_limit=512" in format_table(records)
    [rows] = parse_tables([make_record(default_protocol=protocol | {"precision": "float32"})])
    assert not {"Placement", "Precision"} & set(rows["gcn"])


def test_a_row_shows_every_placement_that_its_finished_seeds_had():
    records = [
        make_record(
            seed=seed, hardware=GPU, status=status, default_protocol={"placement": placement}
        )
        for seed, (status, placement) in enumerate(
            [("ok", "host"), ("ok", "device"), ("OOM", "auto")]
        )
    ]
    assert parse_tables(records)[0]["gcn"]["Placement"] == "device, host"


def test_a_plain_table_of_text_is_set_in_every_format():
    table = Table.from_rows("T", ["Name", "N"], [["=a_b", "1"]], ["A note."], numeric=["N"])
    assert "| ---- | -: |\n| =a_b |  1 |" in to_markdown([table])
    assert r"=a\_b & 1 \\" in to_latex([table])
    assert to_csv(table.to_frame()) == "Name,N\n'=a_b,1\n"


def test_many_rows_of_one_method_do_not_make_its_defaults_the_protocol():
    variants = [make_record("a", settings={"k": k}, default_protocol={"lr": 1}) for k in range(3)]
    text = format_table([*variants, make_record(), make_record("mlp")])
    assert "Protocol: layers=2, hidden=16, epochs=3, lr=0.01." in text
