import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, average_precision_score, f1_score, roc_auc_score

from harness import UsageError
from harness.tasks.metrics import compute_score
from tests.graphs import noise

few = settings(max_examples=20)
sizes = st.integers(0, 99), st.integers(6, 30), st.integers(2, 5)


def assert_scores(logits, labels, predicted):
    expected = {
        "accuracy": accuracy_score(labels, predicted),
        "micro-f1": f1_score(labels, predicted, average="micro"),
        "macro-f1": f1_score(labels, predicted, average="macro", zero_division=np.nan),
    }
    assert {name: compute_score(name, logits, labels) / 100 for name in expected} == pytest.approx(
        expected
    )


@few
@given(*sizes)
def test_single_label_scores_match_scikit_learn(seed, n, classes):
    logits, labels = noise(n, classes, seed=seed), noise(n, classes, seed=seed + 1).argmax(1)
    assert_scores(logits, labels, logits.argmax(1))


@few
@given(*sizes)
def test_multi_label_scores_match_scikit_learn(seed, n, tasks):
    logits, labels = noise(n, tasks, seed=seed), (noise(n, tasks, seed=seed + 1) > 0.5).float()
    assert_scores(logits, labels, logits > 0)


@few
@given(*sizes)
def test_roc_auc_with_ties_matches_scikit_learn(seed, n, classes):
    logits, labels = noise(4, classes, seed=seed)[torch.arange(n) % 4], torch.arange(n) % classes
    one_hot = torch.eye(classes)[labels]
    expected = roc_auc_score(one_hot, logits.double().softmax(1))
    assert compute_score("roc-auc", logits, labels) == pytest.approx(100 * expected)
    assert compute_score("roc-auc", logits, one_hot) == pytest.approx(
        100 * roc_auc_score(one_hot, logits)
    )


@few
@given(*sizes)
def test_average_precision_with_ties_matches_scikit_learn(seed, n, classes):
    logits, labels = noise(4, classes, seed=seed)[torch.arange(n) % 4], torch.arange(n) % classes
    one_hot, probabilities = torch.eye(classes)[labels], logits.double().softmax(1)
    expected = 100 * average_precision_score(one_hot, logits)
    assert compute_score("average-precision", logits, one_hot) == pytest.approx(expected)
    columns = [0] if classes == 2 else slice(None)
    expected = 100 * average_precision_score(one_hot[:, columns], probabilities[:, columns])
    assert compute_score("average-precision", logits, labels, 0) == pytest.approx(expected)


@pytest.mark.parametrize(
    "metric", ["accuracy", "micro-f1", "macro-f1", "roc-auc", "average-precision"]
)
def test_the_prediction_for_an_unknown_label_does_not_count(metric):
    logits, labels = noise(30, 3), (noise(30, 3, seed=1) > 0).float()
    is_unknown = noise(30, 3, seed=2) > 0.5
    flipped, masked = logits.where(~is_unknown, -logits), labels.where(~is_unknown, torch.nan)
    assert compute_score(metric, logits, masked) == compute_score(metric, flipped, masked)
    assert compute_score(metric, logits, labels) != compute_score(metric, flipped, labels)


def test_roc_auc_ranks_confident_predictions():
    logits = torch.tensor([[0.0, 50], [0, 60], [0, 70], [0, 80]])
    assert compute_score("roc-auc", logits, torch.tensor([0, 0, 1, 1])) == 100


def test_roc_auc_skips_a_task_with_one_outcome_and_needs_another():
    logits, labels = torch.tensor([[1.0, 1], [0, 0]]), torch.tensor([[1.0, 1], [0, 1]])
    assert compute_score("roc-auc", logits, labels) == 100
    with pytest.raises(UsageError, match="both outcomes"):
        compute_score("roc-auc", logits[:, 1:], labels[:, 1:])


def test_multi_label_logits_are_cut_at_zero():
    assert compute_score("micro-f1", torch.tensor([[0.2, -0.2]]), torch.tensor([[1.0, 0]])) == 100
