import numpy as np
import pytest
from scipy.stats import ttest_rel

from harness.studies.verdicts import compare_paired, judge_score


def index_by_seed(values):
    return dict(enumerate(values))


@pytest.mark.parametrize(
    ("ours", "sd", "verdict"),
    [
        (81.0, None, "reproduced"),
        (float(np.float32(0.79)) * 100, 0.1, "reproduced"),
        (81.01, 0.5, "higher"),
        (78.99, None, "lower"),
        (78.4, 0.8, "reproduced"),
        (78.3, 0.8, "lower"),
    ],
)
def test_a_score_reproduces_within_a_point_or_two_published_deviations(ours, sd, verdict):
    assert judge_score([ours - 3, ours + 3] * 5, 80.0, sd) == verdict


def test_nine_seeds_or_four_pairs_give_no_verdict():
    assert judge_score([80.0] * 9, 80.0, None) == "too few seeds"
    a, b = index_by_seed([9.0] * 5), {seed + 1: 1.0 for seed in range(5)}
    assert compare_paired(a, b, "above", 0, False)[:3] == ("too few seeds", 4, 8)
    assert compare_paired(a, {}, "above", 0, False)[:2] == ("too few seeds", 0)


def test_the_interval_is_that_of_the_paired_t_test():
    a, b = np.random.default_rng(0).normal(size=(2, 7))
    comparison = compare_paired(index_by_seed(a), index_by_seed(b), "above", 0, False)
    assert (comparison.low, comparison.high) == pytest.approx(ttest_rel(a, b).confidence_interval())


def test_costs_compare_as_ratios():
    times = np.array([1, 10, 100, 1000, 5.0])
    a, b = index_by_seed(3 * times), index_by_seed(times)
    assert compare_paired(a, b, "above", 2.9, True)[:3] == ("holds", 5, pytest.approx(3))
    assert compare_paired(a, b, "below", 2.9, True).verdict == "fails"


@pytest.mark.parametrize(
    ("relation", "margin", "gap", "verdict", "least", "most"),
    [
        ("above", 0, 0.5, "holds", 0.95, 1),
        ("above", 0, 0, "holds", 0.01, 0.04),
        ("above", 0, -0.5, "fails", 0.95, 1),
        ("below", -10, -9.5, "fails", 0.95, 1),
        ("matches", 1, 0, "holds", 0.99, 1),
        ("matches", 1, 1, "holds", 0.01, 0.04),
        ("matches", 1, -1.5, "fails", 0.95, 1),
    ],
)
def test_a_planted_gap_is_found_under_the_seeds_shared_noise_and_an_absent_one_rarely(
    relation, margin, gap, verdict, least, most
):
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(1000):
        b = rng.normal(80, 5, size=10)
        a = b + rng.normal(gap, 0.3, size=10)
        verdicts.append(
            compare_paired(index_by_seed(a), index_by_seed(b), relation, margin, False).verdict
        )
    assert least <= verdicts.count(verdict) / 1000 <= most


def test_noise_is_no_evidence_of_a_match():
    a = index_by_seed([75, 85, 70, 90, 80.0])
    assert (
        compare_paired(a, index_by_seed([80.0] * 5), "matches", 1, False).verdict == "inconclusive"
    )
