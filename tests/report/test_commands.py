import subprocess
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from harness.cli.report_commands import export_command, report_command, table_command
from harness.errors import UsageError
from harness.records import Store
from harness.report import format_table, write_report
from tests.commands import COMMAND
from tests.records.examples import make_record


@pytest.fixture
def invoke(tmp_path):
    for dataset in ("cora", "pubmed"):
        for method in ("gcn", "sgc", "=mine"):
            Store(tmp_path).save(make_record(method, dataset=dataset))
    app = typer.Typer()
    app.command("table")(table_command)
    app.command("report")(report_command)
    app.command("export")(export_command)
    return lambda command, *options: CliRunner().invoke(
        app, [command, str(tmp_path), *options], catch_exceptions=False
    )


def test_table_prints_markdown_by_default(invoke, tmp_path):
    assert invoke("table").stdout == format_table(tmp_path, "markdown")


def test_table_passes_on_its_options(invoke, tmp_path):
    options = "--format latex --dataset cora --method gcn --method sgc --target 65 --baseline sgc"
    options += " --columns test_score,test_difference --columns epoch_s"
    expected = format_table(
        tmp_path,
        "latex",
        datasets=["cora"],
        methods=["gcn", "sgc"],
        target=65,
        baseline="sgc",
        columns=["test_score", "test_difference", "epoch_s"],
    )
    assert invoke("table", *options.split()).stdout == expected


def test_export_prints_one_line_a_run(invoke):
    heading, *lines = invoke("export").stdout.splitlines()
    assert heading.startswith("dataset,method,seed,status,valid_score,test_score,epochs,steps,")
    assert lines[0].startswith("cora,'=mine,0,ok,80.0,79.0,3,3,0.5,2.5,0.25,100.0,,'=mine,{},")
    assert len(lines) == 6


def test_report_prints_the_answer_and_writes_the_page_and_the_figures(invoke, tmp_path):
    (tmp_path / "figures").mkdir()
    for name in ("accuracy-time-2.png", "mine.png"):
        (tmp_path / "figures" / name).touch()
    printed = invoke("report", "--dataset", "cora", "--method", "sgc").stdout
    assert printed.startswith("cora: accuracy, public split, transductive\n  For accuracy: sgc.")
    assert str(tmp_path / "report.html") in printed
    assert "pubmed" not in (tmp_path / "report.html").read_text("utf-8")
    kinds = ("accuracy-time", "accuracy-host-memory", "validation-curves", "time-breakdown")
    expected = {f"{kind}.{suffix}" for kind in kinds for suffix in ("pdf", "png")}
    assert {path.name for path in (tmp_path / "figures").iterdir()} == expected | {"mine.png"}


def test_a_report_that_cannot_be_written_says_so(invoke, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="cannot write the report to"):
        invoke("report", "--out", str(tmp_path / "file"))


def test_an_unknown_method_is_a_usage_error(invoke):
    with pytest.raises(UsageError, match="unknown method 'gnc'"):
        invoke("table", "--method", "gnc")


@pytest.mark.parametrize("command", ["table", "export", "report"])
def test_commands_take_several_directories(invoke, tmp_path, command):
    Store(tmp_path / "second").save(make_record("extra", valid=(99,)))
    options = ["--dataset", "cora"] * (command != "export")
    output = invoke(command, str(tmp_path / "second"), "--baseline", "gcn", *options).stdout
    assert "extra" in output
    assert command == "report" or "sgc" in output


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_standard_output_gives_one_message(tmp_path):
    Store(tmp_path).save(make_record())
    with Path("/dev/full").open("w") as full:
        command = [*COMMAND, "export", str(tmp_path)]
        process = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert process.stderr == "error: cannot write to standard output: No space left on device\n"
    assert process.returncode == 2


def test_a_write_that_stops_midway_leaves_no_truncated_file(tmp_path):
    resource = pytest.importorskip("resource")

    def read_files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    write_report([make_record()], tmp_path)
    before, limits = read_files(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(UsageError, match="File too large"):
            write_report([make_record()], tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_files() == before
