import json
from pathlib import Path

import typer
from typer.testing import CliRunner

from harness.cli.data_commands import import_command, info_command

app = typer.Typer()
app.command("import")(import_command)
app.command("info")(info_command)


def output(line):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def test_import_then_info(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("n.csv").write_text("id,f,g,label\na,1,0,x\nb,0,0,x\nc,2,0,y\nd,3,0,y\ne,4,0,\n")
    Path("e.csv").write_text("a,b\nb,c\nb,e\n")
    report = output("import demo --edges e.csv --nodes n.csv --ignore g --synthetic")
    assert "5 nodes, 3 edges, 1 features, 2 classes (synthetic)" in report
    assert report.endswith("--dataset ./demo\n")
    facts = json.loads(output("info ./demo --json"))
    expected = {"nodes": 5, "edges": 3, "features": 1, "classes": 2, "isolated": 1, "labelled": 4}
    expected |= {"homophily": 0.5, "max_degree": 3, "feature_density": 0.8, "split": "random"}
    assert {key: facts[key] for key in expected} == expected


def test_info_says_that_a_generated_graph_is_synthetic():
    lines = [line.split() for line in output("info demo").splitlines()]
    assert ["synthetic", "yes"] in lines and ["nodes", "3,000"] in lines
