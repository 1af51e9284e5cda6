"""Which phase pays for what, on a clock that moves only when a hook moves it."""

import pytest

from harness import Batch, GCNLayer, Operator
from harness.training import clock
from harness.training.loop import fit_model
from tests.trainers import create_trainer, fit_curve, plugin


@pytest.fixture
def time(monkeypatch):
    durations = []
    monkeypatch.setattr(clock, "perf_counter", lambda: sum(durations))
    return durations


def create_slow_method(time, hook, history=False):
    """A two-layer method with one batch an epoch, in which only `hook` takes time."""

    def advance_clock(name, result=None):
        time.append(name == hook)
        return result

    class Layer(GCNLayer):
        def forward(self, h, hop):
            output = advance_clock("forward" if self.training else "infer", super().forward(h, hop))
            if output.requires_grad:
                output.register_hook(lambda gradient: advance_clock("backward"))
            return output

    def batches(self, targets, rng):
        block = advance_clock("before a batch", self.exact.rows())
        yield Batch(targets, [block.with_history() if history else block] * 2)
        advance_clock("after the batches")

    return plugin(
        batches,
        operator=lambda self, graph: advance_clock("operator", Operator.mean(graph)),
        inputs=lambda self, graph, x: advance_clock("inputs", x),
        network=lambda self, widths: [Layer(5, 4), Layer(4, 3)],
        prepare=lambda self, graph: advance_clock("prepare"),
        observe=lambda self, *arguments: advance_clock("observe"),
    )


def get_charged_seconds(trainer):
    return {phase: seconds for phase, seconds in trainer.clock.seconds.items() if seconds}


@pytest.mark.parametrize(
    ("hook", "expected"),
    [
        # An inductive run builds these again on the whole graph, only to evaluate.
        ("operator", {"prepare": 1, "evaluate": 1}),
        ("inputs", {"prepare": 1, "evaluate": 1}),
        ("prepare", {"prepare": 1}),
        ("before a batch", {"sample": 2}),
        ("after the batches", {"sample": 2}),
        ("observe", {"sample": 2}),
        ("forward", {"compute": 4}),
        ("backward", {"compute": 4}),
        # Each layer is also probed once when the model is built.
        ("infer", {"prepare": 2, "evaluate": 4}),
    ],
)
def test_each_hook_is_charged_to_its_phase(time, hook, expected):
    trainer = create_trainer(create_slow_method(time, hook), inductive=True, epochs=2)
    curve = fit_curve(trainer)
    assert get_charged_seconds(trainer) == expected
    assert curve.seconds[-1] == sum(time) - expected.get("evaluate", 0)


def test_filling_history_is_preparation(time):
    trainer = create_trainer(create_slow_method(time, "infer", history=True))
    trainer.train_epoch()
    assert get_charged_seconds(trainer) == {"prepare": 3}


def test_the_progress_bar_costs_no_method_anything(time):
    trainer = create_trainer("gcn", epochs=2)
    curve = fit_model(trainer, None, lambda fraction: time.append(1)).validator.get_curve()
    assert get_charged_seconds(trainer) == {"bookkeeping": 2}
    assert curve.seconds == [0, 0]
