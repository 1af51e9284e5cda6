from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from harness.report import ranking as ranking_module
from harness.report.paired import estimate_difference
from harness.report.ranking import rank_rows
from harness.report.rows import Row
from harness.report.summary import Section
from tests.records.examples import make_record

TRIAL_COUNT = 200


def get_detection_rate(planted, methods):
    """How often the first method is called behind, when it is `planted` points under the rest."""
    rng, called = np.random.default_rng(0), 0
    template = make_record()
    for _ in range(TRIAL_COUNT):
        # A seed's split moves all methods alike, ten times as much as training does.
        scores = 70 + rng.normal(0, 3, 10) + rng.normal(0, 0.3, (methods, 10))
        scores[0] -= planted
        rows = [make_row(template, f"m{index}", each) for index, each in enumerate(scores)]
        ranking = rank_rows(Section(rows))
        called += ranking.compare(rows[0], "valid_score").is_significant
    return called / TRIAL_COUNT


def make_row(run, label, scores):
    records = [
        replace(
            run,
            identity=replace(run.identity, seed=seed),
            result=replace(run.result, valid_score=score),
        )
        for seed, score in enumerate(scores)
    ]
    return Row(records, label, label, label)


def test_two_rows_get_the_paired_t_interval():
    first, second = [81.0, 79.5, 83.0, 80.2], [80.1, 79.9, 81.5, 79.0]
    gap = estimate_difference(dict(enumerate(first)), dict(reversed(list(enumerate(second)))))
    interval = stats.ttest_rel(first, second).confidence_interval()
    assert (gap.mean - gap.margin, gap.mean + gap.margin) == pytest.approx(tuple(interval))


def test_only_shared_seeds_count_and_two_are_too_few():
    gap = estimate_difference({0: 90.0, 1: 90.0, 2: 90.0}, {1: 10.0, 2: 10.0, 3: 10.0})
    assert (gap.has_interval, gap.is_significant, gap.is_within_noise) == (False, False, False)


def test_identical_rows_are_within_noise():
    scores = {0: 0.1 + 0.2, 1: 0.1 + 0.2, 2: 0.1 + 0.2}
    assert estimate_difference(scores, dict.fromkeys(scores, 0.3)).is_within_noise


def test_a_method_as_good_as_the_rest_is_seldom_called_behind():
    assert get_detection_rate(0, methods=12) <= 0.05


def test_a_planted_gap_is_found():
    assert get_detection_rate(1, methods=4) > 0.95


def test_forgetting_that_the_leader_was_picked_raises_false_alarms(monkeypatch):
    monkeypatch.setattr(
        ranking_module, "estimate_difference", lambda a, b, _: estimate_difference(a, b, 1)
    )
    assert get_detection_rate(0, methods=12) > 0.1


def test_pairing_the_wrong_seeds_hides_the_planted_gap(monkeypatch):
    def pair_wrongly(first, second, comparison_count):
        return estimate_difference(
            first, {(seed + 1) % 10: x for seed, x in second.items()}, comparison_count
        )

    monkeypatch.setattr(ranking_module, "estimate_difference", pair_wrongly)
    assert get_detection_rate(1, methods=4) < 0.1
