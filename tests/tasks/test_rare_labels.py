"""On a user's graph with rare labels, the default run finds the positives."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score

from harness.tasks.imbalance import find_best_threshold
from harness.training.experiment import measure_run
from harness.training.loop import fit_model
from tests.graphs import noise, ring
from tests.trainers import (
    arrange_run,
    create_dataset,
    create_trainer,
    flatten_weights,
    infer_logits,
)

NUM_NODES = 3000


def create_rare_binary(metric):
    rng = np.random.default_rng(0)
    y = (rng.random(NUM_NODES) < 0.02).astype(int)
    x = rng.normal(size=(NUM_NODES, 5)) + 1.2 * y[:, None]
    return replace(create_dataset(*ring(NUM_NODES), range(0, NUM_NODES, 2), x, y), metric=metric)


def create_sparse_multilabel():
    topics = np.arange(NUM_NODES) // 4 % 60
    x = np.eye(60)[topics] + 0.1 * np.random.default_rng(0).normal(size=(NUM_NODES, 60))
    return create_dataset(*ring(NUM_NODES), range(0, NUM_NODES, 2), x, np.eye(60)[topics])


@pytest.mark.parametrize("metric", ["average-precision", "macro-f1"])
def test_a_model_predicts_the_rare_class(metric):
    dataset = create_rare_binary(metric)
    trainer = create_trainer("mlp:batch_size=1024", dataset, epochs=None, hidden=16)
    fit_model(trainer)
    test = dataset.public.test
    predicted = infer_logits(trainer, torch.tensor(test)).argmax(1)
    assert f1_score(dataset.labels[test], predicted) > 0.4


def test_sparse_multilabel_targets_select_a_trained_model():
    run = arrange_run("mlp:batch_size=1024", create_sparse_multilabel(), epochs=None, hidden=32)
    result = measure_run(*run, 0, lambda fraction: None).result
    assert result.best_epoch > 1 and result.converged
    assert result.test_score > 60 > 5 > result.constant_test_score > 0


@pytest.mark.parametrize(
    ("changes", "options", "expected"),
    [
        ({}, {}, True),
        ({"is_published": True}, {}, False),
        ({"metric": "accuracy"}, {}, False),
        ({}, {"balance_classes": False, "tune_threshold": False}, False),
    ],
)
def test_only_a_users_imbalanced_graph_is_adapted(changes, options, expected):
    dataset = replace(create_rare_binary("roc-auc"), **changes)
    recipe = arrange_run("mlp", dataset, **options)[-1]
    assert (recipe.balance_classes, recipe.tune_threshold) == (expected, expected)


def test_test_labels_change_neither_class_weights_nor_threshold():
    dataset = create_rare_binary("macro-f1")
    labels = dataset.labels.copy()
    labels[dataset.public.test] ^= 1
    trainers = [
        create_trainer("mlp:batch_size=512", x) for x in (dataset, replace(dataset, labels=labels))
    ]
    for trainer in trainers:
        fit_model(trainer)
    assert trainers[0].model.logit_offset.any()
    assert torch.equal(*map(flatten_weights, trainers))


@pytest.mark.parametrize(
    ("metric", "expected"), [("accuracy", 98), ("roc-auc", 50), ("average-precision", 2)]
)
def test_the_constant_predictor(metric, expected):
    task, test, *_ = arrange_run("mlp", create_rare_binary(metric))
    assert task.score_constant(test) == pytest.approx(expected, abs=1)


def test_unknown_labels_add_no_loss():
    task = arrange_run("mlp", create_sparse_multilabel(), balance_classes=False)[0]
    logits, labels = noise(1, 60).requires_grad_(), torch.zeros(1, 60)
    labels[0, :10] = torch.nan
    task = replace(task, train=task.train._replace(nodes=torch.tensor([0]), labels=labels))
    transfer = create_trainer("mlp").features.transfer
    task.compute_losses(logits, torch.tensor([0]), transfer).backward()
    assert not logits.grad[0, :10].any() and logits.grad[0, 10:].all()


@pytest.mark.parametrize("seed", range(5))
def test_the_threshold_has_the_best_f1_even_with_ties(seed):
    scores, is_positive = noise(40, seed=seed).mul(2).round(), noise(40, seed=seed + 9) > 0.8
    best = max(f1_score(is_positive, scores >= value) for value in scores)
    assert f1_score(is_positive, scores > find_best_threshold(scores, is_positive)) == best
