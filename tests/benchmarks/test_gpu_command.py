"""The driver of `tox -e gpu`, with stages that need no GPU."""

import sys
from types import SimpleNamespace

from benchmarks.gpu import __main__ as command


def test_no_stage_reads_a_data_set_that_would_be_downloaded(tmp_path, monkeypatch):
    monkeypatch.setenv("GNN_HARNESS_DATA", str(tmp_path))
    stages = command.list_stages("runs", 1)
    assert "--dataset=demo" in stages["run"].arguments
    assert "not real_data" in stages["training"].arguments


def test_each_stage_leaves_its_log_and_status_whatever_the_others_do(tmp_path, monkeypatch):
    (tmp_path / "slow.py").write_text("import time\nprint('first row')\ntime.sleep(600)\n")
    stages = {
        "passing": command.Stage(["platform"], 60),
        "slow": command.Stage(["slow"], 3),
        "failing": command.Stage(["missing_module"], 60),
        "late": command.Stage(["platform"], 0),
    }
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["gpu"])
    monkeypatch.setattr(command, "list_stages", lambda *_: stages)
    monkeypatch.setattr(command, "version", lambda name: "1")
    monkeypatch.setattr(
        command, "choose_hardware", lambda *_: SimpleNamespace(processor="Mock", threads=1)
    )
    assert command.main() == 1
    lines = (tmp_path / "build/gpu/summary.txt").read_text().splitlines()[1:]
    expected = ["passing: passed", "slow: timed out", "failing: failed", "late: not started"]
    assert [line.partition(" (")[0] for line in lines] == expected
    assert (tmp_path / "build/gpu/slow.log").read_text().startswith("first row")
