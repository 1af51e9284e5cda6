import math

import pytest

from harness.report.advice import build_advice
from harness.report.verdicts import Audit
from tests.records.examples import GPU
from tests.report.examples import make_budget_runs, make_run, make_runs, make_sections


def get_advice(*rows):
    [advice] = build_advice(make_sections(*rows), Audit())
    return {choice.goal: choice for choice in advice.choices}, " ".join(advice.cautions)


def get_labels(choices):
    return {goal: choice.row and choice.row.label for goal, choice in choices.items()}


def test_each_goal_has_its_own_choice():
    choices, _ = get_advice(
        make_runs("gcn", 80, seconds=9),
        make_runs("quick", 79.6, seconds=2),
        make_runs("small", 79.5, seconds=5, train_host_mib=10.0),
    )
    assert get_labels(choices) == {"accuracy": "gcn", "speed": "quick", "memory": "small"}
    assert "Reaches 79.0 on validation in 2.00 s" in choices["speed"].reason
    assert "On test, 79.6 ± 0.2 against the leader's 80.0 ± 0.2." in choices["speed"].reason


def test_a_cheap_row_far_behind_is_named_and_not_chosen():
    choices, _ = get_advice(
        make_runs("gcn", 80, seconds=9), make_runs("poor", 60, train_host_mib=1.0)
    )
    assert set(get_labels(choices).values()) == {"gcn"}
    assert "poor needs only 1.0 MiB, but is 20.0 points behind" in choices["memory"].reason


def test_test_scores_choose_nothing_and_a_disagreement_is_stated():
    choices, _ = get_advice(make_runs("gcn", 80, 70, seconds=9), make_runs("lucky", 75, 90))
    assert set(get_labels(choices).values()) == {"gcn"}
    assert "Ahead of it on test, which plays no part" in choices["accuracy"].reason
    assert "lucky (+20.00 ± 0.00)" in choices["accuracy"].reason


def test_only_the_rows_within_noise_are_listed():
    choices, _ = get_advice(
        make_runs("gcn", 80), make_runs("noisy", 79.8, jitter=1), make_runs("steady", 79.8)
    )
    assert choices["accuracy"].reason.endswith("Within noise of its score: noisy.")


def test_too_few_seeds_give_no_verdict():
    choices, cautions = get_advice(make_runs("gcn", 80, seeds=2), make_runs("other", 79.5, seeds=2))
    assert all("too few seeds" in choice.reason for choice in choices.values())
    assert "as few as 2 finished seeds, and a test needs 3" in cautions


def test_a_row_with_failed_seeds_is_not_chosen():
    unstable = [
        *make_runs("unstable", 90, seeds=9, train_host_mib=1.0),
        make_run("unstable", 9, status="OOM"),
    ]
    choices, cautions = get_advice(make_runs("gcn", 80, seconds=9), unstable)
    assert set(get_labels(choices).values()) == {"gcn"}
    assert "among the rows that finished every seed" in choices["accuracy"].reason
    assert "but did not finish every seed" in choices["memory"].reason
    assert "Some runs did not finish: unstable." in cautions


def test_time_to_convergence_decides_when_no_row_always_reaches_the_target():
    choices, _ = get_advice(
        make_runs("gcn", 80, jitter=2, seconds=9), make_runs("quick", 79.9, jitter=2)
    )
    assert choices["speed"].row.label == "quick"
    assert "None of them reaches 79.0 on every seed." in choices["speed"].reason


def test_costs_are_compared_on_one_machine_only():
    on_gpu = {"hardware": GPU, "seconds": 0.1}
    [advice] = build_advice(
        make_sections(
            make_runs("gcn", 80, seconds=9),
            make_runs("gcn", 80, peak_device_mib=900.0, train_device_mib=900.0, **on_gpu),
            make_runs(
                "other",
                79.9,
                peak_device_mib=999.0,
                train_device_mib=50.0,
                train_host_mib=500.0,
                **on_gpu,
            ),
        ),
        Audit(),
    )
    assert [(each.goal, each.row.label, "GPU" in each.hardware) for each in advice.choices] == [
        ("accuracy", "gcn", False),
        ("speed", "gcn", False),
        ("memory", "gcn", False),
        ("speed", "gcn", True),
        ("device memory", "other", True),
        ("host memory", "gcn", True),
    ]


