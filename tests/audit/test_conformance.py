import re

import numpy as np
import pytest
import torch

from harness import PluginError, assert_passes_audit, format_audit, run_audit
from harness.audit.config import MethodConfig
from harness.audit.conformance import check_inference, check_seeding
from harness.audit.graphs import HUBS
from harness.plugin.registry import Registry
from tests.audit import planted


@pytest.mark.parametrize(
    ("method", "problem"),
    [
        (planted.SkipsATarget, "node 4 was none"),
        (planted.Unseeded, "the same seed must give the same"),
        (planted.WritesFeatures, "must not change the graph or the features"),
        (planted.WritesOperator, "must not change its operator"),
        (planted.OneBlock, "a list of 2 blocks"),
        (planted.InfiniteWeight, "must be finite"),
        (planted.Endless, "one epoch and end"),
        (planted.NeedsAnEdge, r"division by zero \(planted.py, line .*'no edges'"),
        (planted.CustomLayers, "the same output in training and in inference"),
        (planted.Exits, "SystemExit: no luck"),
        (planted.OddClaim, "the claim must be"),
        (planted.OddAuditSettings, "did you mean 'width'"),
        (planted.NoisyHistory, "with fresh history it must be exact"),
    ],
)
def test_a_broken_rule_is_reported_under_the_plugins_name(method, problem):
    row = run_audit(method, workers=0, draws=1).iloc[-1]
    assert (row["method"], row["conforms"], row["passed"]) == (method.name, False, False)
    assert re.search(problem, row["problems"])


def test_a_plugin_that_writes_to_its_graph_harms_no_other():
    frame = run_audit([planted.WritesFeatures, "gcn"], workers=0)
    assert frame["passed"].tolist() == [False, True]


def test_a_process_that_dies_does_not_stop_the_others():
    frame = run_audit([planted.Dies, "mlp"], workers=1)
    assert frame["problems"].tolist() == ["its process exited with status 3", ""]


def test_a_plugin_that_hangs_times_out_and_is_not_said_to_break_the_contract():
    frame = run_audit(planted.Hangs, timeout=1)
    [row] = frame.itertuples()
    assert (row.status, row.conforms, row.passed) == ("timeout", True, False)
    text = format_audit(frame)
    assert "did not finish in 1 s" in text and "BREAKS" not in text and "BROKEN" not in text


def test_the_inference_check_allows_dropout_and_batch_norm_but_no_dependence_on_the_batch(
    monkeypatch,
):
    config = MethodConfig(planted.CustomLayers())
    for layer_class in (planted.UsesDropout, planted.UsesFunctionalDropout):
        monkeypatch.setattr(planted.CustomLayers, "layer_class", layer_class)
        check_inference(config, HUBS)
    monkeypatch.setattr(planted.CustomLayers, "layer_class", planted.CentresRows)
    with pytest.raises(PluginError, match="the same output in training and in inference"):
        check_inference(config, HUBS)


@planted.plugin("noisy-weights")
class NoisyWeights(planted.Neighbours):
    noise: float = 0.0

    def draw(self, rows, rng):
        block = super().draw(rows, rng)
        factors = 1 + self.noise * np.random.default_rng().normal(size=len(block.values))
        return block.with_values(block.values * torch.tensor(factors).float())


def test_the_seeding_check_allows_rounding_errors_and_no_more():
    check_seeding(MethodConfig(NoisyWeights(noise=1e-6)), HUBS)
    with pytest.raises(PluginError, match="the same seed"):
        check_seeding(MethodConfig(NoisyWeights(noise=1e-3)), HUBS)


def test_a_method_without_a_network_is_audited_and_an_unseeded_one_is_caught(monkeypatch):
    assert_passes_audit("label-propagation")

    def predict_targets(self, targets, train):
        return torch.from_numpy(np.random.default_rng().random((len(targets), train.num_classes)))

    monkeypatch.setattr(Registry().methods["label-propagation"], "predict_targets", predict_targets)
    with pytest.raises(AssertionError, match="same seed"):
        assert_passes_audit("label-propagation")
