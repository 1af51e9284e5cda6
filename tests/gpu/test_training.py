"""Training on the device gives the CPU's weights, in both placements and when replayed."""

from itertools import product
from time import perf_counter

import pytest
import torch

from harness import Batch, GCNLayer
from harness.errors import PluginError
from harness.training import inference_stage, loader, replay
from harness.training.devices import configure_device
from harness.training.evaluation import Evaluator
from harness.training.loop import fit_model
from harness.training.trainer import Trainer
from tests.gpu.device import DEVICE, REAL, RUNTIME, counting_waits, needs_gpu
from tests.gpu.methods import FAMILIES, VARIANTS
from tests.graphs import CPU, noise
from tests.trainers import (
    NOISY,
    arrange_run,
    create_dataset,
    fit_curve,
    flatten_weights,
    infer_logits,
    plugin,
    small,
)

PLACEMENTS = {"device": DEVICE, "host": CPU}
placements = pytest.mark.parametrize("placement", PLACEMENTS)


def create_trainer_on(placement, spec, dataset=None, **protocol):
    task, _, method, recipe = arrange_run(spec, dataset, **NOISY | {"epochs": 1} | protocol)
    if placement != "cpu":
        configure_device(DEVICE, recipe.precision)
        task = task.to(PLACEMENTS[placement], DEVICE)
    return Trainer(task, method, recipe, 0)


def assert_trains_as_the_cpu(placement, *arguments, **protocol):
    ours, cpu = (create_trainer_on(where, *arguments, **protocol) for where in (placement, "cpu"))
    losses = [fit_curve(trainer).loss for trainer in (ours, cpu)]
    assert (ours.steps, ours.work) == (cpu.steps, cpu.work)
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    torch.testing.assert_close(flatten_weights(ours).cpu(), flatten_weights(cpu), atol=1e-3, rtol=0)
    logits = (infer_logits(trainer, trainer.task.valid.nodes).cpu() for trainer in (ours, cpu))
    torch.testing.assert_close(*logits, atol=2e-3, rtol=2e-3)
    return ours


@placements
@pytest.mark.parametrize("spec", VARIANTS if REAL else [*FAMILIES, "vrgcn:estimator=cvd"])
def test_every_family(spec, placement):
    assert_trains_as_the_cpu(placement, spec, epochs=4 if REAL else 1)


@pytest.mark.parametrize(
    ("spec", "placement"),
    [("shadow", "device"), ("asgcn", "device"), ("asgcn", "host"), ("hag", "host")],
)
def test_copies_learned_weights_and_shared_sums(spec, placement):
    dataset = create_dataset([(u, v) for u in range(12) for v in range(u) if (u + v) % 7], 12)
    assert_trains_as_the_cpu(placement, spec, dataset, layers=1)


@placements
@pytest.mark.parametrize("spec", VARIANTS if REAL else ["vrgcn:precompute=false"])
def test_sparse_features_in_an_inductive_run(spec, placement):
    assert_trains_as_the_cpu(placement, spec, small(sparse=True), inductive=True, norm="layer")


@placements
@pytest.mark.parametrize("spec", VARIANTS if REAL else ["graphsage"])
def test_features_that_are_read_in_place(spec, placement):
    assert_trains_as_the_cpu(placement, spec, input_dropout=0.0, epochs=4 if REAL else 1)


ATTENTION = "gat:heads=2,attention_dropout=0.2"


@pytest.mark.parametrize(
    ("spec", "layer", "placement"),
    list(product(["graphsage", "gas:partitioner=random"], [ATTENTION, "gcnii"], PLACEMENTS))
    if REAL
    else [("vrgcn:batch_size=20", ATTENTION, "device"), ("vrgcn:batch_size=20", "gcnii", "host")],
)
def test_plugin_layers(spec, layer, placement):
    assert_trains_as_the_cpu(placement, spec, layer=layer, residual=True)


@placements
def test_exact_inference_in_chunks(placement, monkeypatch):
    monkeypatch.setattr(inference_stage, "CHUNK_ELEMENTS", 12 if placement == "device" else 96)
    ours, cpu = (create_trainer_on(where, "graphsage") for where in (placement, "cpu"))
    chunked = Evaluator(ours).create_inference(ours.task.train_view.graph.nodes)
    assert chunked.stages[0].chunk_rows < 40
    torch.testing.assert_close(chunked.compute_logits().cpu(), infer_logits(cpu, torch.arange(40)))


@pytest.mark.parametrize("spec", ["vrgcn", "sgc"])
def test_the_host_placement_keeps_what_is_as_large_as_the_graph_on_the_host(spec):
    trainer = create_trainer_on("host", spec)
    fit_model(trainer)
    held = [history.matrix for history in trainer.loader.histories.values()]
    assert len(held) == (spec == "vrgcn")
    assert all(x.is_cpu for x in [*held, trainer.inputs.matrix, trainer.method.graph.indices])
    assert all(weight.device == DEVICE for weight in trainer.model.parameters())


