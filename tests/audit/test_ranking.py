"""The measured variance: its closed forms, its intervals, and the ranking."""

from functools import cache
from importlib.metadata import version
from itertools import islice

import numpy as np
import pandas as pd
import pytest
import torch

from harness import Dataset, Method, format_audit, run_audit
from harness.audit.gradients import BatchSource
from harness.audit.graphs import HUBS, IRREGULAR
from harness.audit.measuring import measure_errors
from harness.audit.moments import RunningVariance
from harness.audit.ranking import is_significantly_lower
from harness.audit.reference import train_reference
from harness.audit.store import create_frame
from harness.audit.verdict import Verdict
from harness.tasks.node import NodeTask
from tests.audit import planted
from tests.audit.test_variance import (
    create_config,
    get_independent_variance,
    get_layer_variance,
    get_neighbour_variance,
)


@cache
def measure_on_hubs(spec):
    return measure_errors(create_config(spec, hidden=8), HUBS.create_task(), 64, 5)


@pytest.mark.parametrize(
    ("spec", "closed_form"),
    [
        ("graphsage:fanouts=2", lambda h: get_neighbour_variance(2, h=h)),
        ("graphsage:fanouts=2,replace=true", lambda h: get_neighbour_variance(2, True, h)),
        ("labor:fanout=2", lambda h: get_independent_variance(2, h)),
        ("ladies:samples=8", lambda h: get_layer_variance(8, 2, h)),
    ],
)
def test_both_variances_have_their_closed_forms(spec, closed_form, monkeypatch):
    """If the loss is one logit, a target's gradient is its row of the block times the features."""
    monkeypatch.setattr(NodeTask, "compute_losses", lambda self, logits, *_: logits[:, 0])
    task = IRREGULAR.create_task()
    config = create_config(f"{spec},batch_size=1", layers=1, layer="gcn")
    operator = config.create_trainer(task).method.exact.to_scipy().toarray().astype(float)
    x = task.train_view.x.matrix.numpy().astype(float)
    exact = operator @ x
    scale = (exact.mean(0) ** 2).sum()
    # A batch of one target is an operator of one row.
    sampling = np.mean([sum(closed_form(h)(row[None]) for h in x.T) for row in operator]) / scale
    measured = measure_errors(config, task, 600, 0, include_initial=False)
    for name, expected in ("sampling", sampling), ("target", exact.var(0).sum() / scale):
        value = measured[f"{name}_variance"]
        margin = measured[f"{name}_variance_high"] - value
        assert abs(value - expected) < 2 * margin < 0.6 * expected


def test_the_interval_covers_the_variance_at_about_its_nominal_rate():
    generator, scales, hits = torch.Generator().manual_seed(0), torch.arange(1.0, 9), []
    for _ in range(200):
        variance = RunningVariance(1.0)
        for vector in 5 + scales * torch.randn(65, 8, generator=generator):
            variance.add(vector)
        value, margin = variance.estimate()
        hits.append(abs(value - float(scales @ scales)) <= margin)
    assert 0.9 <= np.mean(hits) <= 0.99


def test_drawing_stops_within_5_percent_or_at_the_limit(monkeypatch):
    limited = measure_on_hubs("labor:fanout=2,batch_size=20")
    assert limited["variance_draws"] == 64
    assert limited["sampling_variance_high"] > 1.05 * limited["sampling_variance"]
    monkeypatch.setattr("harness.audit.measuring.RELATIVE_MARGIN", 0.15)
    config = create_config("graphsage:fanouts=2", hidden=8)
    precise = measure_errors(config, HUBS.create_task(), 1000, 5, include_initial=False)
    assert precise["variance_draws"] < 1000
    assert precise["sampling_variance_high"] <= 1.15 * precise["sampling_variance"]


def test_samplers_of_one_layer_share_their_target_batches_and_their_variance():
    exact = measure_errors(
        create_config("gcn-batched:batch_size=20", layer="sage", hidden=8),
        HUBS.create_task(),
        64,
        5,
    )
    sampled = measure_on_hubs("labor:fanout=2,batch_size=20")
    for prefix in ("", "initial_"):
        assert exact[f"{prefix}sampling_variance"] == 0 < sampled[f"{prefix}sampling_variance"]
        assert exact[f"{prefix}target_variance"] > 0
        assert exact[f"{prefix}target_variance"] == pytest.approx(
            sampled[f"{prefix}target_variance"], rel=1e-3
        )
    assert exact["target_variance"] != pytest.approx(exact["initial_target_variance"], rel=0.05)