@pytest.mark.parametrize("change", [{"status": "OOM"}, {"valid_score": math.nan}])
def test_without_a_score_there_is_no_answer(change):
    choices, _ = get_advice([make_run(**change)])
    assert get_labels(choices) == {"accuracy": None}


@pytest.mark.parametrize(
    ("change", "caution"),
    [
        ({"synthetic": True}, "The graph is synthetic"),
        ({"tuning": "9 trials"}, "Unequal tuning: none for gcn; 9 trials for other (tuned)."),
        ({"protocol": {"hidden": 9}}, "The rows differ in hidden too."),
        ({"layer": "sage"}, "different layers"),
        ({"seeds": 5}, "only large differences can show"),
    ],
)
def test_what_weakens_the_comparison_is_stated(change, caution):
    assert caution not in get_advice(make_runs("gcn", 80), make_runs("other", 80))[1]
    assert caution in get_advice(make_runs("gcn", 80), make_runs("other", 80, **change))[1]


@pytest.mark.parametrize(("score", "jitter"), [(97.9, 0), (97.95, 0.3), (90, 0)])
def test_no_row_is_recommended_unless_it_beats_the_constant_predictor(score, jitter):
    rows = [make_runs(name, score, jitter=jitter, constant_valid_score=97.9) for name in "ab"]
    choices, _ = get_advice(*rows)
    assert get_labels(choices) == {"accuracy": None}
    assert "constant predictor, which scores 97.9" in choices["accuracy"].reason


def test_a_cheap_row_at_the_constant_predictors_score_is_not_recommended():
    constant = {"constant_valid_score": 97.9}
    choices, _ = get_advice(
        make_runs("useful", 98.6, seconds=9, **constant),
        make_runs("trivial", 97.9, train_host_mib=1.0, **constant),
    )
    assert set(get_labels(choices).values()) == {"useful"}
    assert "trivial needs only 1.00 s, but is no better than the" in choices["speed"].reason


def test_memory_advice_uses_the_training_peak():
    choices, _ = get_advice(
        make_runs("a", 80, train_host_mib=10.0, peak_host_mib=900.0),
        make_runs("b", 80, train_host_mib=90.0, peak_host_mib=100.0),
    )
    assert choices["memory"].row.label == "a"
    assert "Training peaks at 10 MiB" in choices["memory"].reason


def test_a_delayed_row_does_not_compete_for_speed():
    delayed = make_runs("delayed", 80, seconds=1, cpu_contention=True)
    choices, _ = get_advice(make_runs("gcn", 80, seconds=9), delayed)
    assert choices["speed"].row.label == "gcn"
    assert "delayed every seed: delayed." in choices["speed"].reason
    choices, _ = get_advice(delayed)
    assert get_labels(choices) == {"accuracy": "delayed", "speed": None, "memory": "delayed"}


def test_a_recommended_row_that_a_limit_stopped_has_a_warning():
    choices, _ = get_advice(make_runs("gcn", 80, converged=False))
    assert choices["accuracy"].reason.startswith("A limit stopped it before it converged.")


def test_each_budget_has_its_own_advice():
    sections = make_sections(
        make_runs("gcn", 85),
        make_budget_runs("a", {100: 70, 1000: 80}),
        make_budget_runs("b", {100: 75, 1000: 78}),
    )
    assert {e.short_title: e.choices[0].row.method for e in build_advice(sections, Audit())} == {
        "cora, no work budget": "gcn",
        "cora, 100 nodes a step": "b",
        "cora, 1,000 nodes a step": "a",
    }