@pytest.mark.parametrize("spec", ["graphsage", "vrgcn", "graphsaint", "sgc"])
def test_replayed_steps_equal_the_others_and_outgrow_their_buffers(spec, monkeypatch):
    monkeypatch.setattr(replay, "NUM_EAGER_STEPS", 1)
    monkeypatch.setattr(replay, "MIN_PADDING", 1)
    trainer = assert_trains_as_the_cpu("device", spec, epochs=20 if REAL else 2, input_dropout=0.0)
    assert trainer.runner.num_replayed == trainer.steps - 1


@placements
def test_a_subgraph_that_is_kept_whole(placement, monkeypatch):
    monkeypatch.setattr(loader, "_MIN_ENTRIES_PER_UNPRUNED_NODE", 0)
    monkeypatch.setattr(replay, "NUM_EAGER_STEPS", 1)
    assert_trains_as_the_cpu(placement, "clustergcn:partitioner=random", epochs=2)


def test_a_plugins_layer_is_not_replayed():
    class Counting(GCNLayer):
        calls = 0

        def forward(self, h, hop):
            Counting.calls += self.training
            return super().forward(h, hop)

    method = plugin(network=lambda self, widths: [Counting(widths[0], widths[-1])])
    trainer = create_trainer_on("device", method, epochs=replay.NUM_EAGER_STEPS + 2)
    fit_model(trainer)
    assert Counting.calls == trainer.steps and trainer.runner.num_replayed == 0


def yield_batch(create_batch):
    return plugin(batches=lambda self, targets, rng: [create_batch(self, targets.clone())])


def expand_exactly(method, targets):
    return method.expand(targets, lambda rows, hop: method.exact.rows(rows))


def restrict_twice(method, targets):
    return Batch(targets, [method.exact.restrict(targets, targets.repeat(2))] * 2)


def repeat_rows(method, targets):
    return Batch(targets, [method.exact.rows(method.graph.nodes.repeat(2))] * 2)


@pytest.mark.parametrize(
    ("create_batch", "message"),
    [
        (
            lambda self, targets: expand_exactly(self, targets * 10**6),
            "id 38000000 is outside",
        ),
        (lambda self, targets: expand_exactly(self, targets - 5), "node id -5 is outside"),
        (lambda self, targets: expand_exactly(self, targets + 1), "training nodes, and 1 is not"),
        (restrict_twice, "must be distinct, but 0 is repeated"),
        (repeat_rows, "several rows for node 0"),
    ],
)
def test_a_deferred_check_fails_before_the_step_runs(create_batch, message):
    trainer = create_trainer_on("device", yield_batch(create_batch))
    with pytest.raises(PluginError, match=message):
        trainer.train_epoch()
    assert trainer.steps == 0


# One wait is for all checks of the batch, and the others are for sizes.
WAITS = {"gcn": 2, "sgc": 1, "graphsage": 6, "fastgcn-is": 6, "vrgcn": 5, "graphsaint": 11}


@pytest.mark.parametrize(("spec", "most"), WAITS.items())
def test_a_step_seldom_waits_for_the_device(spec, most):
    trainer, counts = create_trainer_on("device", spec), []
    trainer.train_epoch()
    with counting_waits() as waits:
        trainer.train_epoch(lambda: counts.append(waits()))
        float(torch.ones((), device=DEVICE))
        assert waits() > counts[-1]
    assert counts[-1] - [0, *counts][-2] <= most


@needs_gpu
def test_the_clock_counts_work_that_the_host_has_not_waited_for():
    clock, x = create_trainer_on("device", "sgc").clock, noise(8192, 8192).to(DEVICE)
    x @ x
    RUNTIME.synchronize()
    clock.charge("prepare")
    start = perf_counter()
    for _ in range(20):
        x @ x
    clock.charge("compute")
    clock.charge("sample")
    RUNTIME.synchronize()
    assert clock.seconds["compute"] > (perf_counter() - start) / 2 > clock.seconds["sample"]


@needs_gpu
@pytest.mark.parametrize(("precision", "rounds"), [("tf32", True), ("float32", False)])
def test_tf32_is_off_unless_asked_for(precision, rounds):
    create_trainer_on("device", "sgc", precision=precision)
    x = noise(512, 512).to(DEVICE)
    error = (x @ x - x.double() @ x.double()).abs().max()
    configure_device(DEVICE, "float32")
    assert (error > 1e-3) == rounds


@needs_gpu
def test_bfloat16_stays_near_float32():
    losses = []
    for precision in ("bfloat16", "float32"):
        trainer = create_trainer_on("device", "graphsage", precision=precision, epochs=3)
        losses.append(fit_curve(trainer).loss)
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.05)
