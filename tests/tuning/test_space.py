from dataclasses import dataclass
from statistics import fmean

import pytest
from gnn_harness_methods.gcn import GCN

import harness
from harness.plugin.method import trains_network
from harness.plugin.registry import Registry
from harness.sweep.api import expand_request
from harness.sweep.machine import choose_hardware
from harness.sweep.tuning.space import MODEL_SPACE, SearchSpace, propose_values
from harness.sweep.tuning.trials import Trial


def create_space(method, search_model=False):
    (point,) = expand_request("demo", method, seeds=1)
    (spec,) = point.create_specs(choose_hardware("cpu", 1))
    return SearchSpace(spec, (), (), search_model), spec


def test_a_spread_follows_the_default_on_the_graph_and_keeps_within_range():
    space, spec = create_space("graphsage")
    defaults = space.get_effective_values(spec.create_record("failed"))
    assert space.list_candidates(defaults)["settings.fanouts"] == ["auto"]
    found = {"settings.fanouts": "10/25", "settings.batch_size": 1, "protocol.lr": 0.03}
    candidates = space.list_candidates(defaults | found)
    assert candidates["settings.fanouts"] == ["5/12", "7/18", "10/25", "14/35", "20/50"]
    assert candidates["settings.batch_size"] == [1, 2, 4]
    assert candidates["protocol.lr"][4:7] == [0.02, 0.03, 0.05]


@pytest.mark.parametrize("name", Registry().methods)
def test_no_built_in_space_holds_depth_width_or_an_estimator(name):
    amounts = {"batch_size", "samples", "budget", "parts", "q", "fanouts", "fanout", "neighbours"}
    optimiser = {"lr", "weight_decay", "dropout", "input_dropout"}
    searched = {key.partition(".")[2] for key in create_space(name)[0].declared}
    if not trains_network(Registry().methods[name]):
        optimiser = set()
    assert optimiser <= searched <= optimiser | amounts | {"walk_length", "restart", "alpha"}


@pytest.mark.parametrize("name", ["mlp", "gcn", "graphsage", "clustergcn", "vrgcn", "sgc"])
def test_every_method_searches_the_same_models(name):
    space, spec = create_space(name, search_model=True)
    defaults = space.get_effective_values(spec.create_record("failed"))
    defaults |= {f"protocol.{key}": values[1] for key, values in MODEL_SPACE.items()}
    candidates = space.list_candidates(defaults)
    for key, expected in MODEL_SPACE.items():
        assert set(candidates[f"protocol.{key}"]) == set(expected)


@pytest.mark.parametrize(("depth", "expected"), [(1, (10,)), (2, (10, 25)), (4, (10, 25, 10, 10))])
def test_searched_fanouts_follow_the_searched_depth(depth, expected):
    space, _ = create_space("graphsage", search_model=True)
    spec = space.apply_values({"protocol.layers": depth, "settings.fanouts": "10/25"})
    assert spec.method.fanouts == expected


def test_a_wrong_declaration_is_the_plugins_error():
    @harness.register("wrong")
    @dataclass
    class Wrong(GCN):
        size: int = harness.setting(2, "", low=1, search=(0, 4))

    with pytest.raises(harness.PluginError, match="wrong: in its search space, size=0"):
        create_space(Wrong)
    with pytest.raises(harness.PluginError, match="either"):
        harness.setting(2, "", search=(1,), spread=2)


@pytest.mark.parametrize("seed", range(5))
def test_the_first_trials_cover_each_setting_evenly(seed):
    candidates, trials = {name: list(range(8)) for name in "abc"}, [Trial({}, "ok", 50, 0)]
    for _ in range(8):
        trials.append(Trial(propose_values(candidates, trials, seed), "ok", 50, 0))
    for name in candidates:
        values = [trial.values[name] for trial in trials[1:]]
        assert sorted(values) == list(range(8))
        assert sorted(value // 2 for value in values[:4]) == list(range(4))


def test_proposals_learn_from_the_scores():
    candidates = {name: list(range(9)) for name in "abc"}

    def distance(values):
        return sum(abs(value - 7) for value in values.values())

    def late_distance(sign):
        trials = []
        for _ in range(25):
            values = propose_values(candidates, trials, seed=0)
            trials.append(Trial(values, "ok", 50 - sign * distance(values), 0))
        assert len({tuple(trial.values.values()) for trial in trials}) == 25
        return fmean(distance(trial.values) for trial in trials[12:])

    # A uniform draw is 9.7 away on average. The scores upside down lead away from the peak.
    assert late_distance(1) < 7 < 12 < late_distance(-1)
