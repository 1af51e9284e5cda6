"""The audit catches planted faults, and passes the plugins that they were planted in."""

import re
from functools import cache

import pytest
import torch

from harness import run_audit
from harness.audit.api import DRAWS, FALSE_ALARM_RATE
from harness.audit.config import MethodConfig
from harness.audit.graphs import IRREGULAR
from harness.audit.verdict import TOLERANCES, Verdict, compute_verdict, create_trials
from harness.plugin.registry import Registry
from harness.training.loader import Loader
from tests.audit import planted
from tests.audit.false_alarms import count_verdicts


@cache
def get_verdict(spec, draws=DRAWS, seed=0):
    [method] = Registry().select([spec])
    return compute_verdict(MethodConfig(method, seed=seed), FALSE_ALARM_RATE, draws)


@pytest.mark.parametrize(
    "kind",
    [
        planted.NoFactor,
        planted.TooHigh,
        planted.TooLow,
        planted.NeverLast,
        planted.SkewedRow,
        planted.NoImportance,
        planted.NoReplacement,
        planted.Reversed,
        planted.ReversedDraw,
        planted.InventedEdge,
        planted.BuiltInWidthHalved,
    ],
)
def test_a_fault_in_the_blocks_is_shown_at_an_entry(kind):
    verdict = get_verdict(kind)
    assert verdict.name == "biased"
    assert re.search(r"entry \(\d+, \d+\)", verdict.bias)
    assert "synthetic graph" in verdict.bias


def test_history_written_before_it_is_read_shows_in_the_forward_pass():
    verdict = get_verdict(planted.EarlyOwnHistory)
    assert verdict.name == "biased"
    assert "layer 2: the forward pass" in verdict.bias


def test_the_same_fault_in_the_harness_would_show(monkeypatch):
    def read_after_writing(loader, index, access):
        rows = read_history(loader, index, access)
        if access.read_nodes is not None:  # In the forward test, fresh rows are -history.
            rows[torch.isin(access.read_nodes, access.written_nodes)] *= -1
        return rows

    read_history = Loader._read_history
    monkeypatch.setattr(Loader, "_read_history", read_after_writing)
    [method] = Registry().select(["vrgcn"])
    assert "the forward pass" in compute_verdict(MethodConfig(method), FALSE_ALARM_RATE, DRAWS).bias


@pytest.fixture
def _skip_main_trials(monkeypatch):
    """Leaves the tests of whole epochs and of the large graph, and saves the others' draws."""
    monkeypatch.setattr("harness.audit.verdict._draw_until_decided", lambda *_: Verdict())
    monkeypatch.setattr("harness.audit.verdict._find_refutation", lambda *_: False)


