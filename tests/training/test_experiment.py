import subprocess
import sys
from pathlib import Path

import pytest

from harness import PluginError
from harness.training.evaluation import Evaluator
from harness.training.experiment import measure_run
from tests.trainers import arrange_run, create_trainer, plugin


def measure_method(spec, **protocol):
    return measure_run(*arrange_run(spec, **protocol), 0, lambda fraction: None)


def test_the_result_is_the_test_score_at_the_best_validation():
    result = measure_method("graphsage", epochs=8, lr=0.1).result
    assert result.valid_score == max(result.curve.valid_score)
    trainer, test, scores = create_trainer("graphsage", lr=0.1), arrange_run("graphsage")[1], [None]
    for _ in range(result.best_epoch):
        trainer.train_epoch(lambda: scores.append(Evaluator(trainer).score(test)))
    best_steps = result.curve.steps[result.curve.valid_score.index(result.valid_score)]
    assert result.test_score == scores[best_steps]
    assert (result.epochs, result.steps) == (8, 24)


def test_settings_that_follow_from_the_graph_are_reported():
    assert None not in measure_method("gas:parts=auto,q=auto").settings.values()


@pytest.mark.parametrize(
    "modify",
    [
        lambda graph, x: x.matrix.mul_(2),
        lambda graph, x: graph.degrees.add_(1),
        lambda graph, x: graph.indices.copy_(graph.indices.flip(0)),
    ],
)
def test_a_method_that_changes_what_it_is_given_is_refused(modify):
    with pytest.raises(PluginError, match="must not change"):
        measure_method(plugin(inputs=lambda self, graph, x: (modify(graph, x), x)[1]))


SCRIPT = """
import sys
from harness.training import experiment
from tests.graphs import ring
from tests.trainers import METHODS, arrange_run, create_dataset

def measure_memory(device, start=experiment.measure_memory):
    global known
    known = set(sys.modules)
    return start(device)

experiment.measure_memory = measure_memory
many = "clustergcn:parts=100,q=50,partitioner="
for spec in many + "metis", many + "louvain", *METHODS:
    run = arrange_run(spec, create_dataset(*ring(200)), epochs=1)
    experiment.measure_run(*run, 0, lambda fraction: None)
    print(*sorted(set(sys.modules) - known))
"""


def test_no_import_falls_on_a_methods_clock():
    late = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=Path(__file__).parents[2])
    assert late.split() == []
