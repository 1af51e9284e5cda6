import subprocess
import sys

import numpy as np
import pytest
import torch
from torch_geometric.data import Data

import harness
from harness.scaffold import new_method

HUNGRY = """
from dataclasses import dataclass
import torch
import harness

@harness.register("hungry")
@dataclass
class Hungry(harness.Method):
    mib: int = 0
    claim = "exact"

    def prepare(self, graph):
        if graph.num_nodes > 100:
            torch.ones(self.mib, 2**18)

    def batches(self, targets, rng):
        yield self.expand(targets, lambda rows, hop: self.exact.rows(rows))

runs = harness.run("demo", [Hungry(200), Hungry, Hungry(100)], seeds=1, epochs=2, progress=False)
print(*runs.peak_host_mib, runs.test_score.nunique())
"""


def test_a_script_without_a_main_guard_gets_each_runs_own_peak(tmp_path):
    (tmp_path / "script.py").write_text(HUNGRY)
    printed = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
    large, none, medium, distinct_scores = map(float, printed.split())
    assert none + 50 < medium < large - 50
    assert distinct_scores == 1


def test_a_pyg_graph_runs_inductively_and_other_content_is_run_anew(tmp_path):
    generator = torch.Generator().manual_seed(0)
    y = torch.arange(90) % 3
    x = torch.eye(3)[y] + 0.1 * torch.randn(90, 3, generator=generator)
    edges = torch.stack([torch.arange(87), torch.arange(3, 90)])
    options = {"seeds": [4], "inductive": True, "metric": "macro-f1", "out": tmp_path}
    (run,) = harness.run(Data(x=x, y=y, edge_index=edges), "sgc", **options).itertuples()
    assert (run.status, run.seed, run.split, run.test_score) == ("ok", 4, "random", 100)

    shuffled = y[torch.randperm(90, generator=generator)]
    (other,) = harness.run(Data(x=x, y=shuffled, edge_index=edges), "sgc", **options).itertuples()
    assert other.test_score < 80
    assert list(harness.export(tmp_path).test_score) == [other.test_score]


def test_editing_a_plugin_reruns_only_its_own_methods(tmp_path, capsys):
    first, second = new_method("first", tmp_path), new_method("second", tmp_path)
    options = {"plugins": [first, second], "seeds": 1, "epochs": 3, "out": tmp_path}
    before = harness.run("demo", ["first", "second", "sgc"], **options).set_index("method")
    first.write_text(first.read_text().replace("setting(0.5,", "setting(0.2,"))
    capsys.readouterr()
    harness.run("demo", ["first", "second", "sgc"], **options)
    assert "2 of 3 runs are already" in capsys.readouterr().err
    after = harness.export(tmp_path).set_index("method")
    assert len(after) == 3 and "0.2" in after.settings["first"]
    kept = ["second", "sgc"]
    np.testing.assert_allclose(after.train_s[kept], before.train_s[kept])


def test_an_unknown_option_names_the_nearest(tmp_path):
    with pytest.raises(harness.UsageError, match=r"'hiden'.*'hidden'"):
        harness.run(hiden=3, out=tmp_path)
