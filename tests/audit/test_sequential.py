import numpy as np
import pytest
import scipy.stats

from harness.audit.sequential import BET_FRACTIONS, SequentialTest

ALPHA = 0.01


def run_rounds(draws, alpha=ALPHA, size=250):
    """The test after each round, for draws whose claimed mean is 1."""
    pilot, *rounds = np.split(draws - 1, len(draws) // size)
    test = SequentialTest(pilot, np.ones_like(pilot), alpha)
    for deviations in rounds:
        test.add(deviations, np.ones_like(deviations))
        yield test


def raises_alarm(draws):
    return any(test.evidence.max() > 1 for test in run_rounds(draws))


def draw_heavy_tailed(seed, draws):
    """A layer sampler's entries: a weight of 1 / p with probability p."""
    probabilities = np.geomspace(0.5, 0.002, 20)
    return (
        np.random.default_rng(seed).random((draws, len(probabilities))) < probabilities
    ) / probabilities


def test_at_most_one_false_alarm_in_100_runs_where_a_t_test_raises_many():
    runs = [draw_heavy_tailed(seed, 1000) for seed in range(100)]
    assert sum(map(raises_alarm, runs)) <= 1
    p_values = [scipy.stats.ttest_1samp(run, 1).pvalue.min() for run in runs]
    assert sum(p < ALPHA / 20 for p in p_values) > 10


@pytest.mark.parametrize("scale", [0.98, 1.02])
def test_a_two_percent_error_is_caught_on_every_seed(scale):
    for seed in range(40):
        assert raises_alarm(scale * np.random.default_rng(seed).gamma(25, 1 / 25, (10_000, 1)))


@pytest.mark.parametrize("mean", [0.5, 1.0, 1.3])
def test_the_interval_holds_the_true_bias_at_every_look(mean):
    for test in run_rounds(mean * draw_heavy_tailed(0, 10_000)[:, :10]):
        below, above = test.margins
        assert np.all((test.bias - below <= mean - 1) & (mean - 1 <= test.bias + above))
    assert abs(mean - 1) < test.detectable_bias < abs(mean - 1) + 1


def test_an_alarm_means_that_the_exact_martingale_passed_the_threshold():
    draws = 1.05 * np.random.default_rng(0).uniform(0.6, 1.4, (5000, 1))
    rounds = next(n for n, test in enumerate(run_rounds(draws), 1) if test.evidence[0] > 1)
    martingales = np.prod(1 + BET_FRACTIONS * (draws[250 : 250 * (rounds + 1)] - 1), axis=0)
    assert martingales.mean() >= 2 / ALPHA


def test_a_round_that_breaks_the_bound_suspends_the_test_for_too_low():
    draws = np.full((1000, 1), 0.5)
    draws[600] = 50
    assert [bool(np.isinf(test.margins[1, 0])) for test in run_rounds(draws)] == [
        False,
        True,
        False,
    ]


def test_bias_is_relative_to_the_draws_that_hold_the_row():
    masses = np.zeros((1000, 2))
    masses[::4, 0] = 3
    test = SequentialTest(0.5 * masses, masses, ALPHA)
    test.add(0.5 * masses, masses)
    assert test.bias.tolist() == pytest.approx([0.5, 0])
    assert (test.evidence > 1).tolist() == [True, False]
