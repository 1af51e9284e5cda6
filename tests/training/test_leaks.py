"""What is held out changes no trained weight. Each proof is shown to catch a planted leak."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from harness import Batch, Features, Operator
from harness.tasks.node import LabelledNodes, NodeTask, TrainingLabels
from harness.training.fitting import fit_method
from harness.training.loop import fit_model
from harness.training.trainer import Trainer
from tests.graphs import dense
from tests.trainers import (
    METHODS,
    NOISY,
    VARIANTS,
    arrange_run,
    create_dataset,
    create_trainer,
    flatten_weights,
    plugin,
    small,
)


def change_test_labels(dataset):
    labels = dataset.labels.copy()
    labels[dataset.public.test] = (labels[dataset.public.test] + 1) % 3
    return replace(dataset, labels=labels)


def change_held_out(dataset, features=True, edges=True):
    """The odd nodes are held out. Their new features are dense even where the old were sparse."""
    graph, x = arrange_run("mlp", dataset)[0].full_view
    x, pairs = x.to_numpy(), dense(graph).nonzero().numpy()
    if features:
        x[1::2] = np.random.default_rng(5).normal(2, 3, x[1::2].shape)
    if edges:
        pairs = [*pairs[(pairs % 2 == 0).all(1)], *((u, (7 * u + 1) % 40) for u in range(40))]
    return create_dataset(pairs, 40, dataset.public.train, x, dataset.labels)


def create_noisy_trainer(spec, dataset, inductive):
    return create_trainer(spec, dataset, inductive, scaling="standard", norm="batch", **NOISY)


def fit_weights(trainer):
    fit_model(trainer)
    return flatten_weights(trainer)


def fit_last_weights(trainer):
    """Validation may pick another epoch when its own nodes change, so this ignores its pick."""
    snapshots = []
    fit_model(trainer, None, lambda fraction: snapshots.append(flatten_weights(trainer)))
    return snapshots[-1]


@pytest.mark.parametrize("spec", VARIANTS)
def test_test_labels_change_no_weight(spec):
    datasets = small(), change_test_labels(small())
    assert torch.equal(
        *(fit_weights(create_noisy_trainer(spec, dataset, False)) for dataset in datasets)
    )


@pytest.mark.parametrize("spec", METHODS)
def test_training_on_test_labels_is_caught(spec):
    def leaky(dataset):
        task, test, method, recipe = arrange_run(spec, dataset)
        both = LabelledNodes(*map(torch.cat, zip(task.train, test, strict=True)))
        return Trainer(replace(task, train=both), method, recipe, 0)

    assert not torch.equal(
        fit_weights(leaky(small())), fit_weights(leaky(change_test_labels(small())))
    )


@pytest.mark.parametrize("spec", VARIANTS)
@pytest.mark.parametrize("sparse", [False, True])
def test_held_out_features_and_edges_change_no_weight_when_inductive(spec, sparse):
    datasets = small(sparse), change_held_out(small(sparse))
    assert torch.equal(
        *(fit_last_weights(create_noisy_trainer(spec, dataset, True)) for dataset in datasets)
    )


@pytest.mark.parametrize("spec", METHODS)
@pytest.mark.parametrize("leak", ["features", "edges"])
def test_masking_labels_without_hiding_nodes_is_caught(spec, leak):
    datasets = small(), change_held_out(small(), leak == "features", leak == "edges")
    same = torch.equal(
        *(fit_last_weights(create_noisy_trainer(spec, dataset, False)) for dataset in datasets)
    )
    assert same == ((spec, leak) == ("mlp", "edges"))


LABEL_READERS = [
    ("label-propagation", {}),
    *((spec, {"correct_and_smooth": True}) for spec in ("label-propagation", "gcn", "shadow")),
    ("asgcn", {"correct_and_smooth": True, "inference": "sampled"}),
]


def compute_final_logits(spec, dataset, inductive, options, monkeypatch):
    """Return the logits that the test score is computed from."""
    task, test, method, recipe = arrange_run(spec, dataset, inductive, checkpoint="last", **options)
    fitted = fit_method(task, method, recipe, 0)
    with monkeypatch.context() as patch:
        patch.setattr(NodeTask, "score", lambda self, logits, part: logits)
        return fitted.score(test._replace(nodes=torch.arange(40)))


@pytest.mark.parametrize(("spec", "options"), LABEL_READERS)
@pytest.mark.parametrize("inductive", [False, True])
@pytest.mark.parametrize("has_leak", [False, True])
def test_held_out_labels_change_no_logit_unless_a_leak_is_planted(
    spec, options, inductive, has_leak, monkeypatch
):
    get_labels, labels = NodeTask.get_training_labels, small().labels.copy()

    def add_validation_labels(task):
        nodes, labels = map(torch.cat, zip(get_labels(task), task.valid, strict=False))
        return TrainingLabels(nodes, labels, task.output_width)

    if has_leak:
        monkeypatch.setattr(NodeTask, "get_training_labels", add_validation_labels)
    # Validation may choose among candidates, as it does among checkpoints, so there is only one.
    for name in "CORRECTION_ALPHAS", "SMOOTHING_ALPHAS":
        monkeypatch.setattr(f"harness.training.correct_and_smooth.{name}", [0.3])
    labels[1::2] = (labels[1::2] + 1) % 3
    first, second = (
        compute_final_logits(spec, dataset, inductive, options, monkeypatch)
        for dataset in (small(), replace(small(), labels=labels))
    )
    assert torch.equal(first, second) != has_leak


@pytest.mark.parametrize("spec", ["graphsage", "asgcn"])
def test_sampled_validation_passes_nothing_held_out_to_inductive_training(spec):
    datasets = small(), change_held_out(small())
    trainers = [create_trainer(spec, x, True, inference="sampled", **NOISY) for x in datasets]
    assert torch.equal(*map(fit_last_weights, trainers))


def test_a_plugin_that_keeps_its_inputs_keeps_those_of_the_training_graph():
    def inputs(self, graph, x):
        self.sizes = np.abs(x.to_numpy()).sum(1)
        return Features(x.to_numpy())

    def batches(self, targets, rng):
        yield Batch(targets, [self.exact.rows()] * 2, self.sizes[targets])

    def operator(self, graph):
        self.entries = graph.num_entries
        return Operator.mean(graph)

    method = plugin(batches, inputs=inputs, operator=operator)
    a, b = (
        create_noisy_trainer(method, dataset, True)
        for dataset in (small(), change_held_out(small()))
    )
    assert torch.equal(fit_last_weights(a), fit_last_weights(b))
    assert a.method.entries == b.method.entries
