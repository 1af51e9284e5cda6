"""Label propagation, and Correct and Smooth, against PyG's."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from harness.tasks.node import TrainingLabels
from harness.training.correct_and_smooth import correct_and_smooth, fit_correct_and_smooth
from harness.training.experiment import measure_run
from harness.training.fitting import fit_method
from tests.graphs import dense
from tests.trainers import arrange_run, small


@pytest.mark.parametrize("inductive", [False, True])
def test_label_propagation_follows_its_formula_on_the_whole_graph(inductive):
    task, _, method, recipe = arrange_run("label-propagation", inductive=inductive)
    adjacency, start = dense(task.full_view.graph), torch.zeros(40, 3)
    start[range(0, 40, 2), task.train.labels] = 1
    y = start
    for _ in range(50):
        y = (0.9 * adjacency / adjacency.sum(0).clamp(min=1) @ y + 0.1 * start).clamp(0, 1)
    logits = fit_method(task, method, recipe, 0).compute_logits(torch.arange(40))
    assert_close(logits.exp(), y)
    assert_close(logits[39].softmax(0), start.sum(0) / 20, atol=0.01, rtol=0)  # It is isolated.


def test_correct_and_smooth_equals_that_of_pyg():
    from torch_geometric.nn import CorrectAndSmooth

    task = arrange_run("mlp")[0]
    graph, train, logits = task.full_view.graph, task.get_training_labels(), torch.randn(40, 3)
    reference = CorrectAndSmooth(50, 0.8, 50, 0.8)
    arguments = train.labels, train.nodes, dense(graph).nonzero().T
    expected = reference.smooth(reference.correct(logits.softmax(1), *arguments), *arguments)
    assert_close(correct_and_smooth(logits, graph, train, 0.8, 0.8).exp(), expected)


def test_one_label_is_smoothed_as_two_classes_are():
    graph, nodes = arrange_run("mlp")[0].full_view.graph, torch.arange(0, 40, 2)
    labels, logits = (nodes % 3 == 0).long(), torch.randn(40, 1)
    both = torch.cat([0 * logits, logits], dim=1)
    expected = correct_and_smooth(both, graph, TrainingLabels(nodes, labels, 2), 0.8, 0.8).diff()
    train = TrainingLabels(nodes, labels[:, None].float(), 1)
    assert_close(correct_and_smooth(logits, graph, train, 0.8, 0.8), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("spec", ["mlp", "label-propagation"])
def test_unknown_labels_give_finite_scores(spec):
    y = np.random.default_rng(0).choice([0, 1, np.nan], (40, 3), p=[0.45, 0.45, 0.1])
    run = arrange_run(spec, small(y=y), correct_and_smooth=True)
    assert 0 < measure_run(*run, 0, lambda fraction: None).result.test_score <= 100


def test_post_processing_is_charged_to_preparation_and_to_every_point_of_the_curve(monkeypatch):
    now = [0.0]

    def take_100_seconds(*arguments):
        now[0] += 100
        return fit_correct_and_smooth(*arguments)

    monkeypatch.setattr("harness.training.clock.perf_counter", lambda: now[0])
    monkeypatch.setattr("harness.training.fitting.fit_correct_and_smooth", take_100_seconds)
    run = arrange_run("gcn", correct_and_smooth=True)
    result = measure_run(*run, 0, lambda fraction: None).result
    assert (result.prepare_s, result.eval_s, set(result.curve.seconds)) == (100, 0, {100})
    assert result.valid_score == max(result.curve.valid_score)
    assert result.valid_score >= fit_method(run[0], *arrange_run("gcn")[2:], 0).valid_score
