"""Several ranks take the steps that one process takes, and count what they exchange."""

import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import harness
from harness import Batch, Method, Rng, partition, register
from harness.data.synthetic import Synthetic
from harness.sweep.api import run_records
from harness.training.task import create_graph
from tests.trainers import METHODS, small

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="ranks need Linux")

OPTIONS = {"seeds": 1, "epochs": 3, "validate_every": 1, "hidden": 8, "progress": False}
OPTIONS |= {"device": "cpu", "threads": 1, "dropout": 0.3}
GRAPH = Synthetic("", 300, 1200, 8, 3, 100, 100, 30, 1.5).generate("communities")


@register("adaptive")
@dataclass
class AdaptiveSampler(Method):
    """Draws targets from torch's generator, in proportion to their last loss and output norm."""

    claim = "biased"

    def prepare(self, graph):
        self.priorities = torch.ones(graph.num_nodes)

    def batches(self, targets, rng):
        for _ in range(4):
            nodes = targets[torch.multinomial(self.priorities[targets], 3)]
            yield Batch(nodes, [self.exact.rows()] * self.hops)

    def observe(self, batch, losses, outputs):
        self.priorities[batch.targets] = losses
        nodes, logits = outputs[-1]
        self.priorities[nodes] += logits.norm(dim=1)


def run_pairs(tmp_path, methods, dataset=GRAPH, world_size=3, **options):
    """For each method, its result in one process and over ranks."""
    records = run_records(
        dataset, methods, world_size=[1, world_size], out=tmp_path, **OPTIONS | options
    )
    assert [(run.status, run.message) for run in records] == [("ok", "")] * len(records)
    shared = [run for run in records if "world_size" in run.identity.protocol]
    alone = [run for run in records if run not in shared]
    by_name = {(run.identity.method, str(run.identity.settings)): run.result for run in alone}
    return [
        (run.identity.method, by_name[run.identity.method, str(run.identity.settings)], run.result)
        for run in shared
    ]


def assert_same_training(pairs, tolerance=2e-4):
    assert pairs
    for name, alone, shared in pairs:
        assert shared.curve.steps == alone.curve.steps, name
        assert shared.curve.loss == pytest.approx(alone.curve.loss, rel=tolerance), name


def test_every_family_has_the_losses_and_the_score_of_one_process(tmp_path):
    pairs = run_pairs(tmp_path, METHODS, world_size=2)
    assert_same_training(pairs)
    for name, alone, shared in pairs:
        # ShaDow is evaluated on samples, which depend on how the nodes are batched.
        tolerance = 6 if name == "shadow" else 1
        assert shared.test_score == pytest.approx(alone.test_score, abs=tolerance), name
        assert shared.resident_feature_fraction <= 0.63, name


@pytest.mark.parametrize(
    ("methods", "options"),
    [
        # Most ranks have no target in most steps.
        (["graphsage:batch_size=2", "vrgcn:batch_size=2"], {"dataset": small(), "epochs": 1}),
        (["graphsage:batch_size=8"], {"dataset": small(sparse=True), "input_dropout": 0.3}),
        (["vrgcn:precompute=false,batch_size=16"], {"layers": 3, "inductive": True}),
        (["gas:parts=6,q=2"], {"layer": "gat:heads=2", "residual": True}),
        (["graphsage:batch_size=256", "clustergcn"], {"task": "link", "epochs": 1}),
        ([AdaptiveSampler], {}),
        (["graphsage:batch_size=8"], {"dataset": small(), "drop_last": True}),
    ],
    ids=["empty shares", "sparse", "deep history", "attention", "links", "adaptive", "drop last"],
)
def test_ranks_have_the_losses_of_one_process(tmp_path, methods, options):
    assert_same_training(run_pairs(tmp_path, methods, **options))


def test_a_rank_samples_only_its_own_targets_where_that_changes_nothing(tmp_path):
    methods = ["graphsage:fanouts=2", "fastgcn-is:samples=20", "ladies:samples=20", "clustergcn"]
    records = run_records(GRAPH, methods, world_size=2, out=tmp_path, **OPTIONS)
    assert [run.protocol["rank_sampling"] for run in records] == ["own", "own", "whole", "whole"]


def test_batch_norm_uses_the_statistics_of_all_ranks(tmp_path):
    # No row is computed twice without aggregation, so the statistics are exactly the same.
    assert_same_training(run_pairs(tmp_path, ["mlp:batch_size=5"], norm="batch", epochs=1))


def test_the_bytes_sent_are_the_remote_rows_that_each_rank_reads(tmp_path):
    options = {"layers": 1, "rank_partitioner": "random", "world_size": 2, "epochs": 1}
    uncached, cached = harness.run(
        GRAPH, "gcn", cache_fraction=[0, 0.1], out=tmp_path, **OPTIONS | options
    ).communication_mib_per_step
    graph, remote_count = create_graph(GRAPH), 0
    for part in partition(graph, 2, Rng(0, "ranks"), "random"):
        targets = np.intersect1d(part, GRAPH.public.train)
        read = [GRAPH.indices[GRAPH.indptr[node] : GRAPH.indptr[node + 1]] for node in targets]
        remote_count += len(np.setdiff1d(np.concatenate(read), part))
    row_mib = 4 * GRAPH.features.shape[1] / 2**20
    assert uncached == pytest.approx(remote_count * row_mib)
    assert cached == pytest.approx((remote_count - 2 * GRAPH.num_nodes // 10) * row_mib)
    table = harness.table(tmp_path)
    assert list(table.world_size) == [2, 2]
    assert sorted(table.label) == ["gcn (cache_fraction=0.0)", "gcn (cache_fraction=0.1)"]
    assert sorted(table.communication_mib_per_step) == pytest.approx([cached, uncached])


def test_a_model_trained_over_ranks_predicts_its_recorded_score(tmp_path):
    runs = harness.run(GRAPH, "graphsage", world_size=2, save_model=True, out=tmp_path, **OPTIONS)
    edges = np.stack([np.repeat(np.arange(GRAPH.num_nodes), np.diff(GRAPH.indptr)), GRAPH.indices])
    model, test = harness.load_model(tmp_path), GRAPH.public.test
    logits = model(torch.tensor(GRAPH.features), torch.tensor(edges))
    accuracy = 100 * np.mean(logits.argmax(1).numpy()[test] == GRAPH.labels[test])
    assert accuracy == pytest.approx(runs.test_score[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"world_size": 0}, "world_size=0"),
        ({"world_size": 2, "cache_fraction": 1.5}, "the most is 1"),
        ({"world_size": 2, "placement": "device"}, "on the host"),
        ({"world_size": 2, "rank_timeout": 0}, "above 0"),
    ],
)
def test_impossible_options_are_refused(tmp_path, options, message):
    with pytest.raises(harness.UsageError, match=message):
        harness.run(GRAPH, "gcn", out=tmp_path, **options)
