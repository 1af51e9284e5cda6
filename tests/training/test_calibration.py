"""Calibration to a budget, checked against the work that training then counts."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import scipy.sparse
import torch

from harness import Method, Operator, PluginError, Rng, UnsupportedError, setting
from harness.training.calibration import calibrate_method, get_size_setting
from harness.training.task import create_graph
from harness.training.trainer import Trainer
from tests.trainers import METHODS, REGISTRY, arrange_run, create_dataset, small

NUM_NODES = 600
DATASET = create_dataset(
    np.random.default_rng(0).integers(NUM_NODES, size=(3000, 2)), NUM_NODES, range(0, NUM_NODES, 3)
)


@dataclass
class Thinning(Method):
    keep: float = setting(0.5, "P(an entry is kept)", low=0.01, below=1)
    batch_size: int = 100

    name, claim, size_setting = "thinning", "unbiased", "keep"

    def sample_batch(self, targets, rng):
        def draw(rows, hop):
            block = self.exact.rows(rows)
            return block.where(rng.uniform(len(block.values)) < self.keep)

        return self.expand(targets, draw)


def calibrate(spec, seed=0, **protocol):
    task, _, method, recipe = arrange_run(spec, DATASET, **protocol)
    return task, calibrate_method(task, method, recipe, seed), recipe


def train_and_count(spec, epoch_count, seed=0, **protocol):
    """The mean work a step of a calibrated run."""
    trainer = Trainer(*calibrate(spec, seed, **protocol), seed)
    for _ in range(epoch_count):
        trainer.train_epoch()
    return {
        "nodes": trainer.work.nodes / trainer.steps,
        "edges": trainer.work.edges / trainer.steps,
    }


@pytest.mark.parametrize(
    ("spec", "unit", "budget"),
    [
        ("graphsage:fanouts=2/4,batch_size=50", "nodes", 230),
        ("graphsage:replace=true,batch_size=50", "edges", 900),
        ("labor:batch_size=50", "nodes", 150),
        ("vrgcn:batch_size=50", "nodes", 110),
        ("fastgcn-is:batch_size=50", "edges", 200),
        ("ladies:batch_size=50", "nodes", 120),
        ("graphsaint", "nodes", 110),
        ("graphsage-rwr:batch_size=50", "edges", 250),
        ("clustergcn:parts=40,partitioner=random", "nodes", 170),
        ("clustergcn-vanilla:q=1,partitioner=random", "nodes", 25),
        ("gas:parts=40,partitioner=random", "nodes", 170),
        (Thinning(), "nodes", 300),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_run_meets_its_budget(spec, unit, budget):
    work = train_and_count(spec, 2, seed=1, **{f"{unit}_per_step": budget})
    assert work[unit] == pytest.approx(budget, rel=0.03)


def test_a_run_that_is_longer_than_the_pilot_meets_its_budget():
    work = train_and_count("labor:batch_size=100", 60, epochs=None, nodes_per_step=300)
    assert work["nodes"] == pytest.approx(300, rel=0.03)


def test_every_builtin_sampler_declares_its_size_setting():
    undeclared = {name for name in METHODS if not get_size_setting(REGISTRY.methods[name])}
    assert all(REGISTRY.select([name])[0].claim == "exact" for name in undeclared)


def test_calibration_is_deterministic_and_reads_no_label():
    task, _, method, recipe = arrange_run("labor:batch_size=50", DATASET, nodes_per_step=150)
    unlabelled = replace(task, train=task.train._replace(labels=None), valid=None)
    first, second = (calibrate_method(x, method, recipe, 0).fanout for x in (task, unlabelled))
    assert first == second != method.fanout


def test_calibration_leaves_nothing_cached_for_the_run():
    graphs = []

    @dataclass
    class Caching(Thinning):
        def prepare(self, graph):
            graphs.append(graph)
            assert graph.adjacency is not None

    task, method, _ = calibrate(Caching(), nodes_per_step=300)
    assert graphs
    assert all(graph is not task.train_view.graph for graph in graphs)
    assert "adjacency" not in vars(task.train_view.graph)
    assert not hasattr(method, "exact")


@pytest.mark.parametrize(
    ("spec", "budget", "message"),
    [
        ("labor:batch_size=50", 20, r"outside its range, from \d+ at fanout=1 to at least \d+"),
        ("labor:batch_size=50", 5000, r"from \d+ at fanout=1 to 5\d\d at fanout=\d+; batch_size"),
        (Thinning(), 5000, r"at keep=0.01 to \d+ at keep=0.9999"),
        ("clustergcn-vanilla:q=1,partitioner=random", 250, "at parts=3 and 300 at parts=2"),
        ("sgc", 100, "declares no size_setting"),
    ],
)
def test_an_unreachable_budget_is_refused_with_the_reason(spec, budget, message):
    with pytest.raises(UnsupportedError, match=message):
        calibrate(spec, nodes_per_step=budget)


@pytest.mark.parametrize("spec", ["gcn", "gcn-batched", "mlp"])
def test_a_baseline_ignores_the_budget(spec):
    task, _, method, recipe = arrange_run(spec, nodes_per_step=3)
    assert calibrate_method(task, method, recipe, 0) is method


def test_size_setting_may_be_a_plugins_own_setting():
    @dataclass
    class Legacy(Thinning):
        size_setting: str = "keep"

    @dataclass
    class Misspelt(Thinning):
        size_setting = "kept"

    assert get_size_setting(Legacy) is None
    with pytest.raises(PluginError, match="'kept' is not one of the settings"):
        get_size_setting(Misspelt)


@pytest.mark.parametrize("with_replacement", [False, True])
def test_a_fractional_fanout_is_unbiased_and_met_on_average(with_replacement):
    row_count, weights = 20_000, np.arange(1.0, 8.0)
    matrix = scipy.sparse.csr_array(np.tile(weights, (row_count, 1)))  # Rows draw independently.
    matrix.resize(row_count, row_count)
    block = Operator(matrix).sample(torch.arange(row_count), 2.3, Rng(0), with_replacement)
    samples = block.weights.to_scipy()[:, :7].toarray().astype(float)
    assert (abs(samples.mean(0) - weights) <= 4 * samples.std(0) / row_count**0.5).all()
    assert set(block.lengths.tolist()) == {2, 3}
    assert float(block.lengths.float().mean()) == pytest.approx(2.3, abs=0.02)


def test_a_fractional_fanout_keeps_the_order_of_the_rows():
    operator, rows = Operator.symmetric(create_graph(small())), torch.arange(39, -1, -1)
    drawn = operator.sample(rows, 30.5, Rng(0)).weights.to_scipy()
    assert np.allclose(drawn.toarray(), operator.to_scipy().toarray()[rows])
