import re
import shutil
import subprocess

import pytest

from harness.report import Table, format_table, to_latex
from tests.records.examples import GPU, make_record
from tests.report.examples import MARKUP_NAMES, make_run, make_runs

pytestmark = pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")

SETTINGS = {"fanouts": [15, 10, 5], "batch_size": 1024, "aggregator": "maxpool", "replace": True}
ON_GPU = {"hardware": GPU, "peak_device_mib": 12345.0, "default_protocol": {"placement": "device"}}
TUNED = {"tuning": "20 trials", "settings": SETTINGS}
RECORDS = [
    *(make_record(name, dataset=name) for name in MARKUP_NAMES),
    *(make_record(name, 1, dataset=name, status="failed", message=name) for name in MARKUP_NAMES),
    *(make_record("graphsage", settings=each, **ON_GPU) for each in (SETTINGS, {})),
    *(make_record(f"method-{index}", dataset="tall") for index in range(70)),
    *(make_record(f"m{index}", dataset="tuned", **TUNED) for index in range(40)),
    make_record(dataset="broken", status="failed", message="/a/long/path" * 15),
]


def compile_document(directory, body, options="", packages="booktabs"):
    # \makebox would suppress the warning for a table that extends into the margins.
    body = body.replace(r"\makebox[\linewidth]", "")
    preamble = rf"\documentclass[{options}]{{article}}\usepackage{{{packages}}}\begin{{document}}"
    (directory / "paper.tex").write_text(f"{preamble}\n{body}\\end{{document}}\n", "utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stdout
    return process.stdout


@pytest.mark.parametrize("options", ["", "twocolumn"])
def test_markup_wide_and_tall_tables_compile_and_fit_the_page(tmp_path, options):
    prose = Table.from_rows("Prose", ["Name", "Why"], [["W" * 30, "a long reason, ≥ 2× " * 12]])
    body = format_table(RECORDS, "latex") + to_latex([prose])
    log = compile_document(tmp_path, body, options, "booktabs,graphicx")
    assert "Overfull" not in log
    assert "too large" not in log
    labels = re.findall(r"\\label\{(.*?)\}", body)
    assert len(set(labels)) == len(labels) == body.count(r"\caption")
    assert "method-69 &" in body
    assert "Tuned settings of m39" in body


def test_a_usual_table_stays_in_one_piece():
    records = [
        make_record(name, seed, valid=(50 + 30 * seed,), empty_row_share=0.5)
        for name in ("gcn", "clustergcn-vanilla")
        for seed in range(2)
    ]
    assert "continued" not in format_table(records, "latex", target=70)


def test_default_columns_fit_a_two_column_page_with_booktabs_alone(tmp_path):
    records = [
        *make_runs("gcn", 80, seconds=123, edges_per_step=2e7, nodes_per_step=2e6),
        *make_runs("clustergcn-vanilla", 79, jitter=1, converged=False, empty_row_share=0.5),
        *make_runs("fastgcn-uniform", 30, cpu_contention=True),
        make_run("sgc", status="n/a", message="needs a linear layer"),
    ]
    wide = format_table(records, "latex", baseline="gcn")
    narrow = format_table(records, "latex", columns="test_score")
    assert r"\begin{table*}" in wide
    assert r"\begin{table}" in narrow
    assert "Overfull" not in compile_document(tmp_path, wide + narrow, "twocolumn")