@pytest.mark.parametrize(
    ("layer", "specs", "expected_name"),
    [
        (None, ["ladies", "fastgcn-is", "vrgcn", "vrgcn:estimator=cvd", "clustergcn"], "gcn"),
        ("sage", ["labor", "fastgcn-is"], "sage"),
        (None, ["graphsage:aggregator=sum"], "own"),
        (None, ["sgc"], "own"),
    ],
)
def test_methods_of_one_model_get_the_same_trained_weights(layer, specs, expected_name):
    sorted_weights = []
    for spec in specs:
        config = create_config(spec, layer=layer, hidden=8)
        name, trajectory = train_reference(config, config.create_trainer(HUBS.create_task()), 3)
        assert name == expected_name
        first, *_, last = (torch.cat([x.flatten() for x in w.values()]) for w in trajectory)
        assert not torch.equal(first, last)
        sorted_weights.append(last.sort().values)
    assert all(torch.equal(weights, sorted_weights[0]) for weights in sorted_weights)


def test_a_plugin_with_only_batches_gets_the_shared_targets_unless_it_chooses_its_own():
    def list_targets(spec):
        source = BatchSource(create_config(spec).create_trainer(HUBS.create_task()).method)
        return source.shares_targets, [sorted(x.targets.tolist()) for x in islice(source, 3)]

    assert list_targets(planted.Neighbours(batch_size=20)) == list_targets("labor:batch_size=20")
    assert list_targets("labor:batch_size=20")[0]
    assert not list_targets("graphsaint")[0]


def test_equal_samplers_rarely_differ_significantly_and_pairing_finds_a_small_difference():
    rng = np.random.default_rng(0)
    shared, first, second = rng.gamma(8, size=(3, 200, 16))
    pairs = list(zip(10 * shared + first, 10 * shared + second, strict=True))
    assert sum(is_significantly_lower(a, b, 0.95) for a, b in pairs) <= 12
    assert sum(is_significantly_lower(a, b + 5, 0.95) for a, b in pairs) >= 190


def test_a_winner_needs_a_significant_lead_the_same_weights_and_no_larger_bias():
    def find_winners(*changes):
        row = measure_on_hubs("labor:fanout=2,batch_size=20") | {"draws": 0, "label": "base"}
        return create_frame([row, *(row | change for change in changes)]).query("variance_winner")

    lower = measure_on_hubs("labor:fanout=8,batch_size=20") | {"label": "lower"}
    [winner] = find_winners(lower).itertuples()
    assert (winner.label, winner.lower_variance_than) == ("lower", "base")
    assert find_winners(lower, lower | {"label": "tied"}).empty
    for change in ({"gradient_bias": 100}, {"reference_model": "own"}, {"node_budget": 9}):
        assert find_winners(lower | change).empty


@planted.plugin("fixed-size")
class FixedSize(Method):
    claim = "unbiased"

    def sample_batch(self, targets, rng):
        return self.expand(targets, lambda rows, hop: self.exact.sample(rows, 2, rng))


def test_each_budget_gets_a_row_and_a_ranking(tmp_path, monkeypatch):
    monkeypatch.setattr("harness.audit.job.compute_verdict", lambda *_: Verdict())
    monkeypatch.setattr("harness.audit.job.compute_pooled_verdict", lambda *_: Verdict())
    monkeypatch.setattr("harness.audit.job.EDGE_CASES", ())
    rng = np.random.default_rng(0)
    x, edges = rng.normal(size=(400, 4)), rng.integers(400, size=(2, 4000))
    dataset = Dataset.from_arrays("g", x=x, y=x[:, 0] > 0, edge_index=edges, synthetic=True)
    methods = ["labor", "graphsage:replace=true", FixedSize]
    options = {"workers": 0, "seed": 3, "variance_draws": 16, "out": tmp_path}
    frame = run_audit(methods, dataset, edges_per_step=[1500, 3000], **options)
    table = pd.read_csv(tmp_path / "audit.csv")
    assert table["edge_budget"].tolist() == [1500, 3000] * 3
    assert set(table["seed"]) == {3} and "torch=" + version("torch") in table["versions"][0]
    calibrated, fixed = table[:4], table[4:]
    assert np.allclose(calibrated["edges_per_step"], calibrated["edge_budget"], rtol=0.05)
    assert table["sampling_variance_low"][0] > table["sampling_variance_high"][1]
    assert table["label"][0] == "labor" and table["calibrated_setting"][0].startswith("fanout=")
    assert fixed["sampling_variance"].isna().all() and fixed["passed"].all()
    assert "at edges_per_step=1500 on g (synthetic): it declares no size" in fixed["notes"][4]
    assert "2 samplers of sage at 3,000 edges, trained weights" in format_audit(frame)
