"""The command, the Python call and the helper for pytest."""

import numpy as np
import pandas
import pytest

from harness import Dataset, UsageError, assert_passes_audit, format_audit, run_audit
from harness.audit.figure import plot_error_against_cost
from harness.audit.verdict import Verdict
from tests.audit import planted
from tests.commands import gnn_harness

PLUGIN = """
from dataclasses import dataclass
from harness import Method, register

@register("mine")
@dataclass
class Mine(Method):
    k: int = 15
    claim = "unbiased"

    def batches(self, targets, rng):
        def draw(rows, hop):
            block = self.exact.sample(rows, self.k, rng)
            return block.with_values(0.9 * block.values)

        yield self.expand(targets, draw)
"""


def create_synthetic_dataset(nodes):
    rng = np.random.default_rng(0)
    x, y, edges = rng.random((nodes, 4)), np.arange(nodes) % 2, rng.integers(nodes, size=(2, 3000))
    return Dataset.from_arrays("random", x=x, y=y, edge_index=edges, synthetic=True)


def test_a_refuted_claim_exits_1_and_shows_the_graph_and_the_entry(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    done = gnn_harness("audit", "--plugin", "mine.py", "--variance-draws", 8, cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    assert "mine is REFUTED as unbiased" in done.stdout
    assert "entry (" in done.stdout
    assert "synthetic graph 'path'" in done.stdout
    assert "graphsage" not in done.stdout


def test_true_claims_exit_0_and_out_holds_the_tables_and_the_figure(tmp_path):
    done = gnn_harness(
        "audit", "gas", "sgc", "--out", "out", "--workers", 0, "--variance-draws", 8, cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "out/audit.md").read_text(encoding="utf-8") == done.stdout
    assert "demo (synthetic)" in done.stdout
    assert "False-alarm rate: at most 0.001" in done.stdout
    assert pandas.read_csv(tmp_path / "out/audit.csv")["verdict"].tolist() == [
        "biased",
        "consistent",
    ]
    assert (tmp_path / "out/error-against-cost.png").read_bytes().startswith(b"\x89PNG")


def test_a_directory_keeps_earlier_audits_and_resumes_them(tmp_path, monkeypatch):
    options = {"workers": 0, "draws": 1, "out": tmp_path}
    first = run_audit("mlp", **options)
    run_audit("gcn", layer=["gcn", "sage"], **options)
    monkeypatch.setattr("harness.audit.job.AuditSpec.execute", None)
    pandas.testing.assert_frame_equal(run_audit("mlp", **options), first)
    table = pandas.read_csv(tmp_path / "audit.csv", keep_default_na=False)
    assert list(zip(table.method, table.layer, strict=True)) == [
        ("gcn", "gcn"),
        ("gcn", "sage"),
        ("mlp", ""),
    ]
    assert "gcn (layer=sage)" in (tmp_path / "audit.md").read_text("utf-8")


def test_a_users_mistake_exits_2(tmp_path):
    done = gnn_harness("audit", "graphsag", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert "did you mean 'graphsage'" in done.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": "graphsage:fanouts=1/2/3"}, "3 values for 2 layers"),
        ({"datasets": "coraa"}, "did you mean 'cora'"),
        ({"draws": 0}, "draws=0 is impossible"),
        ({"variance_draws": 7}, "variance_draws=7 is impossible"),
        ({"nodes_per_step": [100, 0]}, "nodes_per_step"),
        ({"seed": -1}, "seed=-1 is impossible"),
        ({"false_alarm_rate": 1}, "between 0 and 1"),
        ({"workers": -1}, "workers=-1 is impossible"),
        ({"workers": 0, "timeout": 5}, "needs a worker"),
        ({"layer": ["gcn", "gta"]}, "unknown layer"),
        ({"out": __file__}, "cannot write to"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(options, message):
    with pytest.raises(UsageError, match=message):
        run_audit(**options)


def test_audit_settings_that_an_imposed_layer_rules_out_are_left_out():
    frame = run_audit("vrgcn", layer="sage", workers=0, draws=1)
    assert frame["label"].tolist() == ["vrgcn", "vrgcn:estimator=ns", "vrgcn:precompute=false"]
    assert frame["passed"].all()


def test_under_attention_the_claim_is_dropped_but_the_blocks_are_still_tested():
    frame = run_audit(["labor", planted.NoFactor], layer="gat", workers=0, draws=1500)
    assert (set(frame["claim"]), set(frame["block_claim"])) == ({"biased"}, {"unbiased"})
    assert frame["passed"].tolist() == [True, False]
    assert frame["conforms"].all()
    assert "no-factor (layer=gat) is REFUTED as unbiased" in format_audit(frame)


def test_the_helper_passes_a_correct_plugin():
    [row] = assert_passes_audit(planted.Neighbours).itertuples()
    assert (row.verdict, row.exact) == ("consistent", False)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (planted.NoFactor, "no-factor is REFUTED"),
        (planted.OneBlock, "one-block BREAKS THE CONTRACT"),
        (planted.Neighbours(width=20_000), "nothing was sampled"),
    ],
)
def test_the_helper_fails_what_is_refuted_broken_or_untested(method, message):
    with pytest.raises(AssertionError, match=message):
        assert_passes_audit(method)


@planted.plugin("wrong-when-large")
class WrongWhenLarge(planted.Neighbours):
    def draw(self, rows, rng):
        block = super().draw(rows, rng)
        return block.with_values(block.values * (1.1 if self.graph.num_nodes == 1000 else 1))


def test_a_named_data_set_is_tested_by_its_pooled_sum(monkeypatch):
    methods = [planted.Neighbours(width=2), WrongWhenLarge(width=2)]
    monkeypatch.setattr("harness.audit.job.compute_verdict", lambda *_: Verdict("consistent"))
    frame = run_audit(methods, create_synthetic_dataset(1000), workers=0)
    right, wrong = frame.itertuples()
    assert (right.dataset_verdict, right.passed) == ("consistent", True)
    assert 0 < right.dataset_detectable_bias < 0.02
    assert (wrong.verdict, wrong.refuted) == ("biased", True)
    assert "the sum of the block is off by +10" in wrong.evidence
    assert "on random (synthetic)" in wrong.evidence
    assert "pooled sum alone" in format_audit(frame)


def test_the_figure_gives_a_method_one_colour_of_its_own():
    frame = run_audit(["ladies", "mlp", planted.OneBlock], workers=0, draws=1)
    axes = plot_error_against_cost(frame).axes[0]
    ladies, released, mlp, _ = axes.lines
    assert ladies.get_color() == released.get_color() != mlp.get_color()
    first = frame.iloc[0]
    assert ladies.get_xdata()[0] == first["nodes_per_step"] + first["edges_per_step"]
    assert "demo (synthetic)" in axes.get_title("left")


@pytest.mark.real_data
def test_a_real_data_set():
    [row] = assert_passes_audit("graphsage:fanouts=2", "cora").itertuples()
    assert (row.dataset_verdict, row.synthetic) == ("consistent", False)
