"""The commands of docs/tutorial.md, from a new method to a table and a figure."""

import re
import shlex
from contextlib import nullcontext
from functools import partial

import pytest
from typer.testing import CliRunner

import harness
from harness.audit.graphs import TEST_GRAPHS
from harness.audit.measuring import measure_errors
from harness.audit.verdict import Verdict
from harness.cli import app
from tests.commands import ROOT
from tests.in_process import InProcess

BUDGETS = (1400, 1800, 2200)
SAMPLERS = ("graphsage", "labor", "mine")
# Fewer seeds, epochs and draws than the manual's.
SHORTENED = {
    "run": ["--seeds=2", "--epochs=2"],
    "audit": ["--draws=1", "--variance-draws=8", "--workers=1"],
}


def test_a_new_sampler_is_compared_at_three_budgets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    executor = InProcess(monkeypatch)
    monkeypatch.setattr("harness.audit.api.LocalExecutor", lambda *_: nullcontext(executor))
    # Other tests cover the audit's verdicts and the report's other figures, which take longest.
    for name, value in {
        "audit.job.TEST_GRAPHS": TEST_GRAPHS[:1],
        "audit.job.EDGE_CASES": (),
        "audit.job.LARGE": TEST_GRAPHS[0],
        "audit.job.compute_verdict": lambda *_: Verdict("consistent"),
        "audit.job.compute_pooled_verdict": lambda *_: Verdict("consistent"),
        "audit.job.measure_errors": partial(measure_errors, training_steps=2),
        "training.calibration._MIN_PILOT_EPOCHS": 2,
        "report.page.PANEL_KINDS": (),
    }.items():
        monkeypatch.setattr(f"harness.{name}", value)
    manual = (ROOT / "docs/tutorial.md").read_text("utf-8")
    script = "".join(re.findall(r"(?s)```sh\n(.*?)```", manual))
    outputs = {}
    for line in script.replace("\\\n", "").splitlines():
        _, command, *arguments = shlex.split(line)
        arguments = [command, *arguments, *SHORTENED.get(command, ())]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        outputs[command] = result.stdout

    (excerpt,) = re.findall(r"(?s)```python\n(.*?)```", manual)
    assert all(line in (tmp_path / "mine.py").read_text() for line in excerpt.splitlines())
    rows = harness.table(tmp_path / "runs").set_index(["method", "budget"])
    assert list(rows.loc["gcn"].index) == [""]
    assert r"\begin{tabular}" in outputs["table"]
    for method in SAMPLERS:
        for budget in BUDGETS:
            row = rows.loc[method, f"{budget:,} nodes"]
            assert row.nodes_per_step == pytest.approx(budget, rel=0.03)
            assert row.notna().sampling_gap
            cells = rf"(?m)^{method} &.*{budget:,} nodes.*& {row.nodes_per_step:.0f} &"
            assert re.search(cells, outputs["table"]), outputs["table"]
    figure = tmp_path / "runs/figures/score-and-cost-by-nodes-per-step.pdf"
    assert figure.read_bytes().startswith(b"%PDF")
    assert "Sampling variance (sage)" in (tmp_path / "runs/report.html").read_text("utf-8")
