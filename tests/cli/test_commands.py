import csv
import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from harness.cli import app
from harness.plugin.registry import Registry
from tests.commands import gnn_harness

DEFAULT = {"mlp", "gcn", "graphsage", "fastgcn-uniform", "fastgcn-is", "vrgcn", "sgc"}
DEFAULT |= {"clustergcn", "clustergcn-vanilla", "label-propagation"}


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("first")
    done = gnn_harness("run", "--seeds", 1, "--epochs", 60, cwd=directory)
    assert done.returncode == 0, done.stderr
    return directory, done


def test_run_compares_the_default_methods_on_the_synthetic_demo(first_run):
    _, done = first_run
    assert "demo (synthetic)" in done.stdout
    assert all(line.startswith("[") for line in done.stderr.splitlines() if line)
    rows = [line.split("|")[1].strip() for line in done.stdout.splitlines() if line.startswith("|")]
    assert {row.split()[0] for row in rows[2:]} == DEFAULT | {"constant"}
    assert "[12/12]" in done.stderr and "[12/12]" not in done.stdout


def test_export_has_the_promised_columns_and_edges_matter(first_run):
    directory, _ = first_run
    rows = list(csv.DictReader(gnn_harness("export", "runs", cwd=directory).stdout.splitlines()))
    promised = (
        "dataset method seed status valid_score test_score epochs steps prepare_s train_s eval_s "
        "peak_host_mib peak_device_mib label settings split device"
    )
    assert set(promised.split()) <= set(rows[0])
    rows = [row for row in rows if row["method"] != "label-propagation"]
    assert {(row["status"], row["epochs"], row["device"]) for row in rows} == {("ok", "60", "cpu")}
    scores = {row["method"]: float(row["test_score"]) for row in rows}
    mlp = scores.pop("mlp")
    assert min(scores.values()) > mlp + 15


def test_a_second_run_repeats_nothing_and_table_prints_the_same(first_run):
    directory, done = first_run
    written = {path: path.stat().st_mtime_ns for path in directory.rglob("*.json")}
    again = gnn_harness("run", "--seeds", 1, "--epochs", 60, cwd=directory)
    assert "12 of 12 runs are already in runs" in again.stderr
    assert {path: path.stat().st_mtime_ns for path in directory.rglob("*.json")} == written
    assert again.stdout == done.stdout == gnn_harness("table", "runs", cwd=directory).stdout


def test_list_shows_every_method_with_its_claim_and_settings(tmp_path):
    shown = gnn_harness("list", cwd=tmp_path).stdout
    assert all(f"\n  {name} (" in shown for name in Registry().methods)
    assert all(text in shown for text in ("vrgcn (unbiased", "neighbours=2", "pubmed"))


@pytest.mark.parametrize("command", ["", "run", "tune", "audit", "reproduce"])
def test_help_shows_no_value_for_a_flag(command):
    result = CliRunner().invoke(app, [*command.split(), "--help"])
    assert "--help" in result.output and "bool" not in result.output


def test_info_prints_json(tmp_path):
    facts = json.loads(gnn_harness("info", "demo", "--json", cwd=tmp_path).stdout)
    assert (facts["nodes"], facts["classes"], facts["synthetic"]) == (3000, 6, True)


def test_the_command_line_starts_without_heavy_imports():
    code = "import sys, harness.cli; print(*{'torch', 'numpy', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
