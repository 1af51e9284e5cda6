import os
import signal
import subprocess
import sys
import time
import tomllib
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd
import pytest

import harness
from harness import UsageError, setting
from harness.data import make_split, open_stored
from harness.scaffold import new_method
from harness.sweep.job import Outcome
from tests.commands import COMMAND, gnn_harness
from tests.in_process import InProcess

pytest.importorskip("optuna")

NODES = 150
OPTIMISER = {"lr": 0.05, "weight_decay": 0, "dropout": 0, "input_dropout": 0}


def create_graph(splits=1, scramble=None, noise=1.0):
    """Synthetic. With one split, the test nodes are the last third."""
    rng = np.random.default_rng(0)
    y = np.arange(NODES) % 3
    x = np.eye(3)[y] + noise * rng.normal(size=(NODES, 3))
    edges = np.stack([np.arange(NODES - 3), np.arange(3, NODES)])
    roles = np.stack([np.roll(np.arange(NODES) // 50, 25 * i) for i in range(splits or 1)], axis=1)
    parts = {part: roles == i for i, part in enumerate(["train", "valid", "test"]) if splits}
    if scramble is not None:
        y[roles[:, 0] == scramble] = rng.permutation(y[roles[:, 0] == scramble])
    return harness.Dataset.from_arrays("toy", x=x, y=y, edge_index=edges, synthetic=True, **parts)


@harness.register("restricted")
@dataclass
class Restricted(harness.Method):
    mode: Literal["raises", "works", "cheats"] = setting("raises", "", search=("works", "cheats"))
    a: int = setting(0, "", search=(1,))
    b: int = setting(0, "", search=(1,))

    @property
    def claim(self):
        return "biased" if self.mode == "cheats" else "exact"

    def check(self):
        if self.a and self.b:
            raise ValueError("a and b exclude each other")

    def batches(self, targets, rng):
        assert self.mode != "raises"
        yield self.expand(targets, lambda rows, hop: self.exact.rows(rows))


@pytest.fixture
def executor(monkeypatch):
    return InProcess(monkeypatch)


def tune(out, data=None, methods="sgc", **options):
    options = {"epochs": 3, "seeds": 1, "progress": False, "confirm_seeds": 0} | options
    runs = harness.tune(data or create_graph(), methods, out=out, **options)
    return runs, pd.read_csv(out / "trials.csv").drop(columns="seconds")


def read_winners(out):
    return tomllib.loads((out / "winners.toml").read_text())["runs"]


def test_every_method_gets_the_budget_and_its_best_trial_is_scored_anew(tmp_path, executor):
    runs, trials = tune(tmp_path, methods=["sgc", "graphsage"], trials=5, seeds=2)
    assert trials.method.value_counts().to_dict() == {"sgc": 5, "graphsage": 5}
    for spec in executor.trials[:2]:
        assert (spec.identity.settings, spec.identity.protocol) == ({}, {"epochs": 3})
    assert {spec.identity.seed for spec in executor.trials}.isdisjoint(runs.seed)
    assert list(runs.seed) == [0, 0, 1, 1] and set(runs.tuning) == {"5 trials"}
    for method, own in trials.groupby("method"):
        best = own.valid_score.idxmax()
        assert list(own.index[own.winner]) == [best]
        won = [j for j in executor.trials if j.method.name == method][own.trial[best] - 1]
        scored = next(j for j in executor.jobs[10:] if j.method.name == method)
        assert replace(won.identity, seed=0) == scored.identity
    assert trials.winner[trials.trial > 1].any()

    ran = len(executor.jobs)
    again = harness.run(experiment=tmp_path / "winners.toml", out=tmp_path, progress=False)
    assert again.equals(runs) and len(executor.jobs) == ran
    assert len(harness.export(tmp_path)) == 4


def test_scrambling_the_test_labels_changes_no_trial(tmp_path, executor):
    (runs, trials), (other_runs, other_trials), (_, control) = (
        tune(tmp_path / str(part), create_graph(scramble=part), trials=10) for part in (None, 2, 1)
    )
    assert other_trials.equals(trials)
    assert runs.test_score[0] > other_runs.test_score[0]
    assert not control.equals(trials)  # The comparison does notice the validation labels.


@pytest.mark.parametrize(("splits", "split"), [(0, None), (0, "per-class"), (3, None), (3, "full")])
def test_no_trial_sees_a_node_that_any_seed_tests_on(splits, split, tmp_path, executor):
    data = create_graph(splits)
    if split == "per-class":
        data = harness.load_dataset("demo")
    tune(tmp_path, data, trials=1, repeats=2, seeds=3, split=split, epochs=1)
    seen, tested = set(), set()
    for spec in executor.jobs:
        nodes = make_split(
            open_stored(spec.data_directory), spec.identity.split, spec.identity.seed
        )
        if spec.validation_only:
            seen |= {*nodes.train, *nodes.valid}
        else:
            tested |= {*nodes.test}
    assert len(executor.jobs) == 5 and seen and tested and seen.isdisjoint(tested)
    with pytest.raises(UsageError, match="tuned without that split_seed"):
        harness.run(experiment=tmp_path / "winners.toml", split_seed=1, out=tmp_path)


def test_what_the_user_fixes_is_not_searched_even_at_its_default(tmp_path, executor):
    methods = "graphsage:batch_size=512,aggregator=max"
    _, trials = tune(tmp_path, methods=methods, trials=6, lr=0.01, dropout=0.1)
    searched = {name for name in trials if "." in name}
    assert searched == {"protocol.weight_decay", "protocol.input_dropout", "settings.fanouts"}
    assert trials["settings.fanouts"].nunique() > 1
    assert {
        (spec.method.batch_size, spec.method.aggregator, spec.protocol.lr, spec.protocol.dropout)
        for spec in executor.jobs
    } == {(512, "max", 0.01, 0.1)}


def test_a_stopped_or_extended_search_equals_one_that_ran_through(tmp_path, executor, monkeypatch):
    _, whole = tune(tmp_path / "whole", trials=12)
    run = executor.outcome

    def interrupted(spec):
        if len(executor.trials) == 12 + 4:
            raise KeyboardInterrupt
        return run(spec)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(executor, "outcome", interrupted)
        tune(tmp_path, trials=10)
    tune(tmp_path, trials=10)
    runs, resumed = tune(tmp_path, trials=12)
    assert resumed.equals(whole) and len(executor.trials) == 24
    assert set(runs.tuning) == {"12 trials"}
    _, fewer = tune(tmp_path, trials=3)
    assert list(fewer.valid_score) == list(whole.valid_score[:3]) and len(executor.trials) == 24
    assert not tune(tmp_path, trials=3, search_seed=1)[1].equals(fewer)


def test_old_trials_meet_no_other_graph_source_or_damage(tmp_path, executor, caplog):
    plugin = new_method("mine", tmp_path)

    def new_trials(data=None):
        executor.jobs.clear()
        tune(tmp_path / "out", data, "mine", plugins=plugin, trials=2)
        return len(executor.trials)

    assert (new_trials(), new_trials()) == (2, 0)
    assert read_winners(tmp_path / "out")[0]["plugins"] == ["../mine.py"]
    (journal,) = (tmp_path / "out/trials").glob("*.json")
    journal.write_text(journal.read_text()[:50])
    assert new_trials() == 2 and journal.name in caplog.text
    assert new_trials(create_graph(noise=0.9)) == 2
    plugin.write_text(plugin.read_text().replace("< self.keep", "<= self.keep"))
    assert new_trials() == 2


def test_failures_cost_only_budget_and_the_claim_never_changes(tmp_path, executor):
    runs, trials = tune(tmp_path, methods=Restricted, trials=20, **OPTIMISER)
    assert len(trials) == 8  # the whole space, each point once
    assert trials.status[0] == "failed" and trials.status.value_counts()["ok"] == 3
    assert trials.message.str.contains("exclude each other").sum() == 2
    assert (runs.status[0], runs.claim[0]) == ("ok", "exact")
    assert read_winners(tmp_path)[0]["settings"]["mode"] == "works"


def test_retry_repeats_the_trials_from_the_first_that_did_not_finish(tmp_path, executor):
    run = executor.outcome
    executor.outcome = lambda spec: (
        spec.create_failure("OOM", "") if len(executor.jobs) == 1 else run(spec)
    )
    for retry, second in (False, "OOM"), (False, "OOM"), (True, "ok"):
        assert list(tune(tmp_path, trials=3, retry=retry)[1].status) == ["ok", second, "ok"]
    assert len(executor.trials) == 5


def test_a_budget_in_seconds_buys_a_quick_method_more_trials(tmp_path, executor):
    run = executor.outcome

    def timed(spec):
        record = run(spec).record
        seconds = {"sgc": 2, "mlp": 4, "gcn": 30}[spec.method.name]
        clocks = {"prepare_s": 0, "sample_s": 0, "compute_s": seconds, "eval_s": 0}
        return Outcome(replace(record, result=replace(record.result, **clocks)))

    executor.outcome = timed
    runs, trials = tune(tmp_path, methods=["sgc", "mlp", "gcn"], seconds=10)
    assert trials.method.value_counts().to_dict() == {"sgc": 5, "mlp": 2, "gcn": 1}
    assert set(runs.tuning) == {"10 seconds"}


@pytest.mark.parametrize(
    ("gains", "expected_winner"),
    [([-1, -1, -1], 1), ([3, -2, 0], 1), ([1, 2, 1], 3)],
    ids=["worse", "within-noise", "better"],
)
def test_further_seeds_decide_between_finalists_and_defaults(
    gains, expected_winner, tmp_path, executor
):
    run = executor.outcome
    search_scores = [70, 90, 80, 75, 60]

    def plant_score(spec):
        record, offset = run(spec).record, spec.identity.seed - 1_000_000
        if offset == 0:
            score = search_scores[len(executor.jobs)]
        else:
            configuration = replace(spec.identity, seed=1_000_000)
            index = [trial.identity for trial in executor.jobs].index(configuration)
            # Trial 2 was only lucky in the search.
            score = 70 + {0: 0, 2: gains[offset - 1] if offset > 0 else 0}.get(index, -5)
        return Outcome(replace(record, result=replace(record.result, valid_score=score)))

    executor.outcome = plant_score
    for _ in range(2):  # The second call resumes, and runs nothing.
        _, trials = tune(tmp_path, trials=5, confirm_seeds=3)
        assert list(trials.trial[trials.winner]) == [expected_winner]
        assert list(trials.confirmed_valid_score.notna()) == [True] * 4 + [False]
        assert len(executor.trials) == 5 + 4 * 3


def test_a_second_tune_keeps_the_other_methods_winners_and_trials(tmp_path, executor):
    tune(tmp_path, methods="mlp", trials=2)
    runs, _ = tune(tmp_path, methods="sgc", trials=2)
    assert list(runs.method) == ["sgc"]
    _, trials = tune(tmp_path, methods="mlp", trials=3)
    groups = [(group["methods"], group["tuning"]) for group in read_winners(tmp_path)]
    assert groups == [("mlp", "3 trials"), ("sgc", "2 trials")]
    assert trials.value_counts(["search", "method"]).to_dict() == {(1, "mlp"): 3, (2, "sgc"): 2}


@harness.register("own-layer")
class OwnLayer(harness.GCNLayer):
    pass


def test_each_layer_has_a_search(tmp_path, executor):
    runs, _ = tune(tmp_path, methods="gcn", layer=["sage", OwnLayer], trials=2)
    layers = [group["protocol"]["layer"] for group in read_winners(tmp_path)]
    assert layers == list(runs.layer) == ["sage", "own-layer"]


def test_each_point_of_an_experiment_has_a_search(tmp_path, executor):
    (tmp_path / "e.toml").write_text('methods = ["sgc", "mlp"]\nsettings.k = [1, 3]')
    runs, trials = tune(tmp_path, methods=(), experiment=tmp_path / "e.toml", trials=2)
    assert list(runs.method) == ["sgc", "mlp", "sgc"]
    assert [group.get("settings", {}).get("k") for group in read_winners(tmp_path)] == [1, None, 3]
    assert len(trials) == 6
    with pytest.raises(UsageError, match="tuned already"):
        harness.tune(experiment=tmp_path / "winners.toml", out=tmp_path)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"trials": 0}, "trials=0"),
        ({"repeats": 0}, "repeats=0"),
        ({"seconds": float("inf")}, "seconds=inf"),
        ({"trials": 3, "seconds": 3}, "not both"),
        ({"seeds": [1_000_000]}, "kept for the trials"),
        ({"timeout": 0}, "timeout=0"),
    ],
)
def test_a_mistake_comes_before_any_trial(options, words, tmp_path):
    with pytest.raises(UsageError, match=words):
        tune(tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_without_optuna_the_message_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(UsageError, match="pip install optuna"):
        tune(tmp_path)


def test_the_command_finishes_a_killed_search(tmp_path):
    arguments = ["tune", "--method", "sgc", "--trials", "8", "--epochs", "5", "--seeds", "2"]
    arguments += ["--confirm-seeds", "2"]
    with subprocess.Popen([*COMMAND, *arguments], cwd=tmp_path, start_new_session=True) as first:
        while not (journals := list(tmp_path.glob("tuned/trials/*.json"))):
            assert first.poll() is None
            time.sleep(0.01)
        os.killpg(first.pid, signal.SIGKILL)
    kept = pd.read_json(journals[0])
    done = gnn_harness(*arguments, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "Trial 1 " not in done.stderr and "| sgc" in done.stdout
    trials = pd.read_csv(tmp_path / "tuned/trials.csv")
    assert list(trials.seconds[: len(kept)]) == pytest.approx(list(kept.seconds))
    assert len(trials) == 8 and list(harness.export(tmp_path / "tuned").tuning) == ["8 trials"] * 2


def test_a_model_search_wastes_no_trial_and_scores_the_winning_model(tmp_path, executor):
    options = {"methods": "graphsage", "trials": 6, "search_model": True, "hidden": 8}
    runs, trials = tune(tmp_path, data=create_graph(noise=3), **options)
    assert set(trials.status) == {"ok"} and "protocol.hidden" not in trials
    assert all(trials[f"protocol.{name}"].nunique() > 1 for name in ("layers", "norm", "residual"))
    assert list(trials["settings.fanouts"].str.count("/") + 1) == list(trials["protocol.layers"])
    (winner_index,) = trials.index[trials.winner]
    assert winner_index > 0 and set(runs.tuning) == {"6 trials, model searched"}
    assert replace(executor.trials[winner_index].identity, seed=0) == executor.jobs[-1].identity