@pytest.mark.usefixtures("_skip_main_trials")
@pytest.mark.parametrize(
    ("method", "finding"),
    [
        (planted.FirstNeighbours(), r"row (7|69999) over columns .* 'large'"),
        (planted.First4096Neighbours(), r"row 7 over columns .* 'large'"),
        (planted.DropsLargeIds(), r"over columns \d+ to 6\d{4} is off by -100"),
        (planted.WrapsLargeIds(), r"where the operator has 0, .* 'large'"),
        (planted.WrongNinthBatch(), r"in the last batch of an epoch is off by \+"),
        (planted.TargetsByDegree(), r"the loss: node \d+ has a mean weight"),
        (planted.UnweightedSAINT("edge", normalisation="exact"), r"the loss: node \d+"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_fault_at_high_degrees_large_ids_late_batches_or_in_the_loss_is_shown(method, finding):
    assert re.search(finding, compute_verdict(MethodConfig(method), FALSE_ALARM_RATE, DRAWS).bias)


@pytest.mark.usefixtures("_skip_main_trials")
@pytest.mark.parametrize(
    "spec", [planted.ReweightedTargetsByDegree, "graphsaint:sampler=edge,normalisation=exact"]
)
def test_correct_loss_weights_raise_no_alarm(spec):
    [method] = Registry().select([spec])
    verdict = compute_verdict(MethodConfig(method), FALSE_ALARM_RATE, DRAWS)
    assert verdict.draws > 0 and verdict.bias is None


@pytest.mark.parametrize(
    "spec",
    [
        planted.Layers,
        planted.ControlVariate,
        planted.OwnHistory,
        planted.BuiltInWidth,
        "graphsage:normalise=true",
    ],
)
def test_a_correct_plugin_is_consistent_and_says_what_it_could_have_seen(spec):
    verdict = get_verdict(spec)
    assert (verdict.name, verdict.fresh_history_error) == ("consistent", None)
    assert all(0 < verdict.detectable[kind] < most for kind, most in TOLERANCES.items())


def test_correct_plugins_raise_no_false_alarm_over_seeds():
    """The cheap form of `python -m tests.audit.false_alarms 100 ...`."""
    counts = count_verdicts("graphsage", 4, draws=1500) + count_verdicts(
        "fastgcn-is", 4, draws=1500
    )
    assert counts.total() == 8
    assert counts["biased"] == 0


def test_the_smallest_refuting_graph_and_the_faulty_entry_are_shown():
    # On the path 0-1-2 only node 1 has a choice, and it never takes node 2.
    bias = get_verdict(planted.NeverLast).bias
    assert "'path' (3 nodes; edges 0-1 1-2) as never-last:width=1" in bias
    assert re.search(r"entry \(1, (0\) averages 1|2\) averages 0) where the operator has 0.5", bias)


def test_a_fault_that_needs_a_hub_is_shown_on_the_hubs():
    assert "'hubs'" in get_verdict(planted.BuiltInWidthHalved).bias


def test_too_few_draws_are_inconclusive_even_for_a_small_fault():
    for kind in (planted.Neighbours, planted.TooHigh):
        verdict = get_verdict(kind, draws=500)
        assert verdict.name == "inconclusive"
        assert "--draws" in verdict.notes[0]


def test_settings_that_sample_nothing_are_inconclusive():
    verdict = compute_verdict(MethodConfig(planted.NoFactor(width=20_000)), FALSE_ALARM_RATE, DRAWS)
    assert verdict.name == "inconclusive"
    assert "nothing was sampled" in verdict.notes[0]


def test_a_sampled_maximum_is_biased_although_its_blocks_are_not():
    assert "the forward pass is off by -" in get_verdict("graphsage:aggregator=max").bias


def test_a_layer_that_cannot_be_tested_is_named_and_raises_no_alarm():
    verdict = get_verdict(planted.OpaqueLayers)
    assert (verdict.name, "output" in verdict.detectable) == ("consistent", False)
    assert verdict.notes == ["only the blocks could be tested in layer 1 and 2"]


def test_a_nonlinear_layer_with_other_hop_calls_in_training_raises_no_alarm():
    _, forward = create_trials(MethodConfig(planted.NonlinearOwnHistory(width=2)), IRREGULAR, 0.1)
    assert list(forward.draw_statistics(4)) == [("output", 1)]


def test_cluster_gcn_is_biased_and_exact_when_the_batch_holds_every_part():
    frame = run_audit("clustergcn", workers=0).set_index("label")
    assert frame["passed"].all()
    assert frame.loc["clustergcn", "verdict"] == "biased"
    whole = frame.loc["clustergcn:parts=4,q=4"]
    assert (whole["verdict"], whole["exact"]) == ("consistent", True)
    assert whole[["logit_bias", "gradient_bias"]].max() < 1e-4


def test_an_exact_claim_is_refuted_by_mere_variance():
    [row] = run_audit(planted.NotExact, workers=0).itertuples()
    assert (row.verdict, row.refuted, row.passed) == ("consistent", True, False)
    assert "was drawn as" in row.evidence
    assert "'path'" in row.evidence
